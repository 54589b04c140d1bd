"""Tracing a function's tensor operations once, and running them again without the function's Python.

A trace runs the same kernels on the same numbers as the function would, less any work that is repeated or unused. Every
tensor that the function read from elsewhere, such as a weight, is read again in place. A branch on a tensor's value
becomes a guard, which is checked after each run. `traced_loss.py` is the caller, but nothing here knows of losses.

Torch's `make_fx` is not used, since it refuses a loss that branches on a tensor, and its passes leave more operations.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...common.cuda_graphs import TensorFunction
from ...common.internals.operators import (
    Operator,
    inference_mode,
    intercept_operators,
    is_conversion_to_number,
    tree_leaves,
    written_arguments,
)
from .interpreter import make_runner
from .operations import Guard, Operation, Trace, TraceValue, as_result_list, replace_each, values_in
from .passes import optimize
from .tensor_state import TensorState

_aten = torch.ops.aten
_ARITHMETIC = {_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor}

# What these methods of a tensor do would be missing from a trace: they take its numbers out of torch, or set `grad`.
_UNTRACEABLE_METHODS = {"numpy", "tolist", "__array__", "__repr__", "__format__", "backward", "__dlpack__"}


class TracingError(Exception):
    """A function cannot be traced. The message is the reason, worded to follow "it cannot be traced, since"."""


class Recording:
    """One real call of a function that takes tensors and returns tensors, with a trace of what it did.

    Args:
        function: It is called with the inputs as separate arguments.
        inputs: Every run of the trace must have inputs of these shapes and types.

    Attributes:
        outputs: Copies of what the function returned.
        refusal: Why what it does would not follow from the trace alone, or None if it would.

    Raises:
        TracingError: The function raised an error. What it had done to tensors and to torch's generators is undone.
    """

    def __init__(self, function: TensorFunction, inputs: Sequence[Tensor]) -> None:
        # The function gets copies, since two of these inputs may share memory where a later call's do not.
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        tracer = _Tracer(copies)
        try:
            with _RefuseUntraceableMethods(tracer.refuse), intercept_operators(tracer.run_operator):
                outputs = function(*copies)
        except Exception as error:
            tracer.state_before.restore()
            reason = str(error) if isinstance(error, TracingError) else f"tracing it raised {error!r}"
            raise TracingError(reason) from error

        self.trace = tracer.finish(outputs)
        self.refusal = tracer.refusal
        self.outputs = [output.clone() for output in outputs]
        _copy_back(tracer.written_inputs(), copies, inputs)


class TracedFunction:
    """Stands in for the function of a recording, and is quicker. Making one has no side effects.

    Args:
        recording: It is used up.
        graph_name: If there is one, the trace runs as a CUDA graph. Warnings about that graph use this name.

    Attributes:
        external_tensors: What it reads in place besides its inputs and its constants.

    Raises:
        TracingError: The recording cannot stand in for the function.
    """

    def __init__(self, recording: Recording, graph_name: str | None = None) -> None:
        if recording.refusal is not None:
            raise TracingError(recording.refusal)
        trace = recording.trace
        written = trace.written_storages
        self._written_inputs = [index for index, value in enumerate(trace.inputs) if value.storage in written]
        self._written_externals = _written_externals(trace)
        optimize(trace)
        if trace.guards and (self._written_inputs or self._written_externals):
            # A run finds out only at its end that it took the wrong branch, and would have made its writes by then.
            raise TracingError("it both branches on its data and writes to its state")

        self.external_tensors = [value.tensor for value in trace.externals if not value.is_constant]
        self._generators = _generators_in([[operation.args, operation.kwargs] for operation in trace.operations])
        self._is_random = any(operation.is_random for operation in trace.operations)
        self._device_type = trace.outputs[0].tensor.device.type
        self._output_count = len(trace.outputs)
        self._guard_numbers = [guard.expected for guard in trace.guards]

        before = TensorState(self._written_externals, self._generators)
        self._run = make_runner(trace, graph_name)
        before.restore()
        trace.release_tensors()

    def state(self, inputs: Sequence[Tensor], also: Iterable[Tensor] = ()) -> TensorState:
        """Save all that a call on these inputs would change, and also some other tensors."""
        written_inputs = [inputs[index] for index in self._written_inputs]
        return TensorState([*written_inputs, *self._written_externals, *also], self._generators)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the function's outputs, as tensors of inference mode.

        If it would have taken another branch on these inputs, return None and change nothing.
        """
        if not self._guard_numbers:
            return self._run_on(inputs)[: self._output_count]

        before = self.state(inputs) if self._is_random else None
        # An operation may fail on the very inputs that the function's branch keeps from it.
        with contextlib.suppress(RuntimeError, IndexError):
            returned = self._run_on(inputs)
            guards = returned[self._output_count : self._output_count + len(self._guard_numbers)]
            if [tensor.item() for tensor in guards] == self._guard_numbers:
                return returned[: self._output_count]
        if before is not None:
            before.restore()
        return None

    def _run_on(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        contiguous = [tensor.contiguous() for tensor in inputs]
        # The trace already has the casts that autocast made.
        no_autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if torch.is_autocast_enabled(self._device_type):
            no_autocast = torch.autocast(self._device_type, enabled=False)
        with inference_mode(), no_autocast:
            returned = self._run(contiguous)
            _copy_back(self._written_inputs, contiguous, inputs)
        return returned


def _written_externals(trace: Trace) -> list[Tensor]:
    """Return the parts of external tensors that the trace writes to."""
    external_storages = {value.storage for value in trace.externals}
    writes = [value for operation in trace.operations for value in operation.writes]
    return [value.tensor.detach() for value in writes if value.storage in external_storages]


def _generators_in(arguments: object) -> list[torch.Generator]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Generator)]


