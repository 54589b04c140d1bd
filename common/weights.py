"""A module's parameters and buffers, by name."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

# Buffers that the first release's policies lack, by the ends of their names, and the values that keep their meaning.
_ADDED = {"units.center": 0, "units.size": 1, "normalizer.floor": 1e-8}
_ADDED |= {f"pixel_normalizer.{name}": value for name, value in {"mean": 0, "variance": 1, "count": -1}.items()}


def upgraded(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights, with any of the `own` ones that an earlier release did not have."""
    missing = [(name, end) for name in own.keys() - weights.keys() for end in _ADDED if name.endswith(end)]
    return {**weights, **{name: torch.full_like(own[name], _ADDED[end]) for name, end in missing}}


def upgrade_on_loading(module: torch.nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`."""
    weights |= upgraded(weights, dict(module.named_buffers(prefix[:-1])))


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    # Module's own methods: TorchRL's losses override them, to hide their target networks.
    kinds = (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers)
    return {name: tensor for kind in kinds for name, tensor in kind(module, remove_duplicate=False)}


def load_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    weights = upgraded(weights, own := weights_of(module))
    if odd := [
        name
        for name in own | dict(weights)
        if name not in own or name not in weights or own[name].shape != weights[name].shape
    ]:
        raise ValueError(f"these weights do not fit the policy: they differ in {', '.join(odd[:5])}")
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(weights[name])
