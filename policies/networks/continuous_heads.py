"""The heads for a `Box` of actions: a Gaussian, a squashed one for SAC, and a deterministic one for TD3."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributions, nn

from ...common.weights import upgrade_on_loading
from ...specs.leaves import Leaf
from .heads import DistributionArgs, Head

# A normal distribution of this scale has a log-density of 0 at its mean.
_NEUTRAL_SCALE = (2 * math.pi) ** -0.5


class ActionScaler(nn.Module):
    """Maps a finite box to between -1 and 1, so that learning does not depend on where it lies or how wide it is.

    `size` is half of each component's width, and so 0 for a constant component. An unbounded one is left as it is.
    """

    center: Tensor
    size: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        low = torch.tensor(leaf.low.astype(np.float64))
        high = torch.tensor(leaf.high.astype(np.float64))
        # Some envs write a dtype's largest number where they mean no bound.
        limit = 2**31 - 1 if leaf.dtype.kind in "iu" else 1e18
        bounded = torch.maximum(-low, high) < limit
        self.register_buffer("center", torch.where(bounded, (low + high) / 2, 0).float())
        self.register_buffer("size", torch.where(bounded, (high - low) / 2, 1).float())
        self.register_load_state_dict_pre_hook(upgrade_on_loading)  # type: ignore[no-untyped-call]

    def forward(self, action: Tensor) -> Tensor:
        offset = action - self.center
        # Dividing by infinity makes a constant component 0.
        return offset / torch.where(self.size > 0, self.size, math.inf)


class ContinuousHead(Head):
    """A head that adds normal noise to every component of the action that is not constant."""

    argument_names: tuple[str, ...] = ("loc", "scale")

    def __init__(self, leaf: Leaf, input_size: int) -> None:
        super().__init__(leaf, input_size)
        # Stored weights know the scaler by this name.
        self.units = ActionScaler(leaf)

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        normal = torch.randn(shape, device=device)
        return torch.where(self.units.size > 0, normal, 0)

    def encode(self, action: Tensor) -> Tensor:
        return super().encode(self.units(action))


def _normal_sample(arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
    """With no noise, this is the mean."""
    if noise is None:
        return arguments["loc"]
    return torch.addcmul(arguments["loc"], arguments["scale"], noise)


class GaussianHead(ContinuousHead):
    """A Gaussian whose scale is learned, but does not depend on the observation.

    A sample may lie outside the box. The collector clips what the env gets.
    """

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, input_size=leaf.size)
        self.log_scale = nn.Parameter(torch.zeros(leaf.shape))

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        scaler = self.units
        loc = torch.addcmul(scaler.center, scaler.size, self._to_action_shape(output))
        return {"loc": loc, "scale": self.scale().expand_as(loc)}

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        return _normal_sample(arguments, noise)

    def scale(self) -> Tensor:
        """Return each component's scale. A constant's is fixed, which keeps it out of all ratios and gradients."""
        size = self.units.size
        return torch.where(size > 0, size * self.log_scale.exp(), _NEUTRAL_SCALE)

    def distribution(self, arguments: DistributionArgs) -> distributions.Distribution:
        each_component = distributions.Normal(arguments["loc"], arguments["scale"], validate_args=False)
        return distributions.Independent(each_component, len(self.action_shape), validate_args=False)


class BoundedHead(ContinuousHead):
    """A head whose actions tanh squashes into the box."""

    has_log_prob = False
    middle: Tensor
    radius: Tensor

    def __init__(self, leaf: Leaf, input_size: int, needed_by: str) -> None:
        if leaf.kind != "box" or len(leaf.shape) != 1 or not np.isfinite([leaf.low, leaf.high]).all():
            raise ValueError(
                f"{needed_by} needs a bounded vector of continuous actions, and {leaf.name} is not. Use PPO."
            )
        super().__init__(leaf, input_size)
        # These always describe the box. The scaler need not, since it is loaded with the weights.
        low = torch.tensor(leaf.low).float()
        high = torch.tensor(leaf.high).float()
        self.register_buffer("middle", (low + high) / 2, persistent=False)
        self.register_buffer("radius", (high - low) / 2, persistent=False)

    def squash(self, unbounded: Tensor) -> Tensor:
        return torch.addcmul(self.middle, self.radius, unbounded.tanh())


class DeterministicHead(BoundedHead):
    """Its action is `loc`. To explore, it adds normal noise, and clips the sum to the box."""

    argument_names = ("loc",)

    def __init__(self, leaf: Leaf, exploration_noise: float) -> None:
        """`exploration_noise` is the noise's scale, as a share of the box's radius."""
        super().__init__(leaf, input_size=leaf.size, needed_by="TD3")
        is_number = isinstance(exploration_noise, int | float)
        if not is_number or not 0 <= exploration_noise < math.inf:
            raise ValueError(f"exploration_noise must be a number of at least 0, not {exploration_noise!r}")
        self.exploration_noise = float(exploration_noise)

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        return {"loc": self.squash(output)}

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        if noise is None:
            return arguments["loc"]
        noisy = torch.addcmul(arguments["loc"], self.radius, noise, value=self.exploration_noise)
        return noisy.clamp(self.middle - self.radius, self.middle + self.radius)

    def distribution(self, arguments: DistributionArgs) -> distributions.Distribution:
        """This is the action's before it is clipped."""
        scale = self.exploration_noise * self.radius
        each_component = distributions.Normal(arguments["loc"], scale, validate_args=False)
        return distributions.Independent(each_component, 1, validate_args=False)


