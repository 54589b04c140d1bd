"""Builds one ordinary env from any source, even a batched recipe.

Evaluations and episode replays need that, since each of their episodes has a seed of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from ...specs import EnvSource
from ...specs.errors import BadDataError
from ...specs.live_envs import check_kind, is_torchrl, layers, unbatch
from ..adapters.gymnasium_vector import final_step_of
from ..adapters.selection import build_vector_env
from ..env_groups.attributes import set_attrs


def build_single_env(source: EnvSource, seed: int) -> Any:
    if source.recipe.batched:
        return SingleMember(source, seed)
    env = source.build()
    check_kind(env, batched=False)
    if is_torchrl(env) and env.batch_size.numel() > 1:
        raise BadDataError("each episode needs a seed of its own, so give a function that builds one unbatched env")
    return env


class SingleMember(gym.Env[Any, Any]):
    """A vector env of one member, as an ordinary env."""

    def __init__(self, source: EnvSource, seed: int) -> None:
        self._source = source
        self._unused_seed: int | None = seed  # That of the constructor, until the first reset.
        self._attrs: dict[str, Any] = {}
        self.adapter = build_vector_env(source, [seed])
        self.observation_space = self.adapter.env.single_observation_space
        self.action_space = self.adapter.env.single_action_space
        *_, core = layers(self.adapter.env)
        if hasattr(core, "reward_space"):
            self.reward_space = core.reward_space

    def set_member_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set attributes on the object that a collector would set them on."""
        set_attrs(self.adapter.attribute_holder(0), attrs)
        self._attrs |= attrs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        if self.adapter.seeded_when_built and seed != self._unused_seed:
            self.adapter.close()
            self.adapter = build_vector_env(self._source, [seed])
            self.set_member_attrs(self._attrs)
        self._unused_seed = None
        observations, infos = self.adapter.reset([seed], options)
        return unbatch(observations, 0), unbatch(infos, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        observations, rewards, terminations, truncations, infos = self.adapter.step(actions)
        terminated = terminations[0]
        truncated = truncations[0]
        if self.adapter.autoreset_mode is AutoresetMode.SAME_STEP and (terminated or truncated):
            observation, info = final_step_of(infos, 0)
        else:
            observation = unbatch(observations, 0)
            info = unbatch(infos, 0)
        return observation, np.asarray(rewards)[0], terminated, truncated, info

    def render(self) -> Any:
        return self.adapter.env.render()[0]

    def close(self) -> None:
        self.adapter.close()
