"""Tracing a function's tensor operations once, and running them again without the function's Python.

A trace runs the same kernels on the same numbers as the function would, less any work that is repeated or unused. Every
tensor that the function read from elsewhere, such as a weight, is read again in place. A branch on a tensor's value
becomes a guard, which is checked after each run. `traced_loss.py` is the caller, but nothing here knows of losses.

Torch's `make_fx` is not used, since it refuses a loss that branches on a tensor, and its passes leave more operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...common.cuda_graphs import TensorFunction
from ...common.internals import Operator, intercept_operators, is_conversion_to_number, written_arguments
from .interpreter import make_runner
from .operations import Guard, Operation, Trace, TraceValue, as_result_list, replace_each, values_in
from .passes import optimize

_aten = torch.ops.aten
_ARITHMETIC = {_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor}

# What these methods of a tensor do would be missing from a trace: they take its numbers out of torch, or set `grad`.
_UNTRACEABLE_METHODS = {"numpy", "tolist", "__array__", "__repr__", "__format__", "backward"}


class TracingError(Exception):
    """A function cannot be traced. The message is the reason, worded to follow "it cannot be traced, since"."""


class TracedFunction:
    """Stands in for a function that takes tensors and returns tensors, and is quicker.

    Making one calls the function, and may run its trace once too. Both have their side effects.

    Args:
        function: It is called with the inputs as separate arguments.
        example_inputs: Every later call must have inputs of these shapes and types.
        graph_name: If there is one, the trace runs as a CUDA graph. Warnings about that graph use this name.

    Raises:
        TracingError: What the function does would not follow from its tensor operations alone.
    """

    def __init__(
        self, function: TensorFunction, example_inputs: Sequence[Tensor], graph_name: str | None = None
    ) -> None:
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example_inputs]
        trace = _Tracer().trace(function, inputs)
        optimize(trace)

        self._output_count = len(trace.outputs)
        self._guard_numbers = [guard.expected for guard in trace.guards]
        self._run = make_runner(trace, graph_name)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the function's outputs, or None if it would have taken another branch on these inputs.

        The inputs must be contiguous. The outputs are tensors of inference mode.
        """
        with torch.inference_mode():
            returned = self._run(inputs)
        guard_numbers = [tensor.item() for tensor in returned[self._output_count :]]
        if guard_numbers != self._guard_numbers:
            return None
        return returned[: self._output_count]


class _Tracer:
    """Makes one trace, by standing between a function and torch's operators."""

    def __init__(self) -> None:
        self._values: dict[int, TraceValue] = {}  # The keys are the ids of tensors.
        self._externals: list[TraceValue] = []
        self._operations: list[Operation] = []
        self._guards: list[Guard] = []

    def trace(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Trace:
        input_values = [self._new_value(tensor) for tensor in inputs]
        with _RefuseUntraceableMethods(), intercept_operators(self._run_operator):
            outputs = function(*inputs)
        output_values = [self._value_of(tensor) for tensor in outputs]
        return Trace(input_values, self._externals, self._operations, output_values, self._guards)

    def _run_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is _aten.lift_fresh.default:
            # This announces a tensor that was made from Python's numbers. Each run gets a copy that it may change.
            self._value_of(args[0]).is_constant = True
            operator = _aten.clone.default
        if _is_arithmetic_with_number(operator, args):
            # Otherwise every run would turn the number into a tensor again.
            tensor, number = args
            constant = torch.tensor(number, dtype=torch.float32)
            self._value_of(constant).is_constant = True
            args = (tensor, constant)

        traced_args = replace_each(Tensor, self._value_of, args)
        traced_kwargs = replace_each(Tensor, self._value_of, kwargs)
        result = operator(*args, **kwargs)

        if is_conversion_to_number(operator):
            self._add_guard(traced_args[0], result)
        elif _depends_on_data(operator, traced_args):
            raise TracingError(f"the result of its {operator} depends on the data in a way that cannot be traced")
        else:
            self._add_operation(operator, traced_args, traced_kwargs, result)
        return result

    def _add_guard(self, value: TraceValue, number: bool | int | float) -> None:
        # A float that is computed would hardly ever be the same twice.
        if isinstance(number, float) and not value.is_constant:
            raise TracingError("it turns a tensor into a Python number")
        self._guards.append(Guard(value, number))

    def _add_operation(self, operator: Operator, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        if torch.Tag.inplace_view in operator.tags:
            # `squeeze_` and its like change a tensor's shape. In a run, that tensor may also serve as another value.
            operator = _out_of_place_form(operator)
        writes = values_in(written_arguments(operator, args, kwargs))
        if not writes and not isinstance(result, Tensor | tuple | list):
            return  # It only asked about a tensor, for its size or its device.

        results = [self._new_value(item) if isinstance(item, Tensor) else None for item in as_result_list(result)]
        self._operations.append(Operation(operator, args, kwargs, writes, results))

    def _value_of(self, tensor: Tensor) -> TraceValue:
        """Return a tensor's value. A tensor that is neither an input nor the result of an operation is external."""
        if id(tensor) not in self._values:
            self._externals.append(self._new_value(tensor))
        return self._values[id(tensor)]

    def _new_value(self, tensor: Tensor) -> TraceValue:
        if tensor.layout is not torch.strided:
            raise TracingError("it uses a sparse tensor")
        # Values keep their tensors alive, so no id and no address is used twice during tracing.
        address = tensor.untyped_storage().data_ptr()
        storage = address if address != 0 else object()  # Empty tensors all have the address 0, and share nothing.
        value = TraceValue(tensor, storage)
        self._values[id(tensor)] = value
        return value


class _RefuseUntraceableMethods(TorchFunctionMode):
    """Sees calls of tensors' methods, including those which come down to no operator."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _UNTRACEABLE_METHODS:
            raise TracingError(f"it calls {name}() on a tensor")
        if kwargs is None:
            kwargs = {}
        return func(*args, **kwargs)


def _is_arithmetic_with_number(operator: Operator, args: Sequence[Any]) -> bool:
    """Whether this combines a float32 tensor with a Python number, as `x * 0.5` does."""
    if operator not in _ARITHMETIC:
        return False
    left, right = args
    return isinstance(left, Tensor) and left.dtype is torch.float32 and type(right) in (int, float)


def _depends_on_data(operator: Operator, traced_args: list[Any]) -> bool:
    """Whether a Python value that it returns, or the shape of a result, depends on the numbers in a tensor."""
    if torch.Tag.data_dependent_output in operator.tags:
        return True
    if operator is _aten.index.Tensor:  # Torch tags all indexing, but only a mask makes the shape vary.
        _, indices = traced_args
        return any(index.tensor.dtype in (torch.bool, torch.uint8) for index in values_in(indices))
    return torch.Tag.dynamic_output_shape in operator.tags


def _out_of_place_form(operator: Operator) -> Operator:
    """Turn `squeeze_.dim` into `squeeze.dim`, for example."""
    name, _, overload = operator.__name__.partition(".")
    overloads = getattr(_aten, name.removesuffix("_"))
    out_of_place: Operator = getattr(overloads, overload)
    return out_of_place
