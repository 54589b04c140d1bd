"""Keeping an off-policy algorithm's observation statistics, if its policy was built with `normalize_observations`."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from ...policies.networks.body import Body


def bodies_to_normalize(loss: nn.Module) -> list[Body]:
    """Return one body for each set of statistics that the loss's networks share, so that no frame is counted twice."""
    bodies: dict[nn.Module, Body] = {}
    for module in _modules_of(loss):
        if isinstance(module, Body) and module.shared_normalizers:
            bodies.setdefault(module.shared_normalizers, module)
    return list(bodies.values())


def _modules_of(loss: nn.Module) -> Iterator[nn.Module]:
    """A TorchRL loss keeps its networks as plain attributes, and not as submodules."""
    for module in loss.modules():
        yield module
        for attribute in vars(module).values():
            if isinstance(attribute, nn.Module):
                yield from attribute.modules()
