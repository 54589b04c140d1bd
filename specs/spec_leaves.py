"""An env's specs as flat lists of arrays. Collectors and policies work from this, and get it from `leaves_of`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .leaves import MASK, Array, Key, Leaf
from .masks import ActionMask


@dataclass(frozen=True, eq=False)
class SpecLeaves:
    """The arrays of an observation, an action and a reward.

    Attributes:
        observation: All that a policy observes. With a `mask`, the last leaf is the flat mask.
        mask: None if there is no mask, and for a TorchRL or PettingZoo env, where a mask is an ordinary leaf.
        groups: The names of each group's agents. It is empty for an env with one agent.
        counters: Observed keys that built-in policies do not read, such as TorchRL's `step_count`.
    """

    observation: tuple[Leaf, ...]
    action: tuple[Leaf, ...]
    reward: tuple[Leaf, ...]
    mask: ActionMask | None
    groups: Mapping[str, tuple[str, ...]]
    counters: tuple[Key, ...]

    @property
    def by_role(self) -> dict[str, tuple[Leaf, ...]]:
        return {"observation": self.observation, "action": self.action, "reward": self.reward}

    @cached_property
    def env_observation(self) -> tuple[Leaf, ...]:
        """The leaves of the observation as the env returns it, so without the flat mask that rollspec adds."""
        if self.mask is None:
            return self.observation
        return tuple(leaf for leaf in self.observation if leaf.key != MASK)

    @cached_property
    def returned_rewards(self) -> tuple[Leaf, ...]:
        """The rewards that add up to an episode's return. A TorchRL env may report others beside them."""
        of_groups = tuple(leaf for leaf in self.reward if leaf.key[0] in self.groups and leaf.key[1:] == ("reward",))
        if of_groups and len(of_groups) == len(self.groups):
            return of_groups
        shared = tuple(leaf for leaf in self.reward if leaf.key == ("reward",))
        if of_groups or shared:
            return of_groups + shared
        return self.reward

    def group_returns(self, returns: Array) -> dict[str, Array]:
        """The sum over each group's agents, along the last axis. A reward that all share is each group's."""
        owners = np.array([leaf.key[0] for leaf in self.returned_rewards for _ in range(leaf.size)])
        returns = np.asarray(returns)
        if len(owners) == 1:
            returns = returns[..., None]
        shared = ~np.isin(owners, list(self.groups))
        totals = {}
        for group in self.groups:
            columns = owners == group if group in owners else shared
            totals[group] = returns[..., columns].sum(-1)
        return totals
