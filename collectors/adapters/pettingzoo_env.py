"""A PettingZoo parallel env behind gymnasium's `reset` and `step`, with an array for each key of each group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...common.keys import nest
from ...specs.agents import AgentGroup, agent_groups, state_leaves
from ...specs.errors import BadDataError
from ...specs.leaves import AGENT_FLAGS, MASK, PRESENT
from ...specs.live_envs import check_reset
from ...specs.masks import flatten_mask
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import observation_writer, to_batch_form

_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")


class _Arrays:
    """One group's, which each step writes again."""

    def __init__(self, group: AgentGroup) -> None:
        self.group, size = group, len(group.agents)
        self.observed = [np.zeros((size, *leaf.shape), leaf.dtype) for leaf in group.observation]
        self.write = observation_writer(group.observation, self.observed)
        self.present, self.legal = np.zeros(size, bool), np.ones((size, group.mask_size), bool)
        self.flags = np.zeros((len(AGENT_FLAGS), size, 1), bool)
        values = {leaf.key: array for leaf, array in zip(group.observation, self.observed, strict=True)}
        values |= {(name,): array for name, array in zip(AGENT_FLAGS, self.flags, strict=True)}
        self.values = nest(values | {PRESENT: self.present} | ({MASK: self.legal} if group.mask_size else {}))

    def show(self, place: int, observation: Any, info: Any, present: bool) -> None:
        self.write(place, observation)
        self.present[place] = present
        given = (
            observation.get(MASK[0])
            if type(observation) is not np.ndarray and isinstance(observation, Mapping)
            else None
        )
        given = info.get(MASK[0]) if given is None and info else given
        if present and (self.group.mask_size or given is not None):
            mask = np.zeros(0) if given is None else flatten_mask(given, self.group.action_space)
            if mask.size != self.group.mask_size:
                raise BadDataError(
                    f"action_mask has {mask.size} entries, but its group began with {self.group.mask_size} (a group "
                    "that joins late must have its mask in its observation)"
                )
            self.legal[place] = mask
        elif self.group.mask_size:
            self.legal[place] = True

    def hide(self, place: int) -> None:
        for array in self.observed:
            array[place] = 0
        self.present[place], self.legal[place] = False, True

    def actions(self, given: Mapping[str, Any]) -> Any:
        """An action for each agent, in its own space's terms."""
        columns: list[Any] = []
        for leaf in self.group.action:
            column = pick_leaf(given, leaf, leaf.key)
            if leaf.kind == "box":
                column = column.astype(leaf.env_dtype)
                if leaf.env_dtype != leaf.dtype:  # whose bounds were rounded
                    column = column.clip(leaf.space.low, leaf.space.high)  # type: ignore[union-attr]
                columns.append(column if leaf.shape else [column[i, ...] for i in range(len(column))])
            else:
                columns.append((column + leaf.start if leaf.shifted else column).astype(leaf.env_dtype))
        if not self.group.action[0].path:
            return columns[0]
        return [join_leaves(self.group.action_space, self.group.action, row) for row in zip(*columns, strict=True)]


