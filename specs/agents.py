"""A PettingZoo parallel env's groups of agents, and their leaves, laid out as TorchRL's `PettingZooWrapper` does.

`describe` makes the env's specs from this, and the collector's adapter for PettingZoo fills the same leaves.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from .errors import BadDataError
from .leaves import AGENT_FLAGS, MASK, MASK_NAME, PRESENT, Key, Leaf, binary_leaf, reward_leaf, space_leaves
from .masks import flatten_mask
from .space_json import encode_space
from .spec_leaves import SpecLeaves

STATE: Key = ("state",)
# A group is a key of the batch, so it cannot have one of these names.
_RESERVED_NAMES = {"", "next", "collector", "is_init", "info", *STATE, *AGENT_FLAGS}


@dataclass(frozen=True)
class AgentGroup:
    """Agents that have the same spaces.

    Attributes:
        agents: Their ids in the env.
        observation: The leaves that one agent observes, without its action mask.
        action: The leaves of one agent's action.
        mask_size: The number of entries in one agent's flat action mask, or 0 if it has none.
    """

    name: str
    agents: list[Any]
    action_space: Space[Any]
    observation: list[Leaf]
    action: list[Leaf]
    mask_size: int


def agent_groups(env: Any, infos: Mapping[Any, Any]) -> list[AgentGroup]:
    """Sort the agents into groups. `infos` are those of a reset, and may hold action masks.

    `walker_0` and `walker_1` are the group `walker`, as in TorchRL. If their spaces differ, each is its own group.
    """
    possible_agents = list(getattr(env, "possible_agents", ()))
    if not possible_agents:
        raise BadDataError("it has no possible_agents, so a batch could not have a place for each")
    agents_by_name: dict[str, list[Any]] = {}
    for agent in possible_agents:
        name_without_number = re.sub(r"(?<=.)_\d+$", "", str(agent))
        agents_by_name.setdefault(name_without_number, []).append(agent)

    groups = []
    for name, agents in agents_by_name.items():
        if _have_same_spaces(env, agents):
            groups.append(_make_group(env, name, agents, infos))
        else:
            groups += [_make_group(env, str(agent), [agent], infos) for agent in agents]
    return groups


def _have_same_spaces(env: Any, agents: list[Any]) -> bool:
    encoded = []
    for agent in agents:
        observation_space = encode_space(env.observation_space(agent), str(agent))
        action_space = encode_space(env.action_space(agent), str(agent))
        encoded.append([observation_space, action_space])
    return all(own == encoded[0] for own in encoded)


def _make_group(env: Any, name: str, agents: list[Any], infos: Mapping[Any, Any]) -> AgentGroup:
    first_agent = agents[0]
    if name in _RESERVED_NAMES:
        raise BadDataError(
            f"agent {first_agent!r} would be the group {name!r}, which is a key of the batch. Rename it."
        )
    action_space = env.action_space(first_agent)
    observed = list(space_leaves(env.observation_space(first_agent), ("observation",)))
    action = list(space_leaves(action_space, ("action",)))
    for leaf in (*observed, *action):
        if leaf.kind == "text":
            raise BadDataError(f"agent {first_agent!r} has text in its {leaf.name}, and a group holds only numbers")

    observation = [leaf for leaf in observed if leaf.path[:1] != MASK]
    mask_size = sum(leaf.size for leaf in observed if leaf.path[:1] == MASK)
    if mask_size == 0:
        mask_size = _info_mask_size(agents, infos, action_space)
    return AgentGroup(name, agents, action_space, observation, action, mask_size)


def _info_mask_size(agents: list[Any], infos: Mapping[Any, Any], action_space: Space[Any]) -> int:
    """Return the size of the first action mask in these agents' infos, or 0 if there is none."""
    for agent in agents:
        info = infos.get(agent)
        if isinstance(info, Mapping) and info.get(MASK_NAME) is not None:
            return flatten_mask(info[MASK_NAME], action_space).size
    return 0


def state_leaves(env: Any) -> list[Leaf]:
    """Return the leaves of the global `state()`, if the env has one. The env must have been reset."""
    try:
        state = env.state()
    except (NotImplementedError, AttributeError, TypeError):  # Some envs hide the method under an attribute.
        return []
    if state is None:
        return []
    space = getattr(env, "state_space", None)
    if not space:
        space = _unbounded_space_like(state)
    return list(space_leaves(space, STATE))


def _unbounded_space_like(value: Any) -> Space[Any]:
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _unbounded_space_like(item)) for key, item in value.items()])
    return spaces.Box(-np.inf, np.inf, np.shape(value))


def pettingzoo_leaves(env: Any, infos: Mapping[Any, Any] | None) -> SpecLeaves:
    """Describe the whole env. `infos` are those of a reset. Before the first they are None, and there is no state."""
    groups = agent_groups(env, {} if infos is None else infos)
    observation: list[Leaf] = []
    action: list[Leaf] = []
    reward: list[Leaf] = []
    counters: list[Key] = []
    for group in groups:
        observation += _stack_over_agents(_observed_by_agent(group), group)
        action += _stack_over_agents(group.action, group)
        reward += _stack_over_agents([reward_leaf()], group)
        counters += [(group.name, flag) for flag in AGENT_FLAGS]
    if infos is not None:
        observation += state_leaves(env)
    return SpecLeaves(
        tuple(observation),
        tuple(action),
        tuple(reward),
        groups={group.name: tuple(map(str, group.agents)) for group in groups},
        counters=tuple(counters),
    )


def _observed_by_agent(group: AgentGroup) -> list[Leaf]:
    """Return one agent's observation, followed by the leaves that the collector adds to it."""
    leaves = list(group.observation)
    if group.mask_size > 0:
        leaves.append(binary_leaf(MASK, (group.mask_size,), bool))
    leaves.append(binary_leaf(PRESENT, (), bool))
    leaves += [binary_leaf((flag,), (1,), bool) for flag in AGENT_FLAGS]
    return leaves


def _stack_over_agents(leaves: Iterable[Leaf], group: AgentGroup) -> list[Leaf]:
    """Put one agent's leaves under the group's key, and give each a first dimension for the agents."""
    stacked = []
    for leaf in leaves:
        shape = (len(group.agents), *leaf.shape)
        low = np.broadcast_to(leaf.low, shape)
        high = np.broadcast_to(leaf.high, shape)
        stacked.append(replace(leaf, key=(group.name, *leaf.key), shape=shape, low=low, high=high))
    return stacked
