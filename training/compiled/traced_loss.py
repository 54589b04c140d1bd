"""Computing a `LossStep`'s gradients by a trace: making traces when they are needed, and checking them.

The loss's Python runs at most once for a step. A trace is made by watching a real step. To compare the two, the trace
runs first and is undone, which is possible since all that a trace changes is known.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import composite_lp_aggregate, interaction_type, skip_existing
from tensordict.utils import is_non_tensor
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import recurrent_mode
from torchrl.objectives import LossModule

from ...common.fingerprint import Fingerprint, Outline
from ...common.internals.modules import global_module_hooks, has_hook_on_grad_attribute, hooks_of
from ...common.keys import Key
from ...common.python_state import SideEffectCheck
from .gradients import StepInputs, StepOutputs, gradients_by_backward, gradients_for_tracing
from .tensor_state import all_close
from .tracer import Recording, TracedFunction, TracingError

_MAX_TRACES = 16

# Making a trace takes about as long as this many runs of it save. Tracing ends when it is `_MAX_TRACES` traces in debt.
_RUNS_TO_REPAY_A_TRACE = 50

# A trace is compared with the loss itself at its first few runs, and rarely after that.
_FIRST_COMPARISONS = 2
_COMPARE_EVERY = 1000

# A miss is a step at which the loss would take another branch than its trace did, and so runs eagerly after all. Each
# miss adds to a score and each other step takes 1 off, so tracing ends when more than a third of the steps miss.
_MISS_PENALTY = 2
_MAX_MISS_SCORE = 8


def is_comparison_due(runs_so_far: int) -> bool:
    return runs_so_far < _FIRST_COMPARISONS or runs_so_far % _COMPARE_EVERY == 0


class TracedLoss:
    """The traces of a `LossStep`'s loss, one for each fingerprint that it has had of late.

    Args:
        cuda_graphs: Whether each trace is run as a CUDA graph.

    Attributes:
        refusal: Why every later step must run eagerly, worded to follow "since". It is None while tracing goes on.
    """

    def __init__(self, cuda_graphs: bool) -> None:
        self.refusal: str | None = None
        self._cuda_graphs = cuda_graphs
        self._traces: list[_LossTrace] = []  # The one that was used last comes first.
        self._checked: set[_LossTrace] = set()  # Their fingerprints have held since `forget_checks`.
        self._debt = 0  # In runs of a trace.
        self._miss_score = 0
        self._changed_itself = False  # Whether the loss did so in the last step.

    def forget_checks(self) -> None:
        """Say that anything may have changed. Between these calls, only the losses' own attributes are checked."""
        self._checked.clear()

    def compute_gradients(self, inputs: StepInputs) -> StepOutputs | None:
        """Return what `gradients_by_backward` would. None means that nothing was done, and the caller must call it."""
        if torch.is_anomaly_enabled():  # The user wants autograd's own account of an error.
            return None
        if any(value.requires_grad for value in inputs.values.values()):
            self.refusal = "its minibatch requires gradients. Detach it, unless they are meant to flow through it."
            return None

        signature = _signature_of(inputs)
        trace = self._find_trace(signature)
        if trace is None:
            self.forget_checks()
            return self._make_trace(inputs, signature)
        if trace is not self._traces[0]:
            self._traces.remove(trace)
            self._traces.insert(0, trace)
        self._debt = max(0, self._debt - 1)
        self._changed_itself = False

        outputs = trace.run(inputs)
        self._miss_score = max(0, self._miss_score - 1) if outputs is not None else self._miss_score + _MISS_PENALTY
        self.refusal = "it branches on its data" if self._miss_score > _MAX_MISS_SCORE else trace.fault
        return outputs

    def _find_trace(self, signature: Hashable) -> _LossTrace | None:
        candidates = [trace for trace in self._traces if trace.signature == signature]
        for trace in candidates:
            if trace.own_attributes.is_untouched() and (trace in self._checked or trace.fingerprint.is_untouched()):
                self._checked.add(trace)
                return trace
        for trace in candidates:
            fingerprint = Fingerprint(trace.fingerprint.root)
            if fingerprint == trace.fingerprint:
                trace.hold_for(fingerprint)
                return trace
        return None

    def _make_trace(self, inputs: StepInputs, signature: Hashable) -> StepOutputs | None:
        """Take a real step's gradients, and keep a trace of that if it can stand in for later steps."""
        self._debt += _RUNS_TO_REPAY_A_TRACE
        if self._debt > _MAX_TRACES * _RUNS_TO_REPAY_A_TRACE:
            self.refusal = (
                "its attributes or its minibatch's shape keep changing. Keep numbers in tensors, and change those in "
                "place."
            )
            return None
        try:
            owner = _all_that_it_depends_on(inputs)
            side_effects = SideEffectCheck(owner)
            recorded = _RecordedStep(inputs)
        except TracingError as error:
            self.refusal = str(error)
            return None

        side_effect = side_effects.side_effect()
        if side_effect is None:
            self._keep_trace(recorded, signature, owner)
        elif self._changed_itself:  # Once is no fault, since a first call fills caches.
            self.refusal = side_effect
        self._changed_itself = side_effect is not None
        self.refusal = recorded.recording.refusal or self.refusal
        return recorded.outputs

    def _keep_trace(self, recorded: _RecordedStep, signature: Hashable, owner: object) -> None:
        try:
            function = TracedFunction(recorded.recording, recorded.loss_name if self._cuda_graphs else None)
        except TracingError as error:
            self.refusal = str(error)
            return
        # The loss may have reached some modules and tensors through a closure or a global.
        fingerprint = Fingerprint((owner, tuple(recorded.called_modules), tuple(function.external_tensors)))
        self._traces.insert(0, _LossTrace(function, recorded.layout, signature, fingerprint))
        del self._traces[_MAX_TRACES:]