class PettingZooAdapter:
    """An agent that is absent observes zeros, is paid nothing, and is done. The episode ends when all are absent."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._groups: list[_Arrays] = []

    def reset(self, **options: Any) -> tuple[dict[str, Any], Mapping[Any, Any]]:
        observations, infos = check_reset(self._env.reset(**options))
        if not self._groups:
            self._groups, self._state = list(map(_Arrays, agent_groups(self._env, infos))), state_leaves(self._env)
            self._places = [(agent, own, n) for own in self._groups for n, agent in enumerate(own.group.agents)]
            self._possible = {agent for agent, *_ in self._places}
        if not (present := self._present(observations)):
            raise BadDataError("its agents are empty after a reset")
        for agent, arrays, place in self._places:
            arrays.flags[:, place] = False
            try:
                if agent in present:
                    arrays.show(place, _entry(observations, agent, "observations"), infos.get(agent), True)
                else:
                    arrays.hide(place)
            except BadDataError as error:
                raise BadDataError(f"agent {agent!r}: {error}") from None
        self._acting = present
        return self._observation(), infos

    def step(self, action: Mapping[str, Any]) -> tuple[dict[str, Any], Any, bool, bool, Mapping[Any, Any]]:
        acting, actions = self._acting, {}
        for arrays in self._groups:
            pairs = zip(arrays.group.agents, arrays.actions(action[arrays.group.name]), strict=True)
            actions.update({agent: own for agent, own in pairs if agent in acting})
        result = self._env.step(actions)
        if not isinstance(result, tuple) or len(result) != 5 or not all(isinstance(p, Mapping) for p in result):
            raise BadDataError(f"PettingZoo's step returns 5 dicts, each by agent: {', '.join(_PARTS)}")
        present, rewards, ended, cut = self._present(result[0]), [], True, True
        for agent, arrays, place in self._places:
            if agent not in acting and agent not in present:
                arrays.hide(place)
                arrays.flags[:, place] = True
                rewards.append(0.0)
                continue
            try:
                observation, reward, terminated, truncated = _outcome(result, agent, agent in acting, agent in present)
                arrays.show(place, observation, result[4].get(agent), agent in present)
            except BadDataError as error:
                raise BadDataError(f"agent {agent!r}: {error}") from None
            arrays.flags[:, place, 0] = terminated or truncated, terminated, truncated
            rewards.append(reward)
            ended, cut = ended and terminated, cut and truncated
        self._acting = present
        flags = (False, False) if present else (ended, cut or not ended)
        return self._observation(flags[0]), rewards if rewards[1:] else rewards[0], *flags, result[4]

    def _present(self, observations: Any) -> set[Any]:
        if not isinstance(observations, Mapping):
            raise BadDataError(f"its observations are a {type(observations).__name__}, not a dict by agent")
        if strangers := (present := set(self._env.agents)) - self._possible:
            raise BadDataError(f"agent {strangers.pop()!r} is not among its possible_agents")
        return present

    def _observation(self, terminated: bool = False) -> dict[str, Any]:
        try:
            state = self._env.state() if self._state else None
        except Exception as error:
            if not terminated:  # nothing is bootstrapped from that state, and some envs have none to give
                raise BadDataError(
                    f"state() raised {error!r}. To do without it, add rollspec.envs.without_state"
                ) from error
        else:
            self._shown = nest({leaf.key: to_batch_form(leaf, pick_leaf(state, leaf)) for leaf in self._state})
        return {arrays.group.name: arrays.values for arrays in self._groups} | self._shown


def _entry(part: Mapping[Any, Any], agent: Any, name: str) -> Any:
    if agent not in part:
        raise BadDataError(f"the {name} lack it, though it is or was among the env's agents")
    return part[agent]


def _outcome(result: Any, agent: Any, acted: bool, present: bool) -> tuple[Any, float, bool, bool]:
    """An agent that has only just joined needs no more than an observation."""
    try:
        observation, reward, terminated, truncated = (
            result[0][agent],
            result[1][agent],
            result[2][agent],
            result[3][agent],
        )
    except KeyError:
        observation = _entry(result[0], agent, _PARTS[0])
        parts = zip(result[1:4], _PARTS[1:4], strict=True)
        reward, terminated, truncated = (
            _entry(part, agent, name) if acted else part.get(agent, 0) for part, name in parts
        )
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise BadDataError(f"reward is {reward!r}, but it should be one finite number")
    if bool(terminated or truncated) == present:
        raise BadDataError(
            "it is terminated or truncated, but still among the env's agents"
            if present
            else "it has left the env's agents, but is neither terminated nor truncated"
        )
    return observation, number, bool(terminated), bool(truncated)
