"""A gymnax game as a gymnasium vector env. All members take each step in one compiled call."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnax.environments.spaces import gymnax_space_to_gym_space

# Gymnax repeats these in its info.
_NOT_INFO = ("terminated", "truncated", "final_observation")


class GymnaxVectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """`rollspec.envs.gymnax` builds it. Gymnax's own vector wrapper does not say how it resets.

    Attributes:
        params: The game's. They are an argument of the compiled functions, so setting others compiles nothing.
    """

    def __init__(self, env: Any, params: Any, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = num_envs
        self.params = params
        self.single_observation_space = gymnax_space_to_gym_space(env.observation_space(params))
        self.single_action_space = gymnax_space_to_gym_space(env.action_space(params))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._env = env
        self._key: Any = None
        self._states: Any = None
        self._compiled_reset = jax.jit(self._reset_all)
        self._compiled_step = jax.jit(self._step_all)

    def _reset_all(self, key: Any, params: Any) -> Any:
        keys = jax.random.split(key, self.num_envs + 1)
        return keys[0], jax.vmap(self._env.reset, (0, None))(keys[1:], params)

    def _step_all(self, key: Any, states: Any, actions: Any, params: Any) -> Any:
        keys = jax.random.split(key, self.num_envs + 1)
        return keys[0], jax.vmap(self._env.step, (0, 0, 0, None))(keys[1:], states, actions, params)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        key = jax.random.key(self.np_random.integers(2**31))
        self._key, (observations, self._states) = self._compiled_reset(key, self.params)
        return _as_arrays(observations), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._key, (observations, self._states, *results) = self._compiled_step(
            self._key, self._states, actions, self.params
        )
        rewards, terminated, truncated, given = _as_arrays(results)
        infos = {key: value for key, value in given.items() if key not in _NOT_INFO}
        infos |= {"final_obs": given["final_observation"], "final_info": dict(infos)}
        return _as_arrays(observations), rewards, terminated, truncated, infos


def _as_arrays(nested: Any) -> Any:
    return jax.tree.map(np.asarray, nested)
