"""Heads: from a network's output to actions.

`choose` picks an action in a few tensor operations, from noise that can be drawn many steps ahead.
`distribution` is the same law as a torch distribution, for log-probabilities and losses.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributions as dist

from ...common.weights import upgrade_on_loading
from ...specs.leaves import Key, Leaf
from .encoders import flat, one_hot

# Finite, so that a final observation with no legal action still gives numbers.
ILLEGAL = -1e9
LOG_PROB: Key = ("action_log_prob",)


class Head(nn.Module):
    """`size` is the width of the output that it takes, and `keys` name the distribution's arguments."""

    size: int
    keys: tuple[str, ...]
    maskable = False
    has_log_prob = True

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.key, self.shape = leaf.key, leaf.shape
        self.dtype = torch.from_numpy(leaf.low.copy()).dtype
        self.encoded_size = sum(leaf.choices) if leaf.kind == "index" else leaf.size

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """All that `choose` needs of chance, in the shape of the first argument."""
        raise NotImplementedError

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        """Return the action; the greedy one if there is no noise."""
        raise NotImplementedError

    def distribution(self, *arguments: Tensor) -> dist.Distribution:
        raise NotImplementedError

    def encode(self, action: Tensor) -> Tensor:
        return flat(action, len(self.shape)).float()

    def _shaped(self, output: Tensor) -> Tensor:
        return output if len(self.shape) == 1 else output.reshape((*output.shape[:-1], *self.shape))


class Categorical(Head):
    """One choice or several. Choices with fewer options are padded with illegal ones."""

    keys = ("logits",)
    maskable = True

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.choices, self.size, self.one_hot = leaf.choices, sum(leaf.choices), leaf.kind == "onehot"
        self.grid = () if self.one_hot else leaf.shape
        if self.one_hot and leaf.shape != leaf.choices:
            raise ValueError(f"{leaf.name} is several one-hot choices. Use a categorical action spec.")

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        if mask is not None:
            output = torch.where(mask.bool(), output, ILLEGAL)
        if self.grid:
            most = max(self.choices)
            if min(self.choices) < most:
                parts = output.split(list(self.choices), -1)
                output = torch.cat([nn.functional.pad(p, (0, most - p.shape[-1]), value=ILLEGAL) for p in parts], -1)
            output = output.unflatten(-1, (*self.grid, most))
        return (output,)

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        # Gumbel noise, kept finite so that it never outweighs ILLEGAL.
        return torch.rand(shape, device=device).clamp_(min=1e-30).log_().neg_().log_().neg_()

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        (logits,) = arguments
        return self.best(logits if noise is None else logits + noise)

    def best(self, scores: Tensor) -> Tensor:
        action = one_hot(scores.argmax(-1, keepdim=True), self.choices) if self.one_hot else scores.argmax(-1)
        return action if action.dtype is self.dtype else action.to(self.dtype)

    def distribution(self, *arguments: Tensor) -> dist.Distribution:
        if self.one_hot:
            return dist.OneHotCategorical(logits=arguments[0], validate_args=False)
        each = dist.Categorical(logits=arguments[0], validate_args=False)
        return dist.Independent(each, len(self.grid), validate_args=False) if self.grid else each

    def encode(self, action: Tensor) -> Tensor:
        return action.float() if self.one_hot else one_hot(flat(action, len(self.shape)), self.choices)


class _AnyDtypeBernoulli(dist.Bernoulli):
    def log_prob(self, value: Tensor) -> Any:
        return dist.Bernoulli.log_prob(self, value.to(self.logits.dtype))


class Bernoulli(Head):
    keys = ("logits",)

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.size = leaf.size

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        return (self._shaped(output),)

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.rand(shape, device=device).logit_()

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        (logits,) = arguments
        return (logits > (0 if noise is None else noise)).to(self.dtype)

    def distribution(self, *arguments: Tensor) -> dist.Distribution:
        each = _AnyDtypeBernoulli(logits=arguments[0], validate_args=False)
        return dist.Independent(each, len(self.shape), validate_args=False)


class Units(nn.Module):
    """Networks see a finite box as -1 to 1, so that learning does not depend on where it lies or how wide it is.

    A component whose bounds are equal has a size of 0.
    """

    center: Tensor
    size: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        low, high = (torch.tensor(bound.astype(np.float64)) for bound in (leaf.low, leaf.high))
        # Some envs write a dtype's largest number for no bound.
        finite = torch.maximum(-low, high) < (2**31 - 1 if leaf.dtype.kind in "iu" else 1e18)
        self.register_buffer("center", torch.where(finite, (low + high) / 2, 0).float())
        self.register_buffer("size", torch.where(finite, (high - low) / 2, 1).float())
        self.register_load_state_dict_pre_hook(upgrade_on_loading)  # type: ignore[no-untyped-call]

    def forward(self, action: Tensor) -> Tensor:
        return (action - self.center) / torch.where(self.size > 0, self.size, math.inf)