class SquashedGaussianHead(BoundedHead):
    """A Gaussian whose scale depends on the observation, and whose samples are squashed."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, input_size=2 * leaf.size, needed_by="SAC")

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        loc, log_scale = output.chunk(2, -1)
        return {"loc": loc, "scale": log_scale.clamp(-20, 2).exp()}

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        return self.squash(_normal_sample(arguments, noise))

    def distribution(self, arguments: DistributionArgs) -> distributions.Distribution:
        return _SquashedNormal(self, arguments["loc"], arguments["scale"])


class _Sample(NamedTuple):
    """An action, with its value before it was squashed and the standard normal noise that gave that."""

    action: Tensor
    unbounded: Tensor
    noise: Tensor


class _SquashedNormal(distributions.Distribution):
    """The distribution of a `SquashedGaussianHead`.

    Its density is that of the scaled action, so SAC's entropy does not depend on the box. Constant components add
    nothing to it.
    """

    has_rsample = True

    def __init__(self, head: SquashedGaussianHead, loc: Tensor, scale: Tensor) -> None:
        super().__init__(batch_shape=loc.shape[:-1], event_shape=loc.shape[-1:], validate_args=False)
        self.loc = loc
        self.scale = scale
        self._head = head
        self._last_sample: _Sample | None = None

    @property
    def deterministic_sample(self) -> Tensor:
        return self._head.squash(self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.loc.shape), device=self.loc.device)
        unbounded = torch.addcmul(self.loc, self.scale, noise)
        self._last_sample = _Sample(self._head.squash(unbounded), unbounded, noise)
        return self._last_sample.action

    def log_prob(self, value: Tensor) -> Tensor:
        varies = self._head.radius > 0
        radius = torch.where(varies, self._head.radius, 1)
        sample = self._unsquash(value, radius)

        # The log-density is the normal's, less the log of the slope of each map that is applied to the noise.
        scaled_radius = radius / torch.where(varies, self._head.units.size, 1)
        log_constants = scaled_radius.log() + math.log(4 * math.sqrt(2 * math.pi))
        # This is the log of a quarter of tanh's slope. The missing log 4 is among the constants.
        log_slope = 2 * (nn.functional.logsigmoid(2 * sample.unbounded) - sample.unbounded)
        log_density = -0.5 * sample.noise.square() - log_constants - self.scale.log() - log_slope
        # Masking by a product takes fewer operations in the backward pass than `torch.where` does.
        return (log_density * varies).sum(-1)

    def _unsquash(self, action: Tensor, radius: Tensor) -> _Sample:
        """Find what the action was made from. The last sample is remembered, as tanh cannot be undone near a bound."""
        if self._last_sample is not None and action is self._last_sample.action:
            return self._last_sample
        squashed = (action - self._head.middle) / radius
        unbounded = squashed.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return _Sample(action, unbounded, noise=(unbounded - self.loc) / self.scale)
