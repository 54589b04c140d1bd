"""The private details of torch that records and graphs rely on. A test fails if any changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

OperationMode = TorchDispatchMode  # sees every operation, below autograd, autocast and vmap
TO_NUMBER = torch.ops.aten._local_scalar_dense.default  # what `item()` and `bool()` come to
_BATCH_NORMS = torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default
move_towards = torch._foreach_lerp_


def is_view(function: Any) -> bool:
    return bool(function.is_view) or function is torch.ops.aten._unsafe_view.default


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def written_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | dict(kwargs)
    if function in _BATCH_NORMS:  # whose schemas do not say so
        return [given["running_mean"], given["running_var"]] if given["training"] else []
    return [given.get(a.name) for a in function._schema.arguments if a.alias_info and a.alias_info.is_write]


def fused_step(
    optimizer: Any, parameters: Sequence[Tensor]
) -> Callable[[Sequence[Tensor], Tensor | None], None] | None:
    """The step of a plain fused Adam that has stepped before, without the Python that takes most of its time.

    It takes these parameters' gradients, and what to divide them by.
    """
    group, *others = optimizer.param_groups
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or others or hooked or not group["fused"]:
        return None
    if group["amsgrad"] or not all(optimizer.state.get(parameter) for parameter in parameters):
        return None
    means, squares, steps = (
        [optimizer.state[p][name] for p in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
    )
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    weights, one = [parameter.detach() for parameter in parameters], torch.ones((), device=steps[0].device)

    def step(gradients: Sequence[Tensor], divisor: Tensor | None) -> None:
        beta1, beta2 = group["betas"]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
        with torch.inference_mode():
            torch._foreach_add_(steps, one, alpha=1.0)
            kernel(
                weights,
                list(gradients),
                means,
                squares,
                [],
                steps,
                beta1=beta1,
                beta2=beta2,
                amsgrad=False,
                grad_scale=divisor,
                **options,
            )

    return step


def divide_gradients(optimizer: Any, gradients: Sequence[Tensor], divisor: Tensor | None) -> None:
    """A fused optimiser does it as it reads them, as for a `GradScaler`."""
    if all(group.get("fused") for group in optimizer.param_groups):
        optimizer.grad_scale = divisor
    elif divisor is not None:
        torch._foreach_div_(list(gradients), divisor)
