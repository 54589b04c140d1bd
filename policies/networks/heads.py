"""The interface of a head, which turns an MLP's output into an action.

The heads themselves are in `discrete_heads.py` and `continuous_heads.py`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ...common.keys import Key
from ...specs.leaves import Array, Leaf
from .encoders import flatten_last

LOG_PROB: Key = ("action_log_prob",)

# The arguments of an action's distribution by name, such as `logits`, or `loc` and `scale`.
DistributionArgs = dict[str, Tensor]
NoiseT = TypeVar("NoiseT", Tensor, Array)


class Head(nn.Module, ABC):
    """Describes the action's distribution in two ways, which must agree.

    A collector uses `noise` and `choose`, which take only a few tensor operations, since the noise can be drawn many
    steps ahead. Log-probabilities and losses use `distribution`.
    """

    argument_names: tuple[str, ...]
    can_mask = False
    has_log_prob = True  # Whether a batch holds the action's log-probability.

    def __init__(self, leaf: Leaf, input_size: int) -> None:
        """`leaf` describes the action, and `input_size` is the width that the MLP's output must have."""
        super().__init__()
        self.action_key = leaf.key
        self.action_shape = leaf.shape
        self.action_dtype = torch.from_numpy(leaf.low.copy()).dtype
        self.input_size = input_size
        self.encoded_size = sum(leaf.choices) if leaf.kind == "index" else leaf.size

    @abstractmethod
    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        """Compute the distribution's arguments from the MLP's output, and from the action mask if there is one."""

    @abstractmethod
    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Draw all the random numbers that `choose` needs for arguments of this shape."""

    @abstractmethod
    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        """Return a sample of the action, or the likeliest action if there is no noise."""

    @abstractmethod
    def distribution(self, arguments: DistributionArgs) -> Distribution:
        """Return the distribution that `choose` samples from."""

    def encode(self, action: Tensor) -> Tensor:
        """Return the action as `encoded_size` features, for a network to read."""
        return flatten_last(action, len(self.action_shape)).float()

    def _to_action_shape(self, output: Tensor) -> Tensor:
        if len(self.action_shape) == 1:
            return output
        return output.reshape((*output.shape[:-1], *self.action_shape))


class NoiseBuffer:
    """Draws a head's noise for `num_steps` steps at once, and hands it out a step at a time."""

    def __init__(self, head: Head, num_steps: int) -> None:
        self._head = head
        self._num_steps = num_steps
        self._remaining: Iterator[Any] = iter(())

    def next_like(self, argument: NoiseT) -> NoiseT:
        """Return one step's noise, as a tensor or an array like `argument`, whose shape must never change."""
        noise: NoiseT | None = next(self._remaining, None)
        if noise is None:
            self._remaining = iter(self._draw_like(argument))
            noise = next(self._remaining)
        return noise

    def _draw_like(self, argument: Tensor | Array) -> Tensor | Array:
        shape = (self._num_steps, *argument.shape)
        if isinstance(argument, Tensor):
            return self._head.noise(shape, argument.device)
        return self._head.noise(shape, torch.device("cpu")).numpy()
