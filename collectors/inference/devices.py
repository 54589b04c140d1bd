"""Which device a policy runs on."""

from __future__ import annotations

import itertools
from typing import Any

import torch


def resolve_device(name: str | torch.device | None, policy: Any = None) -> torch.device:
    """Check a device that the user has named. None stands for the policy's, or else the CPU."""
    if name is None:
        name = device_of(policy)
    if name is None:
        name = "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0', not {name!r}") from None

    if device.type == "mps":
        raise ValueError("device 'mps' has no float64, which batches and statistics use. Use device='cpu'.")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is {name!r}, but torch finds no CUDA device. Use device='cpu'.")
        # CUDA's generators can be seeded and saved only once it is initialised.
        torch.cuda.init()
    return device


def device_of(policy: Any) -> torch.device | None:
    """That of the policy's first tensor, if it has one."""
    if not isinstance(policy, torch.nn.Module):
        return None
    tensors = itertools.chain(policy.parameters(), policy.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def move_policy(policy: Any, device: torch.device) -> None:
    """The CPU is the default, so it is no request to move a policy off a GPU. `check_device` refuses that."""
    if device.type != "cpu" and isinstance(policy, torch.nn.Module):
        policy.to(device)


def check_device(policy: Any, device: torch.device) -> None:
    """Refuse a TensorDict module that is on another device. A plain function may move its inputs itself."""
    if not hasattr(policy, "in_keys"):
        return
    own_device = device_of(policy)
    if own_device is not None and own_device.type != device.type:
        raise ValueError(f"the policy is on {own_device}, but device is '{device}'. Pass device='{own_device}'.")
