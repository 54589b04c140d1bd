"""torch's kernels that update many tensors in one call, such as Adam's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .operators import inference_mode


def move_towards(tensors: list[Tensor], ends: list[Tensor], fraction: float) -> None:
    """Move each tensor, in place, this fraction of the way to its end. All are moved in one call."""
    torch._foreach_lerp_(tensors, ends, fraction)


def divide_in_place(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divide all of the tensors in one call."""
    torch._foreach_div_(tensors, divisor)


def is_plain_fused_adam(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether `direct_adam_step` would do all that `optimizer.step` and `zero_grad` would, as things are now."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or len(optimizer.param_groups) != 1:
        return False
    torch_module = sys.modules[torch.optim.Optimizer.__module__]
    if torch_module._global_optimizer_pre_hooks or torch_module._global_optimizer_post_hooks:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    # A learning-rate scheduler wraps `step`, for one, and a `GradScaler` leaves its scale here.
    if not vars(optimizer).keys().isdisjoint(["step", "zero_grad", "grad_scale", "found_inf"]):
        return False
    if type(optimizer).step.__globals__ is not vars(torch_module):  # Someone has patched the class.
        return False
    (group,) = optimizer.param_groups
    if not group["fused"] or group["amsgrad"] or group["differentiable"]:
        return False
    has_stepped_all = all(map(optimizer.state.get, parameters))
    return bool(parameters) and has_stepped_all and all(parameter.grad is None for parameter in group["params"])


# It takes the gradients, and a number to divide them all by in place, or None.
AdamStep: TypeAlias = "Callable[[Sequence[Tensor], Tensor | None], None]"


def direct_adam_step(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> AdamStep:
    """Return a function that steps a plain fused Adam or AdamW by calling its kernel on its present tensors.

    That skips the Python which takes most of a small step's time.
    """
    (group,) = optimizer.param_groups
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    weights = [parameter.detach() for parameter in parameters]
    states = [optimizer.state[parameter] for parameter in parameters]
    first_moments = [state["exp_avg"] for state in states]
    second_moments = [state["exp_avg_sq"] for state in states]
    step_counts = [state["step"] for state in states]
    count_step = _step_counter(step_counts)

    def step(gradients: Sequence[Tensor], divisor: Tensor | None) -> None:
        beta1, beta2 = group["betas"]
        with inference_mode():
            count_step()
            kernel(
                weights,
                list(gradients),
                first_moments,
                second_moments,
                [],  # Only amsgrad keeps the largest second moments.
                step_counts,
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
                grad_scale=divisor,
            )

    return step


def _step_counter(step_counts: list[Tensor]) -> Callable[[], None]:
    """Return a function that adds 1 to each count. On the CPU, torch would take as long as Adam's kernel."""
    if not all(count.is_cpu for count in step_counts):
        return functools.partial(torch._foreach_add_, step_counts, 1)
    arrays = [count.numpy() for count in step_counts]

    def count_step() -> None:
        for array in arrays:
            array[()] += 1

    return count_step
