"""Running a trace for `TracedFunction`, in one of three ways: in TorchScript, in Python, or as a CUDA graph.

`_Interpreter` runs the operations in Python. The other two ways are made by watching one call of it.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.cuda_graphs import CudaGraphRunner, TensorFunction
from ...common.internals.operators import set_script_optimization
from .lanes import plan_pieces
from .operations import Trace, TraceRunner, TraceValue, as_result_list, replace_each
from .two_threads import CompiledPiece, QuickerRunner, TwoThreadRunner, may_use_second_thread


def make_runner(trace: Trace, graph_name: str | None) -> TraceRunner:
    """Choose how the trace is run. With a `graph_name` that is as a CUDA graph. This may run the trace once."""
    if graph_name is not None:
        return _as_cuda_graph(trace, graph_name)
    if _suits_torchscript(trace):
        # TorchScript is deprecated, and only makes a run quicker. If it fails, or is gone, Python serves.
        with contextlib.suppress(Exception):
            return _in_torchscript(trace)
    return _in_python(trace)


def _in_torchscript(trace: Trace) -> TraceRunner:
    """TorchScript's interpreter takes a third of Python's time for each operation. Nothing else uses TorchScript."""
    run_scripts = _script_of(trace, [value.tensor for value in trace.inputs])
    with contextlib.suppress(Exception):  # A second thread, too, only makes a run quicker.
        on_two_threads = _on_two_threads(trace)
        if on_two_threads is not None:
            run_scripts = QuickerRunner(run_scripts, on_two_threads)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # TorchScript's optimiser may rewrite operations, and so change how they round.
        was_enabled = set_script_optimization(False)
        try:
            return run_scripts(inputs)
        finally:
            set_script_optimization(was_enabled)

    return run


def _on_two_threads(trace: Trace) -> TraceRunner | None:
    is_on_cpu = all(value.tensor.is_cpu for value in trace.inputs + trace.externals)
    pieces = plan_pieces(trace) if is_on_cpu and may_use_second_thread() else None
    if pieces is None:
        return None
    compiled = []
    for piece in pieces:
        piece_trace = piece.as_trace(trace)
        examples = [value.tensor.detach().clone() for value in piece_trace.inputs]  # The piece may write to them.
        compiled.append(CompiledPiece(piece.lane, piece.waits_for, piece_trace, _script_of(piece_trace, examples)))
    return TwoThreadRunner(trace, compiled)


def _in_python(trace: Trace) -> TraceRunner:
    externals = _external_tensors(trace)
    interpret = _Interpreter(trace, trace.returned)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # No tensor here requires a gradient, but only in this mode does an LSTM's kernel keep what its backward needs.
        with torch.enable_grad():
            return interpret([*inputs, *externals])

    return run


def _script_of(trace: Trace, examples: Sequence[Tensor]) -> TraceRunner:
    externals = _external_tensors(trace)
    # TorchScript would drop an operation whose result is unused, even a random draw or a batch norm. So it is returned.
    read_values = {value for operation in trace.operations for value in operation.reads} | set(trace.returned)
    effects = [operation for operation in trace.operations if operation.is_random or operation.writes]
    unread = [value for operation in effects for value in operation.tensor_results if value not in read_values]
    interpreter = _Interpreter(trace, trace.returned + unread)

    def interpret(*tensors: Tensor) -> tuple[Tensor, ...]:
        return interpreter(tensors)

    device_type = examples[0].device.type if examples else "cpu"
    no_autocast = torch.autocast(device_type, enabled=False)  # The trace already has autocast's casts.
    with torch.no_grad(), no_autocast, warnings.catch_warnings(action="ignore"):
        script: TensorFunction = torch.jit.trace(interpret, (*examples, *externals), check_trace=False)
    return lambda inputs: script(*inputs, *externals)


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
