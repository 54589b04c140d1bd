"""Rewriting a trace so that it does less work. No pass changes a single bit of any result.

`tracer.py` calls `optimize` once for each trace.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ...common.internals.operators import is_view
from .operations import Guard, Operation, Trace, TraceValue, replace_each

_aten = torch.ops.aten

# These take only the shape and type of their argument, and none of its numbers.
_SHAPE_ONLY = {_aten.ones_like, _aten.zeros_like, _aten.full_like, _aten.new_zeros, _aten.new_ones, _aten.new_full}

# A constant is held for as long as its trace is. One that is larger than this is computed at each run.
_MAX_CONSTANT_SIZE = 2**16

_IN_PLACE_FORMS = {
    _aten.relu.default: _aten.relu_.default,
    _aten.tanh.default: _aten.tanh_.default,
    _aten.exp.default: _aten.exp_.default,
    _aten.neg.default: _aten.neg_.default,
    _aten.add.Tensor: _aten.add_.Tensor,
    _aten.sub.Tensor: _aten.sub_.Tensor,
    _aten.mul.Tensor: _aten.mul_.Tensor,
    _aten.div.Tensor: _aten.div_.Tensor,
}
_COMMUTATIVE = {_aten.add.Tensor, _aten.mul.Tensor}


def optimize(trace: Trace) -> None:
    """Run every pass, each of which changes the trace in place."""
    _fold_constants(trace)
    trace.guards = [guard for guard in trace.guards if not guard.value.is_constant]
    _remove_duplicates(trace)
    _remove_unused(trace)
    _write_in_place(trace)
    _separate_outputs(trace)


def _is_pure(operation: Operation, written_storages: set[Hashable]) -> bool:
    """Whether its results follow from its arguments alone, and nothing ever writes to either."""
    if operation.is_random or operation.writes:
        return False
    values = operation.reads + operation.tensor_results
    return not any(value.storage in written_storages for value in values)


def _fold_constants(trace: Trace) -> None:
    """Remove each operation whose results are the same in every run, and keep those that it gave during tracing."""
    written_storages = trace.written_storages
    for value in trace.externals:
        value.is_constant = value.is_constant and value.storage not in written_storages
    kept = []
    for operation in trace.operations:
        if _is_pure(operation, written_storages) and _has_constant_results(operation):
            for result in operation.tensor_results:
                result.is_constant = True
                trace.externals.append(result)
        else:
            kept.append(operation)
    trace.operations = kept


def _has_constant_results(operation: Operation) -> bool:
    if any(result.tensor.numel() > _MAX_CONSTANT_SIZE for result in operation.tensor_results):
        return False
    if operation.operator.overloadpacket in _SHAPE_ONLY:
        return True
    return all(value.is_constant for value in operation.reads)


def _remove_duplicates(trace: Trace) -> None:
    """Remove each operation whose results the trace has already, and use the earlier results in their place."""
    written_storages = trace.written_storages
    earlier = _EarlierResults(trace.inputs + trace.externals)
    replacements = _Replacements()

    kept = []
    for operation in trace.operations:
        replacements.apply_to(operation)
        if not _is_pure(operation, written_storages):
            kept.append(operation)
            continue
        equal_results = earlier.find(operation)
        if equal_results is None:
            earlier.add(operation)
            kept.append(operation)
        else:
            replacements.add(operation.tensor_results, equal_results)

    trace.operations = kept
    trace.outputs = [replacements.get(output) for output in trace.outputs]
    trace.guards = [Guard(replacements.get(guard.value), guard.expected) for guard in trace.guards]


class _Replacements:
    """The earlier values that stand in for the results of removed operations."""

    def __init__(self) -> None:
        self._values: dict[TraceValue, TraceValue] = {}
        self._storages: dict[Hashable, Hashable] = {}

    def add(self, removed_values: list[TraceValue], earlier_values: list[TraceValue]) -> None:
        for removed, earlier in zip(removed_values, earlier_values, strict=True):
            self._values[removed] = earlier
            self._storages[removed.storage] = earlier.storage

    def get(self, value: TraceValue) -> TraceValue:
        """Return the value's replacement, or the value itself if it was not removed."""
        return self._values.get(value, value)

    def apply_to(self, operation: Operation) -> None:
        operation.args = replace_each(TraceValue, self.get, operation.args)
        operation.kwargs = replace_each(TraceValue, self.get, operation.kwargs)
        # A view of a removed value now shows the memory of its replacement, and later passes must know that.
        for result in operation.tensor_results:
            result.storage = self._storages.get(result.storage, result.storage)


