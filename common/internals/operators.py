"""torch's operators, their nested arguments, and the modes that they run in. Tracing and CUDA graphs watch those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# One of the functions that all work on tensors comes down to, such as `torch.ops.aten.add.Tensor`.
Operator: TypeAlias = "OpOverload[..., Any]"
OperatorHandler: TypeAlias = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]


def intercept_operators(handler: OperatorHandler) -> AbstractContextManager[object]:
    """Inside `with`, call `handler(operator, args, kwargs)` in place of each operator, and use what it returns.

    The handler sees the operators below autograd, autocast and vmap. Those that it calls itself are not intercepted.
    """
    return _Interceptor(handler)


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: OperatorHandler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        return self._handler(func, args, kwargs)


def is_view(operator: Operator) -> bool:
    """Whether the operator's result shares the memory of its argument."""
    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default


def is_conversion_to_number(operator: Operator) -> bool:
    """Whether this is the operator behind `tensor.item()` and `bool(tensor)`."""
    return operator is torch.ops.aten._local_scalar_dense.default


def written_arguments(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return those of the arguments that the operator changes in place."""
    declared = operator._schema.arguments
    names = [argument.name for argument in declared]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)

    # A batch norm updates its running statistics, though its schema does not say so.
    if operator in (torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default):
        return [given["running_mean"], given["running_var"]] if given["training"] else []
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


# Nested values


def tree_leaves(value: Any) -> list[Any]:
    """Return all that is inside nested lists, tuples and dicts, in order."""
    return _pytree.tree_leaves(value)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors inside nested lists, tuples and dicts, in order."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


# Modes


def inference_mode() -> AbstractContextManager[None]:
    """As `torch.inference_mode()`, in a third of the time."""
    mode: AbstractContextManager[None] = torch._C._InferenceMode(True)
    return mode


def set_script_optimization(enabled: bool) -> bool:
    """Say whether TorchScript may rewrite the scripts that this thread runs, and return the setting before."""
    # Given an argument, this getter also sets.
    was_enabled: bool = torch._C._get_graph_executor_optimize(enabled)
    return was_enabled
