"""Shows a PettingZoo parallel env as one gymnasium env, whose arrays have a dimension for the agents of each group.

So nothing else in the collector needs a second path for several agents. An agent that is absent observes zeros, is
paid nothing, and is done. The episode ends when all agents are absent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import nest
from ...specs.agents import AgentGroup, agent_groups, state_leaves
from ...specs.errors import BadDataError
from ...specs.leaves import AGENT_FLAGS, MASK, MASK_NAME, PRESENT, Array, Leaf
from ...specs.live_envs import check_reset
from ...specs.masks import flatten_mask
from ..batches.actions import action_rows, env_bounds
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import observation_writer, to_batch_form
from .interfaces import Info


class _ParallelStep(NamedTuple):
    """What a PettingZoo env's `step` returns. Each part is a dict by agent."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]


class _GroupArrays:
    """What one group observes, with a row for each of its agents. Every step writes these arrays again."""

    def __init__(self, group: AgentGroup) -> None:
        self.group = group
        num_agents = len(group.agents)
        self._observed = [np.zeros((num_agents, *leaf.shape), leaf.dtype) for leaf in group.observation]
        self._write_observation = observation_writer(group.observation, self._observed)
        self._present = np.zeros(num_agents, bool)
        self._legal = np.ones((num_agents, group.mask_size), bool)
        self._flags = np.zeros((len(AGENT_FLAGS), num_agents, 1), bool)

        arrays = {leaf.key: array for leaf, array in zip(group.observation, self._observed, strict=True)}
        arrays |= {(name,): array for name, array in zip(AGENT_FLAGS, self._flags, strict=True)}
        arrays[PRESENT] = self._present
        if group.mask_size:
            arrays[MASK] = self._legal
        self.observation = nest(arrays)

    def write_agent(self, row: int, observation: Any, info: Info | None, present: bool) -> None:
        """An agent that has just left is not `present`, but still has its final observation."""
        self._write_observation(row, observation)
        self._present[row] = present
        given_mask = _mask_in(observation, info)
        if present and (self.group.mask_size or given_mask is not None):
            self._legal[row] = self._flat_mask(given_mask)
        elif self.group.mask_size:
            self._legal[row] = True

    def _flat_mask(self, given: Any) -> Array:
        mask = np.zeros(0) if given is None else flatten_mask(given, self.group.action_space)
        if mask.size != self.group.mask_size:
            raise BadDataError(
                f"action_mask has {mask.size} entries, but its group began with {self.group.mask_size} (a group "
                "that joins late must have its mask in its observation)"
            )
        return mask

    def write_absent_agent(self, row: int) -> None:
        for array in self._observed:
            array[row] = 0
        self._present[row] = False
        self._legal[row] = True

    def write_flags(self, row: int, terminated: bool, truncated: bool) -> None:
        done = terminated or truncated
        self._flags[:, row, 0] = (done, terminated, truncated)

    def split_actions(self, actions: Mapping[str, Any]) -> Sequence[Any]:
        """Return an action for each agent, in the form of its own space."""
        leaves = self.group.action
        columns = [action_rows(leaf, _to_env_action(leaf, pick_leaf(actions, leaf, leaf.key))) for leaf in leaves]
        if not leaves[0].path:
            return columns[0]
        return [join_leaves(self.group.action_space, leaves, row) for row in zip(*columns, strict=True)]


def _mask_in(observation: Any, info: Info | None) -> Any:
    mask = None
    # The first test is only a short cut, since the second is slow.
    if type(observation) is not np.ndarray and isinstance(observation, Mapping):
        mask = observation.get(MASK_NAME)
    if mask is None and info:
        mask = info.get(MASK_NAME)
    return mask


def _to_env_action(leaf: Leaf, values: Array) -> Array:
    if leaf.shifted:
        values = values + leaf.start
    values = values.astype(leaf.env_dtype)
    if leaf.kind == "box" and leaf.env_dtype != leaf.dtype:
        # The action was clipped to bounds that had been rounded to float32.
        values = values.clip(*env_bounds(leaf))
    return values


class _Seat(NamedTuple):
    """Where an agent's data goes."""

    agent: Any
    arrays: _GroupArrays
    row: int


