"""A PettingZoo parallel env's groups of agents, and their specs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from .env_specs import EnvSpecs
from .errors import BadDataError
from .leaves import AGENT_FLAGS, MASK, PRESENT, Leaf, binary_leaf, space_leaves
from .masks import flatten_mask
from .space_json import encode_space

STATE = ("state",)
_TAKEN = {"", "next", "collector", "is_init", "info", *STATE, *AGENT_FLAGS}


@dataclass(frozen=True)
class AgentGroup:
    """Agents that have the same spaces. The leaves are those of one of them."""

    name: str
    agents: list[Any]
    action_space: Space[Any]
    observation: list[Leaf]
    action: list[Leaf]
    mask_size: int  # 0 if there is none


def agent_groups(env: Any, infos: Mapping[Any, Any]) -> list[AgentGroup]:
    """`walker_0` and `walker_1` are the group `walker`, as in TorchRL. If their spaces differ, each is a group."""
    if not (agents := list(getattr(env, "possible_agents", ()))):
        raise BadDataError("it has no possible_agents, so a batch could not have a place for each")
    named: dict[str, list[Any]] = {}
    for agent in agents:
        named.setdefault(re.sub(r"(?<=.)_\d+$", "", str(agent)), []).append(agent)
    groups = []
    for name, own in named.items():
        forms = [[encode_space(space(a), str(a)) for space in (env.observation_space, env.action_space)] for a in own]
        alike = all(form == forms[0] for form in forms)
        groups += [_group(env, name, own, infos)] if alike else [_group(env, str(a), [a], infos) for a in own]
    return groups


def _group(env: Any, name: str, agents: list[Any], infos: Mapping[Any, Any]) -> AgentGroup:
    if name in _TAKEN:
        raise BadDataError(f"agent {agents[0]!r} would be the group {name!r}, which is a key of the batch. Rename it.")
    action_space = env.action_space(agents[0])
    leaves = list(space_leaves(env.observation_space(agents[0]), ("observation",)))
    action = list(space_leaves(action_space, ("action",)))
    if texts := [leaf.name for leaf in (*leaves, *action) if leaf.kind == "text"]:
        raise BadDataError(f"agent {agents[0]!r} has text in its {texts[0]}, and a group holds only numbers")
    size = sum(leaf.size for leaf in leaves if leaf.path[:1] == MASK)
    given = [
        infos[a][MASK[0]] for a in agents if isinstance(infos.get(a), Mapping) and infos[a].get(MASK[0]) is not None
    ]
    size = size or (flatten_mask(given[0], action_space).size if given else 0)
    return AgentGroup(name, agents, action_space, [leaf for leaf in leaves if leaf.path[:1] != MASK], action, size)


def state_leaves(env: Any) -> list[Leaf]:
    """Of an env that has been reset."""
    try:
        state = env.state()
    except (NotImplementedError, AttributeError, TypeError):  # some envs hide the method under an attribute
        return []
    return [] if state is None else list(space_leaves(getattr(env, "state_space", None) or _space_of(state), STATE))


def _space_of(value: Any) -> Space[Any]:
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_of(item)) for key, item in value.items()])
    return spaces.Box(-np.inf, np.inf, np.shape(value))


def agent_specs(env: Any, infos: Mapping[Any, Any] | None) -> EnvSpecs:
    """`infos` are those of a reset, or None before the first."""
    groups, flags = agent_groups(env, infos or {}), [binary_leaf((name,), (1,), bool) for name in AGENT_FLAGS]
    (reward,) = space_leaves(spaces.Box(-np.inf, np.inf, (1,)), ("reward",))
    roles: dict[str, list[Leaf]] = {"observation": [], "action": [], "reward": []}
    for group in groups:
        masks = [binary_leaf(MASK, (group.mask_size,), bool)] * bool(group.mask_size)
        observed = [*group.observation, *masks, binary_leaf(PRESENT, (), bool), *flags]
        for role, leaves in zip(roles, (observed, group.action, [reward]), strict=True):
            roles[role] += [_stacked(leaf, group) for leaf in leaves]
    roles["observation"] += [] if infos is None else state_leaves(env)
    specs = EnvSpecs(
        None,
        None,
        _torchrl={role: tuple(leaves) for role, leaves in roles.items()},
        _counters=tuple((group.name, flag) for group in groups for flag in AGENT_FLAGS),
        _groups={group.name: tuple(map(str, group.agents)) for group in groups},
    )
    return EnvSpecs.from_dict(specs.to_dict())


def _stacked(leaf: Leaf, group: AgentGroup) -> Leaf:
    shape = (len(group.agents), *leaf.shape)
    low, high = (np.broadcast_to(bound, shape) for bound in (leaf.low, leaf.high))
    return replace(leaf, key=(group.name, *leaf.key), shape=shape, low=low, high=high)
