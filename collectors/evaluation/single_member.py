"""Builds one ordinary env from any source, even a batched one.

Episode replays need that, and so does an evaluation in which each episode has an env and a seed of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from ...common.nested_tensors import to_host
from ...specs import EnvSource
from ...specs.live_envs import check_kind, is_torchrl, layers, unbatch
from ..adapters.gymnasium_vector import final_step_of
from ..adapters.interfaces import EnvAdapter, VectorAdapter
from ..adapters.selection import adapt_env, adapt_torchrl_envs
from ..batches.flags import true_rows
from .held_env import HeldEnv


def build_single_env(source: EnvSource, seed: int, num_envs: int = 1) -> Any:
    """Step the result through `adapt_single_env`. A batched recipe is built with `num_envs` members."""
    if source.recipe.batched:
        return as_single_env(HeldEnv(source, num_envs, seed))
    env = source.build()
    check_kind(env, batched=False)
    return env


def as_single_env(held: HeldEnv) -> Any:
    """A TorchRL env has one member's specs and attributes as it is."""
    return held.adapter.env if is_torchrl(held.adapter.env) else SingleMember(held)


def adapt_single_env(env: Any) -> EnvAdapter:
    if is_torchrl(env) and env.batch_size.numel() > 1:
        return FirstMember(adapt_torchrl_envs([env]))
    return adapt_env(env)


class FirstMember:
    """The `EnvAdapter` of a batched env's first member.

    The others get the same seed and the same actions. So an episode repeats even if all draw from one generator.
    """

    def __init__(self, adapter: VectorAdapter) -> None:
        self._adapter = adapter

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        seeds = [keywords.get("seed")] * self._adapter.num_envs
        observations, infos = self._adapter.reset(seeds, keywords.get("options"))
        return _first_of(observations), unbatch(infos, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        adapter = self._adapter
        observations, rewards, terminations, truncations, infos = adapter.step(self._for_each_member(action))
        finished_rows = true_rows(np.logical_or(terminations, truncations))
        has_ended = 0 in finished_rows
        if has_ended and adapter.autoreset_mode is AutoresetMode.SAME_STEP:
            observation, info = final_step_of(infos, 0)
        else:
            observation = _first_of(observations)
            info = unbatch(infos, 0)
        if finished_rows and not has_ended and adapter.autoreset_mode is AutoresetMode.DISABLED:
            adapter.reset_members(dict.fromkeys(finished_rows), None)
        return observation, np.asarray(rewards)[0], terminations[0], truncations[0], info

    def _for_each_member(self, action: Any) -> Any:
        env = self._adapter.env
        num_envs = self._adapter.num_envs
        if is_torchrl(env):
            return _repeat(action, num_envs)
        empty: Any = create_empty_array(env.single_action_space, num_envs)
        return concatenate(env.single_action_space, [action] * num_envs, empty)


def _first_of(observations: Any) -> Any:
    return unbatch(to_host(observations), 0)


def _repeat(action: Any, count: int) -> Any:
    if isinstance(action, Mapping):
        return {key: _repeat(item, count) for key, item in action.items()}
    return np.repeat(np.asarray(action)[None], count, axis=0)


class SingleMember(gym.Env[Any, Any]):
    """A gymnasium vector env's first member, as an ordinary env."""

    def __init__(self, held: HeldEnv) -> None:
        self.held = held
        self.observation_space = held.adapter.env.single_observation_space
        self.action_space = held.adapter.env.single_action_space
        *_, core = layers(held.adapter.env)
        if hasattr(core, "reward_space"):
            self.reward_space = core.reward_space

    def set_member_attrs(self, attrs: Mapping[str, Any]) -> None:
        self.held.set_attrs(attrs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        adapter = self.held.prepare_for([seed] * self.held.num_envs)
        return FirstMember(adapter).reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return FirstMember(self.held.adapter).step(action)

    def render(self) -> Any:
        return self.held.adapter.env.render()[0]

    def close(self) -> None:
        self.held.close()
