"""Adapters for gymnasium vector envs: one for any of them, and one for each kind that is known to differ."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

from ...common.nested_tensors import device_in, to_device, to_host
from ...specs.errors import BadDataError
from ...specs.leaves import Array
from ...specs.live_envs import check_reset, layers, unbatch
from ..batches.copying import snapshot
from .interfaces import Info, Seeds, VectorAdapter, VectorReset

if TYPE_CHECKING:
    import torch

# These remember nothing between steps, and so do not mind a reset of only some members.
_STATELESS_WRAPPERS = (
    wrappers.TransformAction,
    wrappers.TransformObservation,
    wrappers.TransformReward,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformReward,
)


class GymnasiumVectorAdapter(VectorAdapter):
    """Any gymnasium vector env. `kwargs` are those that it was built with, as far as they are known."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        *self._wrappers, self._core = layers(env)
        registered = getattr(getattr(self._core, "spec", None), "kwargs", None)
        self._kwargs = {**(registered or {}), **kwargs}
        super().__init__(env, env.num_envs, _autoreset_mode_of(env, self._core))
        self._device: torch.device | None = None  # If the env speaks torch tensors, where those are.
        self._takes_tensors: bool | None = None  # Its first step shows whether such an env does.

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        keywords = {}
        if seeds.count(None) < len(seeds):
            keywords["seed"] = self._seed_argument(seeds)
        if options is not None:
            keywords["options"] = options
        observations, infos = check_reset(self.env.reset(**keywords))
        self._device = device_in(observations)
        return observations, infos if self._device is None else to_host(infos)

    def _seed_argument(self, seeds: Seeds) -> Any:
        """A single number is all that every vector env takes."""
        return next(seed for seed in seeds if seed is not None)

    def step(self, actions: Any) -> Any:
        if self._device is None:
            return self.env.step(actions)
        result = self._step_with_tensors(actions, self._device)
        if len(result) != 5:
            return result  # The group will say what is wrong with it.
        observations, *numbers, infos = result
        host_infos = {key: value if key == "final_obs" else to_host(value) for key, value in infos.items()}
        return observations, *map(to_host, numbers), host_infos

    def _step_with_tensors(self, actions: Any, device: torch.device) -> Any:
        if self._takes_tensors is None:
            try:
                result = self.env.step(to_device(actions, device))
            except (TypeError, AttributeError):
                # An env on the CPU may give tensors and yet take only arrays, as `torch.from_numpy` does.
                if device.type != "cpu":
                    raise
                self._takes_tensors = False
            else:
                self._takes_tensors = True
                return result
        return self.env.step(to_device(actions, device) if self._takes_tensors else actions)

    @property
    def can_reset_finished_members(self) -> bool:
        if self.autoreset_mode is AutoresetMode.DISABLED:
            return True
        return self.takes_reset_mask and all(isinstance(wrapper, _STATELESS_WRAPPERS) for wrapper in self._wrappers)

    def attribute_holder(self, index: int) -> Any:
        return self.env

    def close(self) -> None:
        self.env.close()


def _autoreset_mode_of(env: Any, core: Any) -> AutoresetMode:
    # The attribute comes first, since some vector envs write their mode into metadata that the whole class shares.
    mode = getattr(core, "autoreset_mode", None)
    if mode is None:
        mode = env.metadata.get("autoreset_mode")
    if mode is None:
        raise BadDataError('this vector env does not say how it resets. Set its metadata["autoreset_mode"].')
    return AutoresetMode(mode)


class AsyncAdapter(GymnasiumVectorAdapter):
    """Gymnasium's `AsyncVectorEnv`, and rollspec's own `VectorEnv`."""

    @property
    def takes_reset_mask(self) -> bool:
        # Without shared memory, gymnasium's workers forget that they were reset, and reset again at the next step.
        return super().takes_reset_mask or bool(getattr(self._core, "shared_memory", True))

    def _seed_argument(self, seeds: Seeds) -> Any:
        return list(seeds)


class SyncAdapter(AsyncAdapter):
    """Gymnasium's `SyncVectorEnv`, whose members can be reached."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        super().__init__(env, kwargs)
        self._copying_members = [_CopyFinalStep(member) for member in self._core.envs]

    def step(self, actions: Any) -> Any:
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            return super().step(actions)
        # The env may be the user's, so the wrappers are there only during the step.
        members = self._core.envs
        self._core.envs = self._copying_members
        try:
            return super().step(actions)
        finally:
            self._core.envs = members

    def attribute_holder(self, index: int) -> Any:
        return self._core.envs[index]


class _CopyFinalStep(gym.Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` resets a member before it copies the final observation, which some envs rewrite in reset()."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
            info = snapshot(info)
        return observation, reward, terminated, truncated, info


class AtariAdapter(GymnasiumVectorAdapter):
    """ale-py's `AtariVectorEnv`."""

    @property
    def takes_reset_mask(self) -> bool:
        return True

    @property
    def warning(self) -> str | None:
        # With no kwargs at all, how it was built is unknown.
        if "reward_clipping" in self._kwargs or not self._kwargs:
            return None
        return (
            "ale-py's vector env clips rewards by default, so returns are not the game's score. Set reward_clipping "
            "in its kwargs: false for the score, or true to keep this."
        )

    def _seed_argument(self, seeds: Seeds) -> Any:
        return np.array([seed for seed in seeds if seed is not None])


class EnvPoolAdapter(GymnasiumVectorAdapter):
    """An EnvPool env."""

    @property
    def seeded_when_built(self) -> bool:
        return True

    @property
    def can_reset_finished_members(self) -> bool:
        # With episodic life, a reset that is asked for begins a new game, where its own autoreset takes the next life.
        return not self._wrappers and not self._core.config.get("episodic_life")

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        return super().reset([], options)

    def reset_members(self, seeds: Mapping[int, int | None], options: dict[str, Any] | None) -> VectorReset:
        """EnvPool returns rows only for the members that it has reset."""
        result = super().reset_members(seeds, options)
        if len(seeds) == self.num_envs:
            return result
        members = result.infos["env_id"].tolist()
        return result._replace(rows={index: row for row, index in enumerate(members)}, num_rows=len(members))


_FINAL_OBSERVATION_IS_LOST = (
    'this vector env resets in the same step but gives no info["final_obs"], so the final observation is lost (build '
    "it with next-step or disabled autoreset, or accept an approximation, with the wrapper "
    "rollspec.envs.ApproximateFinalObservation)"
)


def final_step_of(infos: Info, index: int) -> tuple[Any, dict[str, Any]]:
    """Return the last observation and info of a member that its vector env has reset in the same step."""
    observation = unbatch(infos["final_obs"], index) if "final_obs" in infos else None
    if observation is None:
        raise BadDataError(_FINAL_OBSERVATION_IS_LOST)
    return to_host(observation), unbatch(infos.get("final_info", {}), index)


def batched_final_observations(infos: Info, rows: Array) -> Any:
    """Return the final observations if they have the form of a step's, with a row for every member, and else None.

    Gymnasium's own envs give an array of objects instead, with one member's whole observation in each.
    """
    given = infos.get("final_obs")
    if given is None or ("_final_obs" in infos and not np.asarray(infos["_final_obs"])[rows].all()):
        raise BadDataError(_FINAL_OBSERVATION_IS_LOST)
    is_by_member = isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object)
    return None if is_by_member else given