def _signature_of(inputs: StepInputs) -> Hashable:
    """Return all that a trace fixes outside the loss. The trace's fingerprint keeps these ids from being reused."""
    objects = tuple(map(id, [inputs.loss, inputs.run_loss, *inputs.parameters]))
    tensors = tuple((key, value.shape, value.dtype, value.device) for key, value in inputs.values.items())
    structure = None if inputs.tensordict is None else _structure_of(inputs.tensordict)
    options = (tuple(inputs.shape), inputs.diagnostics, inputs.max_grad_norm)
    torchrl_modes = (recurrent_mode(), interaction_type(), skip_existing(), composite_lp_aggregate(nowarn=True))
    torch_modes = (torch.get_default_dtype(), _autocast_dtype("cpu"), _autocast_dtype("cuda"))
    return objects, tensors, structure, options, torchrl_modes, torch_modes


def _structure_of(tensordict: TensorDictBase) -> Hashable:
    """Return what a TensorDict has besides its tensors."""
    if is_non_tensor(tensordict):
        return repr(tensordict.tolist())
    nested = tuple((key, _structure_of(value)) for key, value in tensordict.items() if is_tensor_collection(value))
    return tensordict.batch_size, tuple(tensordict.names), nested


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _all_that_it_depends_on(inputs: StepInputs) -> object:
    """Return the object whose fingerprint a trace needs.

    Raises:
        TracingError: Something in it works only with a real `backward`.
    """
    owner = (inputs.loss, inputs.run_loss, tuple(inputs.parameters), global_module_hooks())
    hooks = [hook for registry in global_module_hooks() for hook in registry.values()]
    for item in Outline(owner).objects:
        _refuse_if_it_needs_backward(item)
        hooks += hooks_of(item)
    # A hook often only takes notes, in a list from its closure. A trace would leave that undone, so it must show.
    closures = [getattr(hook, "__closure__", None) for hook in hooks]
    return owner, tuple(hooks), tuple(closures)


def _refuse_if_it_needs_backward(item: object) -> None:
    if isinstance(item, DistributedDataParallel):
        raise TracingError("DistributedDataParallel averages its gradients during `backward`")
    if isinstance(item, Tensor) and has_hook_on_grad_attribute(item):
        raise TracingError("a parameter has a hook that runs after its gradient is accumulated")


