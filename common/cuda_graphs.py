"""Running a function of GPU tensors as a CUDA graph, which launches all of its kernels in one call.

`CudaGraphRunner` does this for any function, and serves the traced loss under `compile="graph"`. `GraphedPolicy` keeps
a policy's graphs, for a collector with `cudagraph_policy=True`.

A graph repeats the kernels that it captured, on the same memory, and runs no Python. So a function is first watched for
anything that a graph would silently get wrong. If there is any, it goes on running eagerly, with one warning.
"""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .fingerprint import Fingerprint
from .internals.modules import global_module_hooks
from .internals.operators import Operator, intercept_operators, tensors_in
from .internals.tensordicts import torchrl_acting_as_in_a_capture
from .keys import Key, Values
from .python_state import SideEffectCheck

TensorFunction: TypeAlias = Callable[..., Sequence[Tensor]]

_WARM_UP_CALLS = 3  # In these eager calls, libraries choose their kernels and allocate their memory.
_MAX_GRAPHS_PER_POLICY = 8
_FIRST_TORCH_TO_RECOVER = "2.13"  # An earlier one leaves its allocator broken after a failed capture.


class _CapturedGraph(NamedTuple):
    """A graph, with the tensors that it always reads its inputs from and writes its outputs to."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for graph_input, tensor in zip(self.inputs, inputs, strict=True):
            graph_input.copy_(tensor)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


class CudaGraphRunner:
    """Runs one function: eagerly for the first few calls, and then as a CUDA graph if it can.

    Args:
        name: What a warning calls the function.
        owner: The object whose attributes the function uses. A function that changes them gets no graph.
        constants: Tensors on the CPU that each hold one number which never changes. The function may read these.

    Attributes:
        gave_up: Whether the function will always run eagerly.
    """

    def __init__(self, name: str, owner: object = None, constants: Sequence[Tensor] = ()) -> None:
        self.gave_up = False
        self._name = name
        self._owner = owner
        self._constants = constants
        self._warm_up_count = 0
        self._captured: _CapturedGraph | None = None
        # A graph has only the addresses of the tensors that it reads. The graph of a failed capture is kept here too.
        self._kept_alive: list[object] = []

    def run(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Have the effects of one call of `function(*inputs)`, and return outputs that no later call overwrites.

        At every call, the function must do the same work, on inputs of the same shapes.
        """
        if not self.gave_up and not _are_tensors(inputs):
            self._give_up("it reads text")
        if self.gave_up:
            return function(*inputs)

        device_type = inputs[0].device.type
        # A graph's tensors outlive the caller's inference mode, and the casts that the caller's autocast has cached.
        uncached_autocast = torch.autocast(
            device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False
        )
        with torch.inference_mode(False), torch.no_grad(), uncached_autocast:
            if self._warm_up_count < _WARM_UP_CALLS:
                return self._warm_up(function, inputs)
            if self._captured is None:
                self._captured = self._try_to_capture(function, inputs)
            if self._captured is None:
                return function(*inputs)
            return self._captured.run(inputs)

    def _warm_up(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the function eagerly, and give up if it does anything that a graph could not repeat."""
        self._warm_up_count += 1
        if self._warm_up_count == 1:  # The first call is not watched, since it may fill caches.
            return function(*inputs)

        side_effects = SideEffectCheck(self._owner)
        watcher = _OperatorWatcher(self._constants)
        with (
            torchrl_acting_as_in_a_capture(),
            _warnings_with_synchronization(inputs[0].device) as caught,
            intercept_operators(watcher.run_operator),
        ):
            outputs = function(*inputs)
        self._kept_alive = list(watcher.external_tensors)

        side_effect = side_effects.side_effect()
        if not _are_tensors(outputs):
            self._give_up("it writes text")
        elif any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("it waits for the value of a tensor")
        elif side_effect is not None:
            self._give_up(side_effect)
        elif watcher.cpu_operator is not None:
            self._give_up(f"its {watcher.cpu_operator} uses a tensor on the CPU")
        return outputs

    def _try_to_capture(self, function: TensorFunction, inputs: Sequence[Tensor]) -> _CapturedGraph | None:
        device = inputs[0].device
        cuda = torch.get_device_module(device)
        graph = cuda.CUDAGraph()
        graph_inputs = [tensor.clone() for tensor in inputs]
        gc.collect()  # An old graph that was freed during the capture would spoil it.

        # A capture that fails leaves its stream as the current one, so the outer `with` puts the caller's back.
        with cuda.device(device), cuda.stream(cuda.current_stream()):
            try:
                with _capturing(cuda, graph), torchrl_acting_as_in_a_capture():
                    graph_outputs = function(*graph_inputs)
            except RuntimeError as error:
                cause = _first_line_of_cause(error)
                if torch.__version__ < _FIRST_TORCH_TO_RECOVER:
                    raise RuntimeError(
                        f"capturing {self._name} as a CUDA graph raised {cause!r}, and torch {torch.__version__} "
                        f"cannot go on after that. Turn the graph off, or install torch {_FIRST_TORCH_TO_RECOVER}."
                    ) from error
                self._give_up(f"capturing it raised {cause!r}")
                # The random generator now refuses all draws, until some capture has succeeded.
                with _capturing(cuda, cuda.CUDAGraph()):
                    graph_inputs[0].clone()
                self._kept_alive.append(graph)
                return None
        return _CapturedGraph(graph, graph_inputs, graph_outputs)

    def _give_up(self, reason: str) -> None:
        self.gave_up = True
        _warn_of_no_graph(self._name, reason)


def _capturing(cuda: ModuleType, graph: torch.cuda.CUDAGraph) -> AbstractContextManager[None]:
    # Graphs of one stream would share cuBLAS's workspace, and the first of them to end would free it.
    # In the default mode, any other thread's use of the GPU would spoil the capture, as a prefetching buffer's does.
    capture: AbstractContextManager[None] = cuda.graph(graph, stream=cuda.Stream(), capture_error_mode="thread_local")
    return capture


class _OperatorWatcher:
    """Sees each operator of one eager call.

    Attributes:
        cpu_operator: The first operator that used a tensor on the CPU, if any did. A graph would refuse it or, worse,
            keep the tensor's present value for ever.
        external_tensors: The tensors that the call read but did not make.
    """

    def __init__(self, constants: Sequence[Tensor]) -> None:
        self.cpu_operator: Operator | None = None
        self.external_tensors: list[Tensor] = []
        # The constants, and the results of operators on the GPU. They are held so that no other tensor gets their ids.
        self._known = {id(tensor): tensor for tensor in constants}

    def run_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        inputs = tensors_in([args, kwargs])
        outputs = tensors_in(result)

        self.external_tensors += [tensor for tensor in inputs if id(tensor) not in self._known]
        # All outputs of an operator on the GPU are fine, though attention also returns its seed as a number on the CPU.
        if not all(tensor.is_cpu for tensor in outputs):
            self._known.update({id(tensor): tensor for tensor in outputs})
        if self.cpu_operator is None and not all(self._is_allowed(tensor) for tensor in inputs + outputs):
            self.cpu_operator = operator
        return result

    def _is_allowed(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu:
            return True
        return tensor.ndim == 0 and id(tensor) in self._known


@contextmanager
def _warnings_with_synchronization(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """Collect all warnings in a list, and have torch warn whenever the CPU waits for this device."""
    cuda = torch.get_device_module(device)
    previous_mode = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            cuda.set_sync_debug_mode(previous_mode)


def _are_tensors(values: Sequence[object]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _first_line_of_cause(error: BaseException) -> str:
    """An error during a capture makes the end of the capture raise too. The earlier one says what went wrong."""
    if error.__context__ is not None:
        error = error.__context__
    return str(error).splitlines()[0]


def _warn_of_no_graph(name: str, reason: str) -> None:
    warnings.warn(f"{name} runs without a CUDA graph, since {reason}", stacklevel=2)


class GraphedPolicy:
    """A policy's graphs, which last from batch to batch.

    There is one for each combination of the inputs' shapes, the exploration type and the policy's fingerprint.
    """

    def __init__(self) -> None:
        self._policy: object = None
        self._graphs: dict[Hashable, _PolicyGraph] = {}
        self._fingerprints: list[Fingerprint] = []  # The keys of `_graphs` have positions in this list.
        self._gave_up = False

    def wrap(
        self, policy: object, call: Callable[[Values], Values], exploration: Hashable
    ) -> Callable[[Values], Values]:
        """Return a function that does what `call` does, through a graph. `call` runs the policy on flat dicts.

        The policy's attributes are looked at now, so wrap it again whenever they may have changed.
        """
        if policy is not self._policy:
            self._policy = policy
            self._graphs = {}
            self._fingerprints = []
            self._gave_up = False
        if self._gave_up:
            return call
        fingerprint = Fingerprint((policy, global_module_hooks()))
        if fingerprint not in self._fingerprints:
            self._fingerprints.append(fingerprint)
        settings = (exploration, torch.is_autocast_enabled("cuda"), self._fingerprints.index(fingerprint))
        return functools.partial(self._run, call, settings)

    def _run(self, call: Callable[[Values], Values], settings: Hashable, inputs: Values) -> Values:
        if self._gave_up:
            return call(inputs)

        shapes = tuple((key, value.shape) for key, value in inputs.items())
        graph = self._graphs.get((settings, shapes))
        if graph is None:
            obstacle = self._obstacle_to_new_graph()
            if obstacle is not None:
                self._gave_up = True
                _warn_of_no_graph("the policy", obstacle)
                return call(inputs)
            graph = _PolicyGraph(self._policy)
            self._graphs[settings, shapes] = graph

        outputs = graph.run(call, inputs)
        self._gave_up = graph.runner.gave_up
        return outputs

    def _obstacle_to_new_graph(self) -> str | None:
        if not isinstance(self._policy, nn.Module):
            return "it is no nn.Module, so what it depends on cannot be seen"
        if len(self._graphs) >= _MAX_GRAPHS_PER_POLICY:
            return "its attributes keep changing. Keep numbers in tensors."
        return None


class _PolicyGraph:
    """One graph of a policy. It converts between the policy's dicts and the runner's sequences of tensors."""

    def __init__(self, policy: object) -> None:
        self.runner = CudaGraphRunner("the policy", owner=policy)
        self._output_keys: list[Key] = []  # The graph returns only tensors, so these are from the last eager call.

    def run(self, call: Callable[[Values], Values], inputs: Values) -> Values:
        def call_on_tensors(*tensors: Tensor) -> list[Tensor]:
            outputs = call(dict(zip(inputs, tensors, strict=True)))
            self._output_keys = list(outputs)
            return list(outputs.values())

        output_tensors = self.runner.run(call_on_tensors, list(inputs.values()))
        return dict(zip(self._output_keys, output_tensors, strict=True))
