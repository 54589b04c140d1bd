"""Computing a `LossStep`'s gradients by a trace: making traces when they are needed, and checking them.

Making or checking a trace runs the loss once more than the user asked for. Whatever such a run changes is put back, so
that training goes as it would without traces. There is one exception: TorchScript drops a random draw whose result is
unused, so after a loss that makes one, later random numbers differ.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ...common.global_rng import get_global_rng_state, set_global_rng_state
from ...common.keys import Key, Values
from ...common.python_state import SideEffectCheck
from ...common.weights import weights_of
from .fingerprint import LossWatcher
from .gradients import StepInputs, StepOutputs, compute_gradients
from .tracer import TracedFunction, TracingError

_MAX_TRACES = 16

# A trace is compared with the loss itself at its first few runs, and rarely after that.
_FIRST_COMPARISONS = 3
_COMPARE_EVERY = 1000

# A miss is a step at which the loss would take another branch than its trace did, and so runs eagerly after all. Each
# miss adds to a score and each other step takes 1 off, so tracing ends when more than a third of the steps miss.
_MISS_PENALTY = 2
_MAX_MISS_SCORE = 8


class TracedLoss:
    """The traces of a `LossStep`'s loss, one for each fingerprint that it has had.

    Args:
        cuda_graphs: Whether each trace is run as a CUDA graph.
    """

    def __init__(self, cuda_graphs: bool) -> None:
        self._cuda_graphs = cuda_graphs
        self._watcher: LossWatcher | None = None
        self._traces: dict[Hashable, _LossTrace] = {}
        self._held_objects: list[object] = []  # The keys of `_traces` have their ids.
        self._miss_score = 0

    def compute_gradients(self, inputs: StepInputs) -> StepOutputs | None:
        """Return what the eager `compute_gradients` would, or None if the caller must call that for this one step.

        Raises:
            TracingError: The caller must call that for every step from now on.
        """
        trace = self._trace_for(inputs)
        outputs = trace.run(inputs)
        if outputs is not None:
            self._miss_score = max(0, self._miss_score - 1)
            return outputs
        self._miss_score += _MISS_PENALTY
        if self._miss_score > _MAX_MISS_SCORE:
            raise TracingError("it branches on its data")
        return None

    def _trace_for(self, inputs: StepInputs) -> _LossTrace:
        if self._watcher is None or self._watcher.loss is not inputs.loss:
            # A loss's first call may fill caches, and those must be there when its attributes are listed.
            with _side_effects_undone(inputs.loss):
                compute_gradients(inputs.with_values(_contiguous_copies(inputs.values)))
            self._watcher = LossWatcher(inputs.loss)
            self._traces = {}
            self._held_objects = []

        fingerprint = self._watcher.fingerprint(inputs)
        trace = self._traces.get(fingerprint)
        if trace is None:
            trace = self._make_trace(inputs, self._watcher)
            self._traces[fingerprint] = trace
            self._held_objects += self._watcher.watched_objects()
        return trace

    def _make_trace(self, inputs: StepInputs, watcher: LossWatcher) -> _LossTrace:
        if len(self._traces) >= _MAX_TRACES:
            raise TracingError("its attributes or its minibatch's shape keep changing. Keep numbers in tensors.")
        try:
            with _side_effects_undone(inputs.loss):
                side_effects = SideEffectCheck(lambda: watcher.fingerprint(inputs))
                trace = _LossTrace(inputs, self._cuda_graphs)
                side_effect = side_effects.side_effect()
        except TracingError:
            raise
        except Exception as error:
            raise TracingError(f"tracing it raised {error!r}") from error
        if side_effect is not None:
            raise TracingError(side_effect)
        return trace


class _LossTrace:
    """One trace of `compute_gradients`. It converts between a step's named values and the tracer's lists of tensors."""

    def __init__(self, example: StepInputs, cuda_graph: bool) -> None:
        self._run_count = 0
        self._device_type = example.parameters[0].device.type
        # These say what each tensor of the flat list of outputs is. They are filled in while the loss is traced.
        self._metric_keys: list[Key] = []
        self._written_keys: list[Key] = []
        self._gradient_indices: list[int] = []

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            values = dict(zip(example.values, tensors, strict=True))
            outputs = compute_gradients(example.with_values(values))
            self._metric_keys = list(outputs.metrics)
            self._written_keys = list(outputs.written)
            self._gradient_indices = list(outputs.gradients)
            return _flatten(outputs)

        graph_name = type(example.loss).__name__ if cuda_graph else None
        self._function = TracedFunction(on_tensors, list(example.values.values()), graph_name)

    def run(self, inputs: StepInputs) -> StepOutputs | None:
        """Return None if the loss would take another branch on this minibatch."""
        if self._run_count < _FIRST_COMPARISONS or self._run_count % _COMPARE_EVERY == 0:
            self._compare_with_eager(inputs)
        self._run_count += 1

        tensors = self._run_function(inputs.values)
        if tensors is None:
            return None
        return self._unflatten(tensors)

    def _run_function(self, values: Values) -> Sequence[Tensor] | None:
        tensors = [value.contiguous() for value in values.values()]
        if not torch.is_autocast_enabled(self._device_type):
            return self._function(tensors)
        # The trace already has the casts that autocast made.
        with torch.autocast(self._device_type, enabled=False):
            return self._function(tensors)

    def _compare_with_eager(self, inputs: StepInputs) -> None:
        # Each run gets a copy of the minibatch, since a loss may change that in place.
        with _side_effects_undone(inputs.loss):
            eager_outputs = compute_gradients(inputs.with_values(_contiguous_copies(inputs.values)))
        with _side_effects_undone(inputs.loss):
            traced_tensors = self._run_function(_contiguous_copies(inputs.values))
        if traced_tensors is not None and not _all_close(traced_tensors, _flatten(eager_outputs)):
            raise TracingError("its trace differed from it, so it depends on something that is not a tensor")

    def _unflatten(self, tensors: Sequence[Tensor]) -> StepOutputs:
        # Each `zip` stops at the end of its keys, and leaves the remaining tensors for the next.
        remaining = iter(tensors)
        metrics = dict(zip(self._metric_keys, remaining, strict=False))
        written = dict(zip(self._written_keys, remaining, strict=False))
        gradients = dict(zip(self._gradient_indices, remaining, strict=False))
        clip_divisor = next(remaining, None)
        return StepOutputs(metrics, written, gradients, clip_divisor)


def _flatten(outputs: StepOutputs) -> list[Tensor]:
    tensors = [*outputs.metrics.values(), *outputs.written.values(), *outputs.gradients.values()]
    if outputs.clip_divisor is not None:
        tensors.append(outputs.clip_divisor)
    return tensors


def _contiguous_copies(values: Values) -> Values:
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in values.items()}


def _all_close(traced: Sequence[Tensor], eager: Sequence[Tensor]) -> bool:
    if len(traced) != len(eager):
        return False
    return all(_is_close(found, expected) for found, expected in zip(traced, eager, strict=True))


def _is_close(traced: Tensor, eager: Tensor) -> bool:
    tolerance = 1e-7
    if not traced.is_cpu and traced.numel() > 0:
        # On a GPU, two runs of one convolution's gradient round differently.
        largest = eager.float().nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
        tolerance += 1e-2 * largest
    return torch.allclose(traced, eager, rtol=1e-4, atol=tolerance, equal_nan=True)


@contextmanager
def _side_effects_undone(loss: object) -> Iterator[None]:
    """At the end, put back the global random generators, and the loss's buffers and numeric attributes."""
    with ExitStack() as undo:
        undo.callback(set_global_rng_state, get_global_rng_state())
        if isinstance(loss, nn.Module):
            for tensor in weights_of(loss).values():
                if not tensor.requires_grad and not tensor.is_meta:
                    undo.callback(_restore_tensor, tensor, tensor.clone())
            for module in loss.modules():
                numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
                undo.callback(vars(module).update, numbers)
        yield


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    tensor.data.copy_(saved)
