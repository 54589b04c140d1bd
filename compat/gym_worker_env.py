"""Stepping the gymnasium env inside a bare `GymEnv` or `GymWrapper` directly, with no TensorDict.

`ParallelEnv` does this in its workers, and a collector's step in NumPy does it in the collector's own process.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torchrl.data import OneHot
from torchrl.envs import EnvBase, GymEnv, GymWrapper

from ..common.internals.tensordicts import env_inside_torchrl_wrapper
from .worker_env import RESET_INPUTS, SHOULD_STEP, Array, Arrays, WorkerEnv, box_for, flags_space, tensor_specs

# In the observation: `terminated`, `truncated` and `done` as one array, which is quicker to send than three.
DONE_FLAGS = "flags"
# That array, by whether the episode is terminated and whether it is truncated.
_FLAG_ARRAYS = {
    (False, False): np.array([False, False, False]),
    (True, False): np.array([True, False, True]),
    (False, True): np.array([False, True, True]),
    (True, True): np.array([True, True, True]),
}


def split_done_flags(flags: Array) -> Arrays:
    """Return each flag in TorchRL's shape, from the `DONE_FLAGS` of one env or of a batch."""
    by_flag = flags.T[..., None].copy()
    return {"terminated": by_flag[0], "truncated": by_flag[1], "done": by_flag[2]}


def is_bare_gym_env(env: EnvBase) -> bool:
    """Whether this is TorchRL's wrapper of one gymnasium env, and does nothing but turn its arrays into tensors."""
    if type(env) not in (GymEnv, GymWrapper):
        return False
    if env.batch_size or env.info_dict_reader or env.wrapper_frame_skip != 1:
        return False
    gym_env = env_inside_torchrl_wrapper(env)
    if not isinstance(gym_env, gym.Env) or env.reward_spec.shape != (1,):
        return False
    return _observes_plain_boxes(env, gym_env.observation_space) and _takes_plain_action(env, gym_env.action_space)


def _observes_plain_boxes(env: EnvBase, space: spaces.Space[Any]) -> bool:
    """Whether the env's observations are the boxes of this space, with the same shapes and dtypes."""
    specs = dict(env.full_observation_spec.items())
    parts = space.spaces if isinstance(space, spaces.Dict) else dict.fromkeys(env.observation_keys[:1], space)
    if specs.keys() != parts.keys():
        return False
    for name, part in parts.items():
        if not isinstance(part, spaces.Box) or -1 in specs[name].shape:
            return False
        expected = box_for(specs[name])
        if part.shape != expected.shape or part.dtype != expected.dtype:
            return False
    return True


def _takes_plain_action(env: EnvBase, space: spaces.Space[Any]) -> bool:
    """Whether the env's action is this space's box, or its choice among options that start at 0."""
    if env.action_keys != ["action"]:
        return False
    if isinstance(space, spaces.Discrete):
        return bool(space.start == 0)
    return isinstance(space, spaces.Box) and space.shape == env.action_spec.shape


def _is_library_code(env: gym.Env[Any, Any]) -> bool:
    """Whether the env, and every wrapper around it, is gymnasium's or TorchRL's own."""
    if not type(env).__module__.startswith(("gymnasium.", "torchrl.")):
        return False
    return not isinstance(env, gym.Wrapper) or _is_library_code(env.env)


class GymWorkerEnv(WorkerEnv):
    """Steps the gymnasium env inside an env that `is_bare_gym_env`. Its reward travels as gymnasium's does."""

    is_gym = True

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, tensor_specs(env.full_action_spec), tensor_specs(env.full_observation_spec))
        self.observation_space[DONE_FLAGS] = flags_space((3,))
        self._gym_env = env_inside_torchrl_wrapper(env)
        # The `VectorEnv` reads this, and lets envs that keep no global state share a process.
        self.shares_nothing = _is_library_code(self._gym_env)

        self._is_discrete = isinstance(self._gym_env.action_space, spaces.Discrete)
        self._is_one_hot = isinstance(env.action_spec, OneHot)
        # TorchRL's name for an observation that is a single array.
        self._observation_name: str | None = None
        if not isinstance(self._gym_env.observation_space, spaces.Dict):
            (self._observation_name,) = self._output_names.values()
        self._last_observation: Arrays = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        keywords = {} if options is None else dict(options)
        keywords.pop(RESET_INPUTS, None)
        observation, _ = self._gym_env.reset(**keywords)
        return self._observe(observation, terminated=False, truncated=False), {}

    def step(self, action: dict[str, Any]) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if not action[SHOULD_STEP]:
            return self._last_observation, 0.0, False, False, {}
        gym_action = action["action"]
        if self._is_discrete:
            index = gym_action.argmax() if self._is_one_hot else gym_action
            gym_action = int(index)
        observation, reward, terminated, truncated, _ = self._gym_env.step(gym_action)
        return self._observe(observation, bool(terminated), bool(truncated)), reward, False, False, {}

    def step_arrays(self, action: Array) -> Arrays:
        """Take a step outside any `VectorEnv`, and return the entries of TorchRL's "next" as arrays."""
        # The action and the observation are copied, since the env may write to either later.
        observation, reward, _, _, _ = self.step({"action": action.copy(), SHOULD_STEP: True})
        results = {}
        for name, value in observation.items():
            if name != DONE_FLAGS:
                results[name] = np.array(value)
        results |= split_done_flags(observation[DONE_FLAGS])
        results["reward"] = np.array(reward, np.float32).reshape(1)
        return results

    def _observe(self, gym_observation: Any, terminated: bool, truncated: bool) -> Arrays:
        """Name the observation's parts as TorchRL does, add the flags, and keep the result for a skipped step."""
        name = self._observation_name
        observation = dict(gym_observation) if name is None else {name: gym_observation}
        observation[DONE_FLAGS] = _FLAG_ARRAYS[terminated, truncated]
        self._last_observation = observation
        return observation