@contextmanager
def _noting_called_modules(modules: list[nn.Module]) -> Iterator[None]:
    def note(module: nn.Module, _: object) -> None:
        _refuse_if_it_needs_backward(module)
        modules.append(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield


@dataclasses.dataclass
class _OutputLayout:
    """Says what each tensor is in the flat list that a trace returns."""

    metric_keys: list[Key]
    written_keys: list[Key]
    removed_keys: list[Key]
    gradient_indices: list[int]

    @classmethod
    def of(cls, outputs: StepOutputs) -> _OutputLayout:
        return cls(list(outputs.metrics), list(outputs.written), outputs.removed, list(outputs.gradients))

    def unflatten(self, tensors: Iterable[Tensor]) -> StepOutputs:
        # Each `zip` stops at the end of its keys, and leaves the remaining tensors for the next.
        remaining = iter(tensors)
        metrics = dict(zip(self.metric_keys, remaining, strict=False))
        written = dict(zip(self.written_keys, remaining, strict=False))
        gradients = dict(zip(self.gradient_indices, remaining, strict=False))
        clip_divisor = next(remaining, None)
        return StepOutputs(metrics, written, self.removed_keys, gradients, clip_divisor)


def _flatten(outputs: StepOutputs) -> list[Tensor]:
    tensors = [*outputs.metrics.values(), *outputs.written.values(), *outputs.gradients.values()]
    if outputs.clip_divisor is not None:
        tensors.append(outputs.clip_divisor)
    return tensors


class _RecordedStep:
    """The gradients of one real step, with a recording of how they came about."""

    def __init__(self, inputs: StepInputs) -> None:
        layouts = []

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            outputs = gradients_for_tracing(inputs.with_values(dict(zip(inputs.values, tensors, strict=True))))
            layouts.append(_OutputLayout.of(outputs))
            return _flatten(outputs)

        self.loss_name = type(inputs.loss).__name__
        self.called_modules: list[nn.Module] = []
        with _noting_called_modules(self.called_modules):
            self.recording = Recording(on_tensors, list(inputs.values.values()))
        (self.layout,) = layouts
        self.outputs = self.layout.unflatten(self.recording.outputs)


def _own_attributes(fingerprint: Fingerprint) -> Fingerprint:
    """Return a small fingerprint, of the attributes of the losses in this one and not of their networks."""
    modules = [item for item in fingerprint.outline.objects if isinstance(item, nn.Module)]
    # The first is the loss itself, which may be a plain module around TorchRL's.
    losses = modules[:1] + [module for module in modules if isinstance(module, LossModule)]
    return Fingerprint(tuple(map(vars, losses)), parts_of=lambda _: [])


class _LossTrace:
    """One trace of a step's gradients, which holds for one signature and one fingerprint.

    Attributes:
        own_attributes: The part of the fingerprint that an algorithm may change between two steps.
        fault: What a comparison with the loss itself has found, if anything.
    """

    def __init__(
        self, function: TracedFunction, layout: _OutputLayout, signature: Hashable, fingerprint: Fingerprint
    ) -> None:
        self.function = function
        self.layout = layout
        self.signature = signature
        self.fingerprint = fingerprint
        self.own_attributes = _own_attributes(fingerprint)
        self.run_count = 0
        self.fault: str | None = None

    def hold_for(self, fingerprint: Fingerprint) -> None:
        """Take a later fingerprint that is equal, so that its quick check passes again."""
        self.fingerprint = fingerprint
        self.own_attributes = _own_attributes(fingerprint)

    def run(self, inputs: StepInputs) -> StepOutputs | None:
        """Return None, having changed nothing, if the loss would take another branch on this minibatch."""
        tensors = list(inputs.values.values())
        if is_comparison_due(self.run_count):
            outputs = self._run_both_ways(inputs, tensors)
        else:
            results = self.function(tensors)
            outputs = None if results is None else self.layout.unflatten(results)
        if outputs is not None:
            self.run_count += 1
        return outputs

    def _run_both_ways(self, inputs: StepInputs, tensors: Sequence[Tensor]) -> StepOutputs | None:
        """Compare the results, the buffers and the random generators. If they differ, the loss's own stand."""
        before = self.function.state(tensors)
        try:
            results = self.function(tensors)
        except Exception as error:  # If the minibatch is at fault, the loss itself will say so.
            before.restore()
            self.fault = f"running its trace raised {error!r}"
            return None
        if results is None:
            return None
        after_trace = self.function.state(tensors)
        all_after_trace = self.function.state(tensors, also=self._buffers())
        before.restore()

        side_effects = SideEffectCheck(self.fingerprint.root)
        eager = gradients_by_backward(inputs)
        agree = _OutputLayout.of(eager) == self.layout and all_close(results, _flatten(eager))
        if not (agree and all_after_trace.is_current()):
            self.fault = "its trace differed from it, so it depends on something that is not a tensor"
        self.fault = side_effects.side_effect() or self.fault
        if self.fault is not None:
            return eager
        # The two may round differently, and a resumed run makes its comparisons at other steps.
        after_trace.restore()
        return self.layout.unflatten(results)

    def _buffers(self) -> list[Tensor]:
        tensors = self.fingerprint.outline.tensors
        return [tensor for tensor in tensors if not tensor.requires_grad and not tensor.is_meta]
