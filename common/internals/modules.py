"""torch's modules, and the hooks on modules and tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def modules_in(root: nn.Module, closed_class: type | None = None) -> list[nn.Module]:
    """Return what `root.modules()` does, in another order and in a fifth of the time.

    What is inside a module of exactly the `closed_class` is left out.
    """
    modules = [root]
    seen = {id(root), id(None)}  # A submodule may be None.
    for module in modules:
        if type(module) is closed_class:
            continue
        children: Iterable[Any] = module._modules.values()
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def is_hooked(module: nn.Module, before_only: bool = False) -> bool:
    """Whether calling the module runs anything besides its class's `forward`.

    With `before_only`, hooks that run after `forward` do not count.
    """
    if module._forward_pre_hooks or "forward" in vars(module):
        return True
    return not before_only and bool(module._forward_hooks)


def convert_tensors(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Do to a module's tensors what `to` or `cuda` does, given the arguments that those pass to `Module._apply`."""
    module._apply(*args, **kwargs)


def hooks_of(item: object) -> list[Callable[..., Any]]:
    """Return the hooks that a module or a tensor runs in a forward or a backward pass. Other objects have none."""
    registries: list[Any] = []
    if isinstance(item, torch.nn.Module):
        registries = [item._forward_pre_hooks, item._forward_hooks, item._backward_pre_hooks, item._backward_hooks]
    elif isinstance(item, torch.Tensor) and item._backward_hooks:
        registries = [item._backward_hooks]
    return [hook for registry in registries for hook in registry.values()]


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """Return the dicts of the hooks that every module runs. They are not copies."""
    forward = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
    return (*forward, torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks)


def gradient_hook_ids(tensor: Tensor) -> tuple[int, ...]:
    """Return a number for each hook on the tensor's gradient, which no other hook has."""
    if tensor._backward_hooks is None and tensor._post_accumulate_grad_hooks is None:
        return ()
    return (*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ()))


def has_hook_on_grad_attribute(tensor: Tensor) -> bool:
    """Whether it has a hook from `register_post_accumulate_grad_hook`."""
    return bool(tensor._post_accumulate_grad_hooks)