class PettingZooAdapter:
    """An `EnvAdapter`. Its reward has an entry for each agent, group after group."""

    def __init__(self, env: Any) -> None:
        self._env = env
        # Only the first reset shows the agents' masks and the global state, so these are filled then.
        self._groups: list[_GroupArrays] = []
        self._seats: dict[Any, _Seat] = {}
        self._state_leaves: Sequence[Leaf] = []
        self._state: dict[str, Any] = {}
        self._acting: set[Any] = set()

    def reset(self, **keywords: Any) -> tuple[dict[str, Any], Info]:
        observations, infos = check_reset(self._env.reset(**keywords))
        if not self._groups:
            self._find_groups(infos)
        present = self._present_agents(observations)
        if not present:
            raise BadDataError("its agents are empty after a reset")

        for agent, arrays, row in self._seats.values():
            arrays.write_flags(row, terminated=False, truncated=False)
            if agent not in present:
                arrays.write_absent_agent(row)
                continue
            try:
                arrays.write_agent(row, _entry(observations, agent, "observations"), infos.get(agent), present=True)
            except BadDataError as error:
                raise BadDataError(f"agent {agent!r}: {error}") from None
        self._acting = present
        return self._observation(terminated=False), infos

    def _find_groups(self, infos: Info) -> None:
        self._groups = [_GroupArrays(group) for group in agent_groups(self._env, infos)]
        self._state_leaves = state_leaves(self._env)
        for arrays in self._groups:
            for row, agent in enumerate(arrays.group.agents):
                self._seats[agent] = _Seat(agent, arrays, row)

    def step(self, action: Mapping[str, Any]) -> tuple[dict[str, Any], Any, bool, bool, Info]:
        step = _checked_step(self._env.step(self._actions_by_agent(action)))
        present = self._present_agents(step.observations)

        rewards = []
        all_terminated = True
        all_truncated = True
        for agent, arrays, row in self._seats.values():
            if agent not in self._acting and agent not in present:
                arrays.write_absent_agent(row)
                arrays.write_flags(row, terminated=True, truncated=True)
                rewards.append(0.0)
                continue
            try:
                observation, reward, terminated, truncated = _agent_step(step, agent, acted=agent in self._acting)
                _check_presence(agent in present, done=terminated or truncated)
                arrays.write_agent(row, observation, step.infos.get(agent), agent in present)
            except BadDataError as error:
                raise BadDataError(f"agent {agent!r}: {error}") from None
            arrays.write_flags(row, terminated, truncated)
            rewards.append(reward)
            all_terminated &= terminated
            all_truncated &= truncated
        self._acting = present

        terminated = not present and all_terminated
        truncated = not present and (all_truncated or not all_terminated)
        joint_reward = rewards if len(rewards) > 1 else rewards[0]
        return self._observation(terminated), joint_reward, terminated, truncated, step.infos

    def _actions_by_agent(self, action: Mapping[str, Any]) -> dict[Any, Any]:
        actions = {}
        for arrays in self._groups:
            group = arrays.group
            for agent, own_action in zip(group.agents, arrays.split_actions(action[group.name]), strict=True):
                if agent in self._acting:
                    actions[agent] = own_action
        return actions

    def _present_agents(self, observations: Any) -> set[Any]:
        if not isinstance(observations, Mapping):
            raise BadDataError(f"its observations are a {type(observations).__name__}, not a dict by agent")
        present = set(self._env.agents)
        unknown = present - self._seats.keys()
        if unknown:
            raise BadDataError(f"agent {unknown.pop()!r} is not among its possible_agents")
        return present

    def _observation(self, terminated: bool) -> dict[str, Any]:
        if self._state_leaves:
            self._read_state(terminated)
        return {arrays.group.name: arrays.observation for arrays in self._groups} | self._state

    def _read_state(self, terminated: bool) -> None:
        try:
            state = self._env.state()
        except Exception as error:
            # Nothing is bootstrapped from a terminal state, and some envs have none to give. The last one stays.
            if terminated:
                return
            raise BadDataError(
                f"state() raised {error!r}. To do without it, add rollspec.envs.without_state"
            ) from error
        self._state = nest({leaf.key: to_batch_form(leaf, pick_leaf(state, leaf)) for leaf in self._state_leaves})


def _checked_step(result: Any) -> _ParallelStep:
    has_five_parts = isinstance(result, tuple) and len(result) == 5
    if not has_five_parts or not all(isinstance(part, Mapping) for part in result):
        raise BadDataError(f"PettingZoo's step returns 5 dicts, each by agent: {', '.join(_ParallelStep._fields)}")
    return _ParallelStep(*result)


def _agent_step(step: _ParallelStep, agent: Any, acted: bool) -> tuple[Any, float, bool, bool]:
    """Return an agent's observation, reward and two flags. One that has only just joined needs only the first."""
    observation = _entry(step.observations, agent, "observations")
    if acted:
        reward = _entry(step.rewards, agent, "rewards")
        terminated = _entry(step.terminations, agent, "terminations")
        truncated = _entry(step.truncations, agent, "truncations")
    else:
        reward = step.rewards.get(agent, 0)
        terminated = step.terminations.get(agent, False)
        truncated = step.truncations.get(agent, False)
    return observation, _finite_reward(reward), bool(terminated), bool(truncated)


def _entry(part: Mapping[Any, Any], agent: Any, name: str) -> Any:
    try:
        return part[agent]
    except KeyError:
        raise BadDataError(f"the {name} lack it, though it is or was among the env's agents") from None


def _finite_reward(reward: Any) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise BadDataError(f"reward is {reward!r}, but it should be one finite number")
    return number


def _check_presence(present: bool, done: bool) -> None:
    if present and done:
        raise BadDataError("it is terminated or truncated, but still among the env's agents")
    if not present and not done:
        raise BadDataError("it has left the env's agents, but is neither terminated nor truncated")