class Gaussian(Head):
    """With a learned spread that does not depend on the observation. The collector clips what the env gets."""

    keys = ("loc", "scale")

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.size, self.units = leaf.size, Units(leaf)
        self.log_scale = nn.Parameter(torch.zeros(leaf.shape))

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        loc = torch.addcmul(self.units.center, self.units.size, self._shaped(output))
        return loc, self.scale().expand_as(loc)

    def scale(self) -> Tensor:
        """A constant component gets no noise, and a fixed scale keeps it out of every ratio and gradient."""
        return torch.where(self.units.size > 0, self.units.size * self.log_scale.exp(), (2 * math.pi) ** -0.5)

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.randn(shape, device=device) * (self.units.size > 0)

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        loc, scale = arguments
        return loc if noise is None else torch.addcmul(loc, scale, noise)

    def distribution(self, *arguments: Tensor) -> dist.Distribution:
        each = dist.Normal(arguments[0], arguments[1], validate_args=False)
        return dist.Independent(each, len(self.shape), validate_args=False)

    def encode(self, action: Tensor) -> Tensor:
        return super().encode(self.units(action))


class EpsilonGreedy(Categorical):
    """The output is each action's value. With probability `epsilon`, a random legal action is taken."""

    keys = ("action_value",)
    has_log_prob = False
    epsilon: Tensor

    def __init__(self, leaf: Leaf, epsilon: float) -> None:
        if not leaf.choices or len(leaf.choices) > 1:
            raise ValueError(f"a Q-network needs one discrete action, and {leaf.name} is not. Use PPO or SAC.")
        super().__init__(leaf)
        self.register_buffer("epsilon", torch.tensor(float(epsilon)))

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        """A last observation may allow nothing, and its value is still bootstrapped from."""
        return super().arguments(output, None if mask is None else mask.bool() | ~mask.bool().any(-1, keepdim=True))

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Scores for a random choice on the rows that explore, and zeros on the others."""
        return (1 + torch.rand(shape, device=device)) * (torch.rand((*shape[:-1], 1), device=device) < self.epsilon)

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        (values,) = arguments
        return self.best(values if noise is None else torch.where((noise > 0) & (values != ILLEGAL), noise, values))


class SquashedGaussian(Gaussian):
    """SAC's: a Gaussian whose spread depends on the observation, squashed into the action's bounds."""

    has_log_prob = False
    middle: Tensor
    radius: Tensor

    def __init__(self, leaf: Leaf) -> None:
        if leaf.kind != "box" or len(leaf.shape) != 1 or not np.isfinite([leaf.low, leaf.high]).all():
            raise ValueError(f"SAC needs a bounded vector of continuous actions, and {leaf.name} is not. Use PPO.")
        Head.__init__(self, leaf)
        self.size, self.units = 2 * leaf.size, Units(leaf)
        low, high = (torch.tensor(bound).float() for bound in (leaf.low, leaf.high))
        self.register_buffer("middle", (low + high) / 2, persistent=False)
        self.register_buffer("radius", (high - low) / 2, persistent=False)

    def arguments(self, output: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        loc, log_scale = output.chunk(2, -1)
        return loc, log_scale.clamp(-20, 2).exp()

    def choose(self, arguments: tuple[Tensor, ...], noise: Tensor | None) -> Tensor:
        return torch.addcmul(self.middle, self.radius, super().choose(arguments, noise).tanh())

    def distribution(self, *arguments: Tensor) -> dist.Distribution:
        return _Squashed(self, *arguments)


class _Squashed(dist.Distribution):
    """Its density is in the head's units, so that SAC's entropy does not depend on the box. Constants add nothing."""

    has_rsample = True

    def __init__(self, head: SquashedGaussian, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)
        self._head, self.loc, self.scale = head, loc, scale
        self._drawn: tuple[Tensor, ...] = ()

    @property
    def deterministic_sample(self) -> Tensor:
        return self._head.choose((self.loc, self.scale), None)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.loc.shape), device=self.loc.device)
        unbounded = torch.addcmul(self.loc, self.scale, noise)
        self._drawn = torch.addcmul(self._head.middle, self._head.radius, unbounded.tanh()), unbounded, noise
        return self._drawn[0]

    def log_prob(self, value: Tensor) -> Tensor:
        head, free = self._head, self._head.radius > 0
        radius = torch.where(free, head.radius, 1)
        if self._drawn and value is self._drawn[0]:  # tanh cannot be undone near the bounds
            _, unbounded, noise = self._drawn
        else:
            unbounded = ((value - head.middle) / radius).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
            noise = (unbounded - self.loc) / self.scale
        stretch = (radius / torch.where(free, head.units.size, 1)).log() + math.log(4 * math.sqrt(2 * math.pi))
        log_slope = 2 * (nn.functional.logsigmoid(2 * unbounded) - unbounded)  # of tanh, less log 4
        return ((-0.5 * noise.square() - stretch - self.scale.log() - log_slope) * free).sum(-1)


def head_for(leaf: Leaf) -> Head:
    if leaf.kind == "text":
        raise ValueError(f"{leaf.name} is text, which the built-in policies cannot write. Use a policy of your own.")
    return {"box": Gaussian, "binary": Bernoulli}.get(leaf.kind, Categorical)(leaf)
