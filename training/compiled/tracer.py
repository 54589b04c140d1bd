"""Recording a function's tensor operations once, and replaying them without its Python.

The replay runs the same kernels on the same values, less any work that is repeated or unused. Every tensor that the
function read from elsewhere is read again in place. A branch on a tensor's value becomes a check.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...common.cuda_graphs import GraphedFunction
from ...common.internals import intercept_operators, is_conversion_to_number, is_view, tree_leaves, written_arguments

_aten = torch.ops.aten
_BY_SHAPE_ALONE = {_aten.ones_like, _aten.zeros_like, _aten.full_like, _aten.new_zeros, _aten.new_ones, _aten.new_full}
_COMMUTATIVE = {_aten.add.Tensor, _aten.mul.Tensor}
_ARITHMETIC = {*_COMMUTATIVE, _aten.sub.Tensor, _aten.div.Tensor}
_IN_PLACE = {
    **{getattr(_aten, name).default: getattr(_aten, f"{name}_").default for name in ("relu", "tanh", "exp", "neg")},
    **{getattr(_aten, name).Tensor: getattr(_aten, f"{name}_").Tensor for name in ("add", "mul", "sub", "div")},
}
_OUT_OF_TORCH = {"numpy", "tolist", "__array__", "__repr__", "__format__", "backward"}


class TracingError(Exception):
    """Its message completes "it cannot be recorded, since"."""


@dataclass(eq=False)
class _Value:
    tensor: Tensor
    memory: Any
    fixed: bool = False  # it follows from no input and no state
    same: _Value | None = None  # an earlier one that stands for it


@dataclass
class _Operation:
    function: Any
    args: Any
    kwargs: dict[str, Any]
    reads: list[_Value]
    writes: list[_Value]
    results: list[_Value | None] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.function.tags


def _mapped(function: Callable[[Any], Any], value: Any, kind: type) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(function, item, kind) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(function, item, kind) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


class _StayInTorch(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _OUT_OF_TORCH:
            raise TracingError(f"it calls {name}() on a tensor")
        return function(*args, **kwargs or {})


class _Recorder:
    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.outside: list[_Value] = []
        self.checks: list[tuple[_Value, Any]] = []
        self._values: dict[int, _Value] = {}

    def value(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._values:
            self.outside.append(self._new(tensor))
        return self._values[id(tensor)]

    def _new(self, tensor: Tensor) -> _Value:
        if tensor.layout is not torch.strided:
            raise TracingError("it uses a sparse tensor")
        value = self._values[id(tensor)] = _Value(tensor, tensor.untyped_storage().data_ptr() or object())
        return value

    def __call__(self, function: Any, args: Any, kwargs: Any) -> Any:
        kwargs = kwargs or {}
        if function is _aten.lift_fresh.default:  # a tensor that was made from Python's numbers
            self.value(args[0]).fixed, function = True, _aten.clone.default
        if function in _ARITHMETIC and type(args[1]) in (int, float) and _is_float32(args[0]):
            args = args[0], torch.tensor(args[1], dtype=torch.float32)  # or each replay would convert the number
            self.value(args[1]).fixed = True
        reads: list[_Value] = []
        own = _mapped(lambda tensor: reads.append(self.value(tensor)) or reads[-1], [args, kwargs], Tensor)  # type: ignore[func-returns-value]
        result = function(*args, **kwargs)
        if is_conversion_to_number(function):
            if isinstance(result, float) and not reads[0].fixed:
                raise TracingError("it turns a tensor into a Python number")
            self.checks.append((reads[0], result))
        elif torch.Tag.data_dependent_output in function.tags or _has_varying_shape(function, reads):
            raise TracingError(f"the result of its {function} depends on the data in a way that cannot be replayed")
        elif isinstance(result, Tensor | tuple | list) or written_arguments(function, *own):
            if torch.Tag.inplace_view in function.tags:  # as `squeeze_`, which must leave other views as they are
                packet, _, overload = function.__name__.partition(".")
                function = getattr(getattr(_aten, packet[:-1]), overload)
            writes: list[_Value] = []
            _mapped(writes.append, written_arguments(function, *own), _Value)
            made = [self._new(item) if isinstance(item, Tensor) else None for item in _listed(result)]
            self.operations.append(_Operation(function, own[0], own[1], reads, writes, made))
        return result


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float32


def _has_varying_shape(function: Any, reads: Sequence[_Value]) -> bool:
    if function is _aten.index.Tensor:
        return any(index.tensor.dtype in (torch.bool, torch.uint8) for index in reads[1:])
    return torch.Tag.dynamic_output_shape in function.tags


def _listed(result: Any) -> list[Any]:
    return [result] if isinstance(result, Tensor) else tree_leaves(result or [])


def _without_repeats(operations: list[_Operation], outside: list[_Value]) -> list[_Operation]:
    """Also work out now what is the same at every call."""
    written = {value.memory for operation in operations for value in operation.writes}
    seen: dict[Any, Any] = {}
    kept = []

    def view_of(value: _Value) -> Any:
        tensor = value.tensor
        return value.memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    for value in outside:
        seen.setdefault(view_of(value), value)
    for operation in operations:
        results = [value for value in operation.results if value is not None]
        pure = not (
            operation.is_random or operation.writes or any(v.memory in written for v in (*operation.reads, *results))
        )
        if pure and (
            operation.function.overloadpacket in _BY_SHAPE_ALONE or all(_first(v).fixed for v in operation.reads)
        ):
            for value in results:
                value.fixed = True
            outside += results
            continue
        if is_view(operation.function) and len(results) == 1 and pure:
            if (earlier := seen.setdefault(view_of(results[0]), results[0])) is not results[0]:
                results[0].same = earlier
                continue
        elif pure:
            key = (
                operation.function,
                repr(_mapped(lambda v: [id(_first(v))], [operation.args, operation.kwargs], _Value)),
            )
            if (earlier := seen.setdefault(key, results)) is not results:
                for value, first in zip(results, earlier, strict=True):
                    value.same = first
                continue
            for value in results:
                seen.setdefault(view_of(value), value)
        kept.append(operation)
    return kept


def _first(value: _Value) -> _Value:
    return value if value.same is None else _first(value.same)


def _needed(
    operations: list[_Operation], wanted: list[_Value], outside: list[_Value]
) -> tuple[list[_Operation], set[_Value]]:
    """Random draws all stay, so that the generator moves on as it would have."""
    values, kept = set(wanted), []
    memory = {value.memory for value in (*wanted, *outside)}
    for operation in reversed(operations):
        if operation.is_random or values & {*operation.results} or any(v.memory in memory for v in operation.writes):
            kept.append(operation)
            values.update(map(_first, operation.reads))
            memory.update(_first(value).memory for value in operation.reads)
    return kept[::-1], values


def _reuse_memory(operations: list[_Operation], kept: list[_Value]) -> None:
    """Write a result over the first argument where nothing reads that again. It is then still in the cache."""
    last = {_first(v).memory: operation for operation in operations for v in operation.reads}
    untouchable = {value.memory for value in kept} | {v.memory for each in operations for v in each.writes}
    for operation in (operation for operation in operations if operation.function in _IN_PLACE):
        places = [place for place, item in enumerate(operation.args[:2]) if isinstance(item, _Value)]
        (result,), memories = operation.results, [_first(value).memory for value in operation.reads]
        for place in places[: 1 + (operation.function in _COMMUTATIVE and not operation.kwargs)]:
            value = _first(operation.args[place])
            alone = last[value.memory] is operation and memories.count(value.memory) == 1
            if alone and value.memory not in untouchable and result and _layout(value) == _layout(result):
                operation.function = _IN_PLACE[operation.function]
                operation.args.insert(0, operation.args.pop(place))
                break


def _layout(value: _Value) -> Any:
    return value.tensor.shape, value.tensor.stride(), value.tensor.dtype, value.tensor.device


def _takes_flags(operation: _Operation) -> bool:
    return any(isinstance(item, list) and item and isinstance(item[0], bool) for item in operation.args)


class TracedFunction:
    """`function` takes tensors of these shapes and returns tensors. It is run twice here, with any side effects.

    `graph` is the function's name, if its replays are to be a CUDA graph.

    Raises:
        TracingError: What it does would not follow from its tensor operations alone.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], graph: str = "") -> None:
        recorder, inputs = _Recorder(), [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        given = list(map(recorder.value, inputs))
        with _StayInTorch(), intercept_operators(recorder):
            outputs = function(*inputs)
        wanted = [*map(recorder.value, outputs), *(value for value, _ in recorder.checks)]
        operations = _without_repeats(recorder.operations, recorder.outside)
        wanted = list(map(_first, wanted))
        operations, used = _needed(operations, wanted, recorder.outside)
        _reuse_memory(operations, [*wanted, *recorder.outside])
        state = [value for value in recorder.outside if value in used and value not in given]
        self._state = [value.tensor.detach() for value in state]
        self._count, self._expected = len(outputs), [expected for _, expected in recorder.checks]
        self.operations = len(operations)

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            live: dict[Any, Any] = dict(zip([*given, *state], tensors, strict=True))
            for operation in operations:
                args, kwargs = _mapped(lambda value: live[_first(value)], [operation.args, operation.kwargs], _Value)
                live.update(zip(operation.results, _listed(operation.function(*args, **kwargs)), strict=True))
            return tuple(live[value].clone() if value in state else live[value] for value in wanted)

        self._run: Callable[..., Sequence[Tensor]] = run
        if graph:  # which reads the state in place, and so is not given it
            own, self._state = self._state, []
            constants = [tensor for tensor, value in zip(own, state, strict=True) if value.fixed]
            self._run = GraphedFunction(lambda *tensors: run(*tensors, *own), graph, constants=constants)
            return
        if any(map(_takes_flags, operations)):  # which the tracer cannot note. A convolution's gradient does.
            return
        # TorchScript's interpreter takes a third of Python's time for each operation.
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            torch.autocast(inputs[0].device.type, enabled=False),
        ):
            self._run = torch.jit.trace(run, (*inputs, *self._state), check_trace=False)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """The inputs are contiguous. None means that the function would have taken another branch."""
        with torch.inference_mode(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            outputs = self._run(*inputs, *self._state)
        if self._expected and [check.item() for check in outputs[self._count :]] != self._expected:
            return None
        return outputs[: self._count]
