"""The target networks of a TorchRL loss, which `OffPolicyAlgorithm.update_targets` moves."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.objectives import SoftUpdate

from ...common.internals.optimizers import move_towards
from ...common.weights import weights_of
from .losses import has_target_networks, unwrap_loss

_NAMING = "name it as the trained one with target_ in front, such as self.target_q beside self.q."


def initialize_targets(loss: nn.Module) -> None:
    """Make any target networks equal to the trained ones, and tell TorchRL that something will update them."""
    loss = unwrap_loss(loss)
    if has_target_networks(loss):
        SoftUpdate(loss, tau=0.1)  # Its constructor does both.


class _Pair(NamedTuple):
    """A tensor of a target network, and the trained tensor that it follows."""

    network: str  # The target network's name in the loss.
    target: Tensor
    source: Tensor


class TargetWeights:
    """The tensors of a loss's target networks, and in the same order the trained tensors that they follow."""

    def __init__(self, loss: nn.Module) -> None:
        loss = unwrap_loss(loss)
        pairs = _pairs_in(loss)
        self._targets = [pair.target.data for pair in pairs]
        self._sources = [pair.source.data for pair in pairs]
        self._unfrozen = [pair for pair in pairs if pair.target.requires_grad and pair.target is not pair.source]
        self._unpaired = _networks_named_as_targets(loss) - {pair.network for pair in pairs}

    def warn_if_trained_by(self, optimizer: Optimizer) -> None:
        """A target that is not frozen is harmless until it gets a gradient. The optimiser then has state for it."""
        trained = {pair.network for pair in self._unfrozen if optimizer.state.get(pair.target)}
        for network in sorted(trained):
            warnings.warn(
                f"the optimiser is training {network}, which is a target network. Freeze it with "
                "requires_grad_(False), or call it under torch.no_grad().",
                stacklevel=1,
            )

    def move(self, tau: float) -> None:
        """Move each target this share of the way to its source."""
        for network in sorted(self._unpaired):
            warnings.warn(f"update_targets does not move {network}. If it is a target network, {_NAMING}", stacklevel=1)
        if not self._targets:
            warnings.warn(
                f"update_targets has nothing to move. If the loss has a target network, {_NAMING}", stacklevel=1
            )
        elif tau == 1:
            for target, source in zip(self._targets, self._sources, strict=True):
                target.copy_(source)
        else:
            # One call moves them all. `SoftUpdate.step` would take as long as a small network's gradient.
            move_towards(self._targets, self._sources, tau)


def _pairs_in(loss: nn.Module) -> list[_Pair]:
    pairs = []
    weights = weights_of(loss)
    for name, target in weights.items():
        # A Q-network's exploration rate is among its weights, and means nothing to a target.
        if not name.startswith("target_") or name.endswith(".head.epsilon"):
            continue
        source = weights.get(name.removeprefix("target_"))
        if source is not None and source.is_floating_point():
            network, _, _ = name.partition(".")
            pairs.append(_Pair(network, target, source))
    return pairs


def _networks_named_as_targets(loss: nn.Module) -> set[str]:
    """Such as `target_critic` or `q_target`."""
    return {name for name, network in loss.named_children() if "target" in name and list(network.parameters())}
