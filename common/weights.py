"""A module's parameters and buffers, by name."""

from __future__ import annotations

from collections.abc import Mapping

import torch


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    # Module's own methods: TorchRL's losses override them, to hide their target networks.
    kinds = (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers)
    return {name: tensor for kind in kinds for name, tensor in kind(module, remove_duplicate=False)}


def load_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    own = weights_of(module)
    if odd := [
        name
        for name in own | dict(weights)
        if name not in own or name not in weights or own[name].shape != weights[name].shape
    ]:
        raise ValueError(f"these weights do not fit the policy: they differ in {', '.join(odd[:5])}")
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(weights[name])
