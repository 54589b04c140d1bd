"""The target networks of a TorchRL loss, which `OffPolicyAlgorithm.update_targets` moves."""

from __future__ import annotations

import warnings

from torch import Tensor, nn
from torchrl.objectives import SoftUpdate

from ...common.internals.optimizers import move_towards
from ...common.weights import weights_of
from .losses import has_target_networks, unwrap_loss


def initialize_targets(loss: nn.Module) -> None:
    """Make any target networks equal to the trained ones, and tell TorchRL that something will update them."""
    loss = unwrap_loss(loss)
    if has_target_networks(loss):
        SoftUpdate(loss, tau=0.1)  # Its constructor does both.


class TargetWeights:
    """The tensors of a loss's target networks, and in the same order the trained tensors that they follow."""

    def __init__(self, loss: nn.Module) -> None:
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []
        weights = weights_of(unwrap_loss(loss))
        for name, target in weights.items():
            # A Q-network's exploration rate is among its weights, and means nothing to a target.
            if not name.startswith("target_") or name.endswith(".head.epsilon"):
                continue
            source = weights.get(name.removeprefix("target_"))
            if source is not None and source.is_floating_point():
                self._targets.append(target.data)
                self._sources.append(source.data)

    def move(self, tau: float) -> None:
        """Move each target this share of the way to its source."""
        if not self._targets:
            warnings.warn(
                "update_targets has nothing to move. If the loss has a target network, name it as the trained one with "
                "target_ in front, such as self.target_q beside self.q.",
                stacklevel=1,
            )
        elif tau == 1:
            for target, source in zip(self._targets, self._sources, strict=True):
                target.copy_(source)
        else:
            # One call moves them all. `SoftUpdate.step` would take as long as a small network's gradient.
            move_towards(self._targets, self._sources, tau)
