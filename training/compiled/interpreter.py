"""Running a trace for `TracedFunction`, in one of three ways: in TorchScript, in Python, or as a CUDA graph.

`_Interpreter` runs the operations in Python. The other two ways are made by watching one call of it.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ...common.cuda_graphs import CudaGraphRunner, TensorFunction
from .operations import Trace, TraceValue, as_result_list, replace_each

# It takes the tensors of `Trace.inputs`, and returns those of `Trace.returned`, perhaps with others after them.
TraceRunner: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def make_runner(trace: Trace, graph_name: str | None) -> TraceRunner:
    """Choose how the trace is run. With a `graph_name` that is as a CUDA graph. This may run the trace once."""
    if graph_name is not None:
        return _as_cuda_graph(trace, graph_name)
    if _suits_torchscript(trace):
        # TorchScript is deprecated, and only makes a run quicker. If it fails, or is gone, Python serves.
        with contextlib.suppress(Exception):
            return _in_torchscript(trace)
    return _in_python(trace)


def _in_python(trace: Trace) -> TraceRunner:
    externals = _external_tensors(trace)
    interpret = _Interpreter(trace, trace.returned)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # No tensor here requires a gradient, but only in this mode does an LSTM's kernel keep what its backward needs.
        with torch.enable_grad():
            return interpret([*inputs, *externals])

    return run


def _in_torchscript(trace: Trace) -> TraceRunner:
    """TorchScript's interpreter takes a third of Python's time for each operation. Nothing else uses TorchScript."""
    examples = [value.tensor for value in trace.inputs]
    externals = _external_tensors(trace)
    # It would drop an operation whose result is unused, even a random draw or a batch norm. So those are returned too.
    read_values = {value for operation in trace.operations for value in operation.reads} | set(trace.returned)
    effects = [operation for operation in trace.operations if operation.is_random or operation.writes]
    unread = [value for operation in effects for value in operation.tensor_results if value not in read_values]
    interpreter = _Interpreter(trace, trace.returned + unread)

    def interpret(*tensors: Tensor) -> tuple[Tensor, ...]:
        return interpreter(tensors)

    no_autocast = torch.autocast(examples[0].device.type, enabled=False)  # The trace already has autocast's casts.
    with torch.no_grad(), no_autocast, warnings.catch_warnings(action="ignore"):
        script: TensorFunction = torch.jit.trace(interpret, (*examples, *externals), check_trace=False)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # TorchScript's optimiser may rewrite operations, and so change how they round.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return script(*inputs, *externals)

    return run


def _suits_torchscript(trace: Trace) -> bool:
    """`torch.jit.trace` cannot take an argument that is a list of booleans, as a convolution's gradient has."""
    for operation in trace.operations:
        for argument in operation.args:
            if isinstance(argument, list) and argument and isinstance(argument[0], bool):
                return False
    return True


def _as_cuda_graph(trace: Trace, name: str) -> TraceRunner:
    externals = _external_tensors(trace)
    constants = [tensor for tensor, value in zip(externals, trace.externals, strict=True) if value.is_constant]
    interpreter = _Interpreter(trace, trace.returned)

    # The externals are not among the graph's inputs, which are copied at each call. It reads them in place.
    def interpret(*inputs: Tensor) -> tuple[Tensor, ...]:
        return interpreter([*inputs, *externals])

    runner = CudaGraphRunner(name, constants=constants)
    return functools.partial(runner.run, interpret)


def _external_tensors(trace: Trace) -> list[Tensor]:
    return [value.tensor.detach() for value in trace.externals]


class _Interpreter:
    """Runs a trace's operations one by one, and returns the tensors of `returned`."""

    def __init__(self, trace: Trace, returned: list[TraceValue]) -> None:
        self._trace = trace
        self._returned = returned
        # Each tensor is freed after the last operation that needs it, as it would be eagerly.
        self._freed_after: list[set[TraceValue]] = []
        needed_later = set(returned)
        for operation in reversed(trace.operations):
            values = {*operation.reads, *operation.tensor_results}
            self._freed_after.append(values - needed_later)
            needed_later |= values
        self._freed_after.reverse()

    def __call__(self, inputs_and_externals: Sequence[Tensor]) -> tuple[Tensor, ...]:
        trace = self._trace
        tensors: dict[TraceValue | None, Tensor] = dict(
            zip(trace.inputs + trace.externals, inputs_and_externals, strict=True)
        )
        for operation, freed in zip(trace.operations, self._freed_after, strict=True):
            args = replace_each(TraceValue, tensors.__getitem__, operation.args)
            kwargs = replace_each(TraceValue, tensors.__getitem__, operation.kwargs)
            result = operation.operator(*args, **kwargs)
            tensors.update(zip(operation.results, as_result_list(result), strict=True))
            for value in freed:
                del tensors[value]
        return tuple(tensors[value] for value in self._returned)
