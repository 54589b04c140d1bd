"""Running a function of a GPU's tensors as a CUDA graph, which launches all of its kernels in one call."""

from __future__ import annotations

import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .keys import Values
from .operations import TO_NUMBER, OperationMode, has_varying_shape, tensors_in

SCALARS = (bool, int, float, str, type(None))
_WARM_UPS = 3  # plain calls, in which libraries choose their kernels and take their memory
_MAX_GRAPHS = 8


def outside_streams() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


class _Watch(OperationMode):
    """Notes an operation that a graph would refuse or, worse, freeze at today's value."""

    obstacle = ""

    def __init__(self, constants: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._constants = set(map(id, constants))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, reads = function(*args, **kwargs or {}), tensors_in([args, kwargs])
        if function is TO_NUMBER or has_varying_shape(function, reads):
            self.obstacle = self.obstacle or "it waits for the value of a tensor"
        elif any(t.is_cpu and (t.ndim or id(t) not in self._constants) for t in (*reads, *tensors_in(result))):
            self.obstacle = self.obstacle or f"its {function} uses a tensor on the CPU"
        return result


class Graphed:
    """Each call has the effects of one call of the function, and gives new tensors. Shapes must not change.

    What cannot be captured runs plainly, with a warning. `frozen` gives what else a graph would keep as it was, and
    `constants` are numbers on the CPU that never change.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        name: str,
        frozen: Callable[[], Any] = tuple,
        constants: Sequence[Tensor] = (),
    ) -> None:
        self.function, self._name, self._frozen, self._constants = function, name, frozen, constants
        self._graph: Any = None
        self._calls, self.refused = 0, False

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        if self.refused:
            return self.function(*inputs)
        if self._calls < _WARM_UPS:
            return self._watched(inputs)
        with torch.inference_mode(False), torch.no_grad():  # a graph's tensors outlive the caller's mode
            if self._graph is None and not self._capture(inputs):
                return self.function(*inputs)
            for own, tensor in zip(self._inputs, inputs, strict=True):
                own.copy_(tensor)
            self._graph.replay()
            return [tensor.clone() for tensor in self._outputs]

    def _watched(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        self._calls += 1
        before, streams = self._frozen(), outside_streams()
        with _Watch(self._constants) as watch:
            outputs = self.function(*inputs)
        if not all(isinstance(value, Tensor) for value in (*inputs, *outputs)):
            self.refuse("it reads or writes text")
        elif self._calls > 1:  # a first call may fill caches
            if streams != outside_streams():
                self.refuse("it draws random numbers outside torch")
            elif before != self._frozen():
                self.refuse("it changes its own attributes")
            elif watch.obstacle:
                self.refuse(watch.obstacle)
        return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> bool:
        card = torch.get_device_module(inputs[0].device)
        graph, self._inputs = card.CUDAGraph(), [tensor.clone() for tensor in inputs]
        try:
            with card.device(inputs[0].device), card.graph(graph):
                self._outputs = self.function(*self._inputs)
        except RuntimeError as error:
            self.refuse(f"capturing it raised {str(error).splitlines()[0]!r}")
        self._graph = graph
        return not self.refused

    def refuse(self, reason: str) -> None:
        self.refused = True
        warnings.warn(f"{self._name} runs without a CUDA graph, since {reason}", stacklevel=2)


class GraphedModule:
    """A policy's graphs, which last from batch to batch: one for each number of rows and state of its attributes."""

    def __init__(self) -> None:
        self._policy: Any = None

    def of(self, policy: Any, call: Callable[[Values], Values], mode: Any) -> Callable[[Values], Values]:
        """`call` runs the policy as it is now."""
        if policy is not self._policy:
            self._policy, self._graphs, self._refused = policy, dict[Any, tuple[Graphed, list[Any]]](), False
        state = mode, self._frozen()

        def run(inputs: Values) -> Values:
            if self._refused:
                return call(inputs)

            def function(*tensors: Tensor) -> list[Tensor]:
                keys[:] = outputs = call(dict(zip(inputs, tensors, strict=True)))
                return list(outputs.values())

            if (form := (state, *((key, value.shape) for key, value in inputs.items()))) not in self._graphs:
                self._graphs[form] = Graphed(function, "the policy", self._frozen), []
            graphed, keys = self._graphs[form]
            if not isinstance(policy, torch.nn.Module):
                graphed.refuse("it is no nn.Module, so what it depends on cannot be seen")
            elif len(self._graphs) > _MAX_GRAPHS:
                graphed.refuse("its attributes keep changing. Keep numbers in tensors.")
            graphed.function = function
            results, self._refused = graphed(*inputs.values()), graphed.refused
            return dict(zip(keys, results, strict=True))

        return run

    def _frozen(self) -> tuple[Any, ...]:
        if not isinstance(self._policy, torch.nn.Module):
            return ()
        items = [item for module in self._policy.modules() for item in vars(module).values()]
        tensors = [*self._policy.parameters(), *self._policy.buffers(), *(i for i in items if isinstance(i, Tensor))]
        return *(item for item in items if isinstance(item, SCALARS)), *((id(t), t.data_ptr()) for t in tensors)
