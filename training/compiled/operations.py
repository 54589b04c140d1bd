"""What a trace is made of. `tracer.py` builds these types, `passes.py` rewrites them, `interpreter.py` runs them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from ...common.internals.operators import Operator, tree_leaves

T = TypeVar("T")

# It takes the tensors of `Trace.inputs`, and returns those of `Trace.returned`, perhaps with others after them.
TraceRunner: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(eq=False)
class TraceValue:
    """A variable of the trace: the place of one tensor, which each run fills anew. Values are compared by identity.

    Attributes:
        tensor: The tensor that was in this place during tracing. Once a trace is compiled, only externals keep it.
        storage: It is equal for values that share memory, as a tensor and its views do.
        is_constant: Whether every run has the same numbers here, since they follow from no input and no weight.
    """

    tensor: Tensor
    storage: Hashable
    is_constant: bool = False


@dataclass(eq=False)
class Operation:
    """One call of an operator. Operations are compared by identity.

    Attributes:
        operator: What is called.
        args: Its arguments, with a `TraceValue` in the place of each tensor.
        kwargs: Its keyword arguments, likewise.
        writes: The arguments that it changes in place.
        results: What it returns, in order, with None for each item that is not a tensor.
    """

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    writes: list[TraceValue]
    results: list[TraceValue | None]

    @property
    def reads(self) -> list[TraceValue]:
        """All of the arguments that are tensors, whether or not it also writes to them."""
        return values_in([self.args, self.kwargs])

    @property
    def tensor_results(self) -> list[TraceValue]:
        return [result for result in self.results if result is not None]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags


class Guard(NamedTuple):
    """A tensor that the function turned into a Python bool or int, perhaps to branch on it, and the number that it got.

    The trace holds only for a run in which this value has that number again.
    """

    value: TraceValue
    expected: bool | int | float


@dataclass
class Trace:
    """All that a function did with tensors in one call.

    Attributes:
        inputs: The function's arguments.
        externals: The other values that no operation makes: weights, buffers and constants. A run reads their tensors.
        operations: What it did, in order.
        outputs: What it returned.
        guards: What must hold for it to do the same again.
    """

    inputs: list[TraceValue]
    externals: list[TraceValue]
    operations: list[Operation]
    outputs: list[TraceValue]
    guards: list[Guard]

    @property
    def returned(self) -> list[TraceValue]:
        """What a run returns: the outputs, and then the value of each guard."""
        return self.outputs + [guard.value for guard in self.guards]

    @property
    def written_storages(self) -> set[Hashable]:
        return {value.storage for operation in self.operations for value in operation.writes}

    def release_tensors(self) -> None:
        """Let go of the minibatch and the activations that were seen during tracing."""
        nothing = torch.empty(0)
        results = [value for operation in self.operations for value in operation.tensor_results]
        for value in self.inputs + results:
            value.tensor = nothing


def values_in(arguments: Any) -> list[TraceValue]:
    values: list[TraceValue] = []
    replace_each(TraceValue, values.append, arguments)
    return values


def replace_each(kind: type[T], replace: Callable[[T], object], arguments: Any) -> Any:
    """Return a copy of an operator's arguments with `replace(item)` for each item of this kind. Tuples become lists.

    A trace that runs in Python calls this for every operation. Torch's `tree_map_only` would take seven times as long.
    """
    if isinstance(arguments, kind):
        return replace(arguments)
    if isinstance(arguments, (list, tuple)):
        return [replace_each(kind, replace, item) for item in arguments]
    if isinstance(arguments, dict):
        return {name: replace_each(kind, replace, item) for name, item in arguments.items()}
    return arguments


def as_result_list(result: Any) -> list[Any]:
    """Return an operator's result as a list, whether that was one tensor, several things or nothing."""
    if isinstance(result, Tensor):
        return [result]
    if result is None:
        return []
    return tree_leaves(result)