class _EarlierResults:
    """The results of the pure operations so far, in which a later operation's can be looked up.

    A view is looked up by the elements that it shows, however it was reached, so that `x.t().t()` is found to be `x`.
    Any other operation is looked up by its operator and its arguments.
    """

    def __init__(self, initial_values: list[TraceValue]) -> None:
        self._by_elements: dict[Hashable, TraceValue] = {}
        self._by_call: dict[Hashable, list[TraceValue]] = {}
        for value in initial_values:
            self._by_elements.setdefault(_elements_key(value), value)

    def find(self, operation: Operation) -> list[TraceValue] | None:
        if not _makes_one_view(operation):
            return self._by_call.get(_call_key(operation))
        (view,) = operation.tensor_results
        equal_value = self._by_elements.get(_elements_key(view))
        if equal_value is None:
            return None
        return [equal_value]

    def add(self, operation: Operation) -> None:
        self._by_call[_call_key(operation)] = operation.tensor_results
        for result in operation.tensor_results:
            self._by_elements.setdefault(_elements_key(result), result)


def _makes_one_view(operation: Operation) -> bool:
    return is_view(operation.operator) and len(operation.tensor_results) == 1


def _elements_key(value: TraceValue) -> Hashable:
    tensor = value.tensor
    return value.storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _call_key(operation: Operation) -> Hashable:
    # As text, the arguments can be hashed, and 1, 1.0 and True differ.
    arguments = replace_each(TraceValue, lambda value: f"value {id(value)}", [operation.args, operation.kwargs])
    return operation.operator, repr(arguments)


def _remove_unused(trace: Trace) -> None:
    """Remove the operations and externals that nothing depends on, by working backwards from what a run returns."""
    used_values = set(trace.returned)
    # A write counts if a later operation reads that memory, or if the memory outlives the run.
    used_storages = {value.storage for value in trace.returned + trace.inputs + trace.externals}

    kept = []
    for operation in reversed(trace.operations):
        result_is_used = any(result in used_values for result in operation.tensor_results)
        write_is_used = any(value.storage in used_storages for value in operation.writes)
        # Every random draw stays, so that the generator moves on as it would have.
        if result_is_used or write_is_used or operation.is_random:
            kept.append(operation)
            for value in operation.reads:
                used_values.add(value)
                used_storages.add(value.storage)

    trace.operations = list(reversed(kept))
    trace.externals = [value for value in trace.externals if value in used_values]


def _write_in_place(trace: Trace) -> None:
    """Let an operation write its result over an argument that nothing reads afterwards, and that is still in cache."""
    last_readers: dict[Hashable, Operation] = {}
    for operation in trace.operations:
        for value in operation.reads:
            last_readers[value.storage] = operation
    protected_storages = {value.storage for value in trace.returned + trace.inputs + trace.externals}
    protected_storages |= trace.written_storages

    for operation in trace.operations:
        for position in _positions_to_overwrite(operation):
            argument = operation.args[position]
            is_free = last_readers[argument.storage] is operation and argument.storage not in protected_storages
            if is_free and _can_hold_result(argument, operation):
                # The in-place form overwrites its first argument, so this one is moved there.
                operation.args.insert(0, operation.args.pop(position))
                operation.operator = _IN_PLACE_FORMS[operation.operator]
                operation.writes = [argument]
                break


def _separate_outputs(trace: Trace) -> None:
    """Give each output memory of its own, since the caller may change it in place, as clipping does to a gradient."""
    taken_storages = {value.storage for value in trace.inputs + trace.externals}
    for position, output in enumerate(trace.outputs):
        if output.storage in taken_storages:
            copy = TraceValue(output.tensor, storage=object())
            trace.operations.append(Operation(_aten.clone.default, [output], {}, writes=[], results=[copy]))
            trace.outputs[position] = copy
        taken_storages.add(output.storage)


def _positions_to_overwrite(operation: Operation) -> list[int]:
    """Return the positions of the tensor arguments that could be the first of the operation's in-place form."""
    if operation.operator not in _IN_PLACE_FORMS:
        return []
    positions = [0]
    if operation.operator in _COMMUTATIVE and not operation.kwargs:  # `add` scales its second argument by `alpha`.
        positions.append(1)
    return [position for position in positions if isinstance(operation.args[position], TraceValue)]


def _can_hold_result(argument: TraceValue, operation: Operation) -> bool:
    """Whether it is laid out as the result is, and shares no memory with the other argument."""
    (result,) = operation.tensor_results
    storages = [value.storage for value in operation.reads]
    return storages.count(argument.storage) == 1 and _layout_of(argument) == _layout_of(result)


def _layout_of(value: TraceValue) -> Hashable:
    tensor = value.tensor
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