def _copy_back(indices: Iterable[int], copies: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
    for index in indices:
        originals[index].copy_(copies[index].detach())


class _Tracer:
    """Makes one trace, by standing between a function and torch's operators. It never stops the function.

    Attributes:
        refusal: The first reason that it found why the trace would not hold.
        state_before: What the external tensors and the generators were before the function changed them.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.refusal: str | None = None
        self.state_before = TensorState()
        self._values: dict[int, TraceValue] = {}  # The keys are the ids of tensors.
        self._externals: list[TraceValue] = []
        self._operations: list[Operation] = []
        self._guards: list[Guard] = []
        self._inputs = [self._new_value(tensor) for tensor in inputs]
        self._own_storages: set[Hashable] = {value.storage for value in self._inputs}  # No external has these.

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.refusal = reason

    def finish(self, outputs: Sequence[Tensor]) -> Trace:
        output_values = [self._value_of(output) for output in outputs if isinstance(output, Tensor)]
        if len(output_values) < len(outputs):
            self.refuse("it writes something that is not a tensor")
        return Trace(self._inputs, self._externals, self._operations, output_values, self._guards)

    def written_inputs(self) -> list[int]:
        written = {value.storage for operation in self._operations for value in operation.writes}
        return [index for index, value in enumerate(self._inputs) if value.storage in written]

    def run_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
        writes = values_in(written_arguments(operator, traced_args, traced_kwargs))
        self._save_before(writes, _generators_in([args, kwargs]))
        result = operator(*args, **kwargs)

        if is_conversion_to_number(operator):
            self._add_guard(traced_args[0], result)
        elif "c10d" in operator.namespace:
            self.refuse("it talks to other processes")
        elif _depends_on_data(operator, traced_args):
            self.refuse(f"the result of its {operator} depends on the data in a way that cannot be traced")
        self._add_operation(operator, traced_args, traced_kwargs, result)
        return result

    def _save_before(self, writes: Iterable[TraceValue], generators: Iterable[torch.Generator]) -> None:
        for value in writes:
            if value.storage not in self._own_storages:
                self.state_before.add_tensor(value.tensor)
        for generator in generators:
            self.state_before.add_generator(generator)

    def _add_guard(self, value: TraceValue, number: bool | int | float) -> None:
        # A float that is computed would hardly ever be the same twice.
        if isinstance(number, float) and not value.is_constant:
            self.refuse("it turns a tensor into a Python number")
        self._guards.append(Guard(value, number))

    def _add_operation(self, operator: Operator, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        if torch.Tag.inplace_view in operator.tags:
            # `squeeze_` and its like change a tensor's shape. In a run, that tensor may also serve as another value.
            operator = _out_of_place_form(operator)
        writes = values_in(written_arguments(operator, args, kwargs))
        if not writes and not isinstance(result, Tensor | tuple | list):
            return  # It only asked about a tensor, for its size or its device.

        results = [self._new_value(item) if isinstance(item, Tensor) else None for item in as_result_list(result)]
        operation = Operation(operator, args, kwargs, writes, results)
        self._operations.append(operation)
        read_storages = {value.storage for value in operation.reads}
        self._own_storages |= {value.storage for value in operation.tensor_results} - read_storages

    def _value_of(self, tensor: Tensor) -> TraceValue:
        """Return a tensor's value. A tensor that is neither an input nor the result of an operation is external."""
        value = self._values.get(id(tensor))
        if value is None:
            value = self._new_value(tensor)
            self._externals.append(value)
            if value.storage in self._own_storages:
                self.refuse("it makes one tensor from another's memory, without an operation of torch's")
        elif isinstance(value.storage, int) and value.storage != _address_of(tensor):
            self.refuse("it replaces a tensor's `data`")
        return value

    def _new_value(self, tensor: Tensor) -> TraceValue:
        if tensor.layout is not torch.strided:
            self.refuse("it uses a sparse tensor")
        # Values keep their tensors alive, so no id and no address is used twice during tracing.
        address = _address_of(tensor)
        storage = address if address != 0 else object()  # Empty tensors all have the address 0, and share nothing.
        value = TraceValue(tensor, storage)
        self._values[id(tensor)] = value
        return value


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


class _RefuseUntraceableMethods(TorchFunctionMode):
    """Sees calls of tensors' methods, including those which come down to no operator."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _UNTRACEABLE_METHODS:
            self._refuse(f"it calls {name}() on a tensor")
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
