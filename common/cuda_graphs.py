"""Running a function of a GPU's tensors as a CUDA graph, which launches all of its kernels in one call."""

from __future__ import annotations

import gc
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .internals import intercept_operators, tensors_in, tree_leaves
from .keys import Values

SCALARS = (bool, int, float, str, np.generic, type(None))
_WARM_UPS = 3  # plain calls, in which libraries choose their kernels and take their memory
_MAX_GRAPHS = 8


def outside_streams() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


class _Watch:
    """Notes an operation on the CPU's tensors, which a graph would refuse or, worse, freeze at today's value."""

    obstacle = ""

    def __init__(self, constants: Sequence[Tensor]) -> None:
        self._known = {id(tensor): tensor for tensor in constants}
        self.outside: list[Tensor] = []  # what was read, and made elsewhere

    def __call__(self, function: Any, args: Any, kwargs: Any) -> Any:
        result, reads = function(*args, **kwargs or {}), tensors_in([args, kwargs])
        self.outside += [tensor for tensor in reads if id(tensor) not in self._known]
        made = tensors_in(result)
        if any(not tensor.is_cpu for tensor in made):  # attention also gives its seed, as a number on the CPU
            self._known |= {id(tensor): tensor for tensor in made}
        if any(tensor.is_cpu and (tensor.ndim or id(tensor) not in self._known) for tensor in (*reads, *made)):
            self.obstacle = self.obstacle or f"its {function} uses a tensor on the CPU"
        return result


class GraphedFunction:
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
        if not all(isinstance(value, Tensor) for value in inputs):
            self.refuse("it reads text")
            return self.function(*inputs)
        device = inputs[0].device
        card, kind, cast = torch.get_device_module(device), device.type, torch.is_autocast_enabled(device.type)
        # A graph's tensors outlive the caller's inference mode, and its autocast's cache.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=cast, cache_enabled=False):
            if self._calls < _WARM_UPS:
                return self._watched(card, inputs)
            if self._graph is None and not self._capture(card, inputs):
                return self.function(*inputs)
            for own, tensor in zip(self._inputs, inputs, strict=True):
                own.copy_(tensor)
            self._graph.replay()
            return [tensor.clone() for tensor in self._outputs]

    def _watched(self, card: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._calls += 1
        if self._calls == 1:  # which may fill caches
            return self.function(*inputs)
        before, streams, level = self._frozen(), outside_streams(), card.get_sync_debug_mode()
        watch = _Watch(self._constants)
        with warnings.catch_warnings(record=True, action="always") as caught, intercept_operators(watch):
            card.set_sync_debug_mode("warn")
            try:
                outputs = self.function(*inputs)
            finally:
                card.set_sync_debug_mode(level)
        self._read = watch.outside  # a graph has only their addresses
        if not all(isinstance(value, Tensor) for value in outputs):
            self.refuse("it writes text")
        elif any("called a synchronizing" in str(each.message) for each in caught):
            self.refuse("it waits for the value of a tensor")
        elif streams != outside_streams():
            self.refuse("it draws random numbers outside torch")
        elif before != self._frozen():
            self.refuse("it changes its own attributes")
        elif watch.obstacle:
            self.refuse(watch.obstacle)
        return outputs

    def _capture(self, card: Any, inputs: Sequence[Tensor]) -> bool:
        self._graph, self._inputs = card.CUDAGraph(), [tensor.clone() for tensor in inputs]
        gc.collect()  # an old graph that ended during the capture would spoil it
        # Graphs of one stream share cuBLAS's workspace, which the first to end frees. A failure leaves the stream set.
        with card.device(inputs[0].device), card.stream(card.current_stream()):
            try:
                with card.graph(self._graph, stream=card.Stream()):
                    self._outputs = self.function(*self._inputs)
            except RuntimeError as error:
                self.refuse(f"capturing it raised {str(error.__context__ or error).splitlines()[0]!r}")
                with card.graph(card.CUDAGraph(), stream=card.Stream()):  # only this frees the random generator
                    self._inputs[0].clone()
        return not self.refused

    def refuse(self, reason: str) -> None:
        self.refused = True
        warnings.warn(f"{self._name} runs without a CUDA graph, since {reason}", stacklevel=2)


class GraphedPolicy:
    """A policy's graphs, which last from batch to batch: one for each number of rows and state of its attributes."""

    def __init__(self) -> None:
        self._policy: Any = None

    def wrap(self, policy: Any, call: Callable[[Values], Values], mode: Any) -> Callable[[Values], Values]:
        """`call` runs the policy as it is now."""
        if policy is not self._policy:
            self._policy, self._graphs, self._refused = policy, dict[Any, tuple[GraphedFunction, list[Any]]](), False
        state = mode, torch.is_autocast_enabled("cuda"), self._frozen()

        def run(inputs: Values) -> Values:
            if self._refused:
                return call(inputs)

            def function(*tensors: Tensor) -> list[Tensor]:
                keys[:] = outputs = call(dict(zip(inputs, tensors, strict=True)))
                return list(outputs.values())

            if (form := (state, *((key, value.shape) for key, value in inputs.items()))) not in self._graphs:
                self._graphs[form] = GraphedFunction(function, "the policy", self._frozen), []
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
        attributes = [pair for module in self._policy.modules() for pair in vars(module).items()]
        items = tree_leaves([item for name, item in attributes if name[0] != "_" or not isinstance(item, dict)])
        tensors = [*self._policy.parameters(), *self._policy.buffers(), *tensors_in(items)]
        return *(item for item in items if isinstance(item, SCALARS)), *((id(t), t.data_ptr()) for t in tensors)
