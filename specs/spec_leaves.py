"""An env's specs as flat lists of arrays. Collectors and policies work from this, and get it from `leaves_of`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from .leaves import MASK, PRESENT, Array, Key, Leaf, binary_leaf, reward_leaf, space_leaves
from .masks import ActionMask

ROLES = ("observation", "action", "reward")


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
    mask: ActionMask | None = None
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    counters: tuple[Key, ...] = ()

    @classmethod
    def from_spaces(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        reward_space: Space[Any] | None,
        mask: ActionMask | None,
    ) -> SpecLeaves:
        """Return the leaves of a gymnasium env."""
        observation = tuple(space_leaves(observation_space, ("observation",)))
        if mask is not None:
            observation += (binary_leaf(MASK, (mask.size,), bool),)
        action = tuple(space_leaves(action_space, ("action",)))
        return cls(observation, action, reward=(reward_leaf(reward_space),), mask=mask)

    @property
    def by_role(self) -> dict[str, tuple[Leaf, ...]]:
        """The leaves under each of `ROLES`."""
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
        group_reward_keys = [(group, "reward") for group in self.groups]
        of_groups = tuple(leaf for leaf in self.reward if leaf.key in group_reward_keys)
        if of_groups and len(of_groups) == len(self.groups):
            return of_groups
        shared = tuple(leaf for leaf in self.reward if leaf.key == ("reward",))
        if of_groups or shared:
            return of_groups + shared
        return self.reward

    def group_returns(self, returns: Array) -> dict[str, Array]:
        """Sum the returns of each group's agents. A group with no reward of its own gets the one that all share.

        `returns` has a column for each element of `returned_rewards`. If there is only one, it lacks that dimension.
        """
        column_owners: list[str] = []
        for leaf in self.returned_rewards:
            column_owners += [leaf.key[0]] * leaf.size
        owners = np.array(column_owners)
        returns = np.asarray(returns)
        if len(owners) == 1:
            returns = returns[..., None]
        shared_columns = ~np.isin(owners, list(self.groups))
        totals = {}
        for group in self.groups:
            columns = owners == group if group in column_owners else shared_columns
            totals[group] = returns[..., columns].sum(-1)
        return totals

    def of_agent(self, group: str) -> SpecLeaves:
        """Return the leaves of one agent of a group, keyed as within the group."""
        observation = _leaves_of_agent(self.observation, group)
        counters = [key[1:] for key in self.counters if key[0] == group]
        # Nor is an agent's presence, or the info that TorchRL keeps beside it, for its policy to read.
        counters += [leaf.key for leaf in observation if leaf.key[:1] in (PRESENT, ("info",))]
        return SpecLeaves(
            observation,
            action=_leaves_of_agent(self.action, group),
            reward=_leaves_of_agent(self.reward, group),
            counters=tuple(counters),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data of an env that has no spaces. It is stored under `torchrl` for a PettingZoo env too."""
        leaves_by_role = {}
        for role, leaves in self.by_role.items():
            leaves_by_role[role] = [leaf.to_dict() for leaf in leaves]
        data: dict[str, Any] = {"torchrl": leaves_by_role}
        if self.counters:
            data["counters"] = [list(key) for key in self.counters]
        if self.groups:
            data["groups"] = {group: list(agents) for group, agents in self.groups.items()}
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> SpecLeaves:
        """Read `to_dict`'s data."""
        leaves_by_role = data["torchrl"]
        groups = {}
        for group, agents in dict(data.get("groups", {})).items():
            groups[group] = tuple(str(agent) for agent in agents)
        return cls(
            observation=tuple(Leaf.from_dict(leaf) for leaf in leaves_by_role["observation"]),
            action=tuple(Leaf.from_dict(leaf) for leaf in leaves_by_role["action"]),
            reward=tuple(Leaf.from_dict(leaf) for leaf in leaves_by_role["reward"]),
            groups=groups,
            counters=tuple(tuple(key) for key in data.get("counters", ())),
        )


def _leaves_of_agent(leaves: Iterable[Leaf], group: str) -> tuple[Leaf, ...]:
    """Take the group's leaves, and drop the group's name from each key and the agents' dimension from each shape."""
    own_leaves = []
    for leaf in leaves:
        if leaf.key[0] != group or not leaf.shape:
            continue
        key = leaf.key[1:]
        low = np.asarray(leaf.low[0])
        high = np.asarray(leaf.high[0])
        own_leaves.append(replace(leaf, key=key, path=key, shape=leaf.shape[1:], low=low, high=high))
    return tuple(own_leaves)
