"""A group for seeded episodes: each env stands alone, and can be cut off and recorded."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from ...common.transform_statistics import is_blank, normalizers
from ...specs import EnvSource
from ...specs.errors import BadDataError
from ...specs.live_envs import check_kind, is_torchrl, layers, unbatch
from ..adapters.gymnasium_vector import final_step_of
from ..adapters.selection import build_vector_env
from ..env_groups.attributes import set_attrs
from ..env_groups.serial import SerialEnvGroup
from ..env_groups.shard import EnvShard
from ..processes.heartbeat import Heartbeat
from .episode_recorder import RECORD, Recorder

CAPPED = "rollspec.capped"  # in the final info of an episode that `max_steps` ended
_NORMALIZERS = {
    "NormalizeObservation": "the policy's normalize_observations",
    "NormalizeReward": "PPO's normalize_rewards",
}


class EpisodeGroup(SerialEnvGroup):
    def __init__(self, max_steps: int | None, record: bool, share: EnvShard, progress: Heartbeat) -> None:
        super().__init__(share, progress)
        self._max_steps, self._recorders = max_steps, dict[int, Recorder]() if record else None

    def build_env(self, source: EnvSource, seed: int) -> Any:
        env = build_single(source, seed)
        if isinstance(env, OneOfVector) and env.adapter.warning and self._recorders is None:
            warnings.warn(env.adapter.warning, stacklevel=1)
        kinds = {type(layer).__name__ for layer in layers(env.adapter.env if isinstance(env, OneOfVector) else env)}
        for kind in sorted(kinds & _NORMALIZERS.keys()) if self._recorders is None else ():
            warnings.warn(
                f"{kind} starts from blank statistics in an evaluation, so the results differ from training's and "
                f"depend on num_envs. In its place, use {_NORMALIZERS[kind]}.",
                stacklevel=1,
            )
        return env

    def build(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        super().build(seeds, attrs)
        for normalizer in (normalizer for env in self.envs for normalizer in normalizers(env)):
            if not is_blank(normalizer):
                normalizer.freeze()
            elif self._recorders is None:
                warnings.warn(
                    "VecNormV2 starts from blank statistics in this evaluation. A policy that has collected on this "
                    "env carries the right ones, as env_statistics.",
                    stacklevel=1,
                )

    def adapt(self, env: Any) -> Any:
        player = super().adapt(env)
        if self._recorders is not None:
            player = self._recorders[len(self.players)] = Recorder(player, env)
        return player if self._max_steps is None else _Capped(player, self._max_steps)

    def end_episode(self, index: int, info: dict[str, Any], seed: int | None = None) -> None:
        if self._recorders is not None:
            info[RECORD] = self._recorders[index].finish()
        super().end_episode(index, info, seed)


def build_single(source: EnvSource, seed: int) -> Any:
    """One env, even from a batched recipe."""
    if source.recipe.batched:
        return OneOfVector(source, seed)
    check_kind(env := source.build(), batched=False)
    if is_torchrl(env) and env.batch_size.numel() > 1:
        raise BadDataError("each episode needs a seed of its own, so give a function that builds one unbatched env")
    return env


class _Capped:
    def __init__(self, player: Any, limit: int) -> None:
        self._player, self._limit = player, limit

    def reset(self, **options: Any) -> Any:
        self._left = self._limit
        return self._player.reset(**options)

    def step(self, action: Any) -> Any:
        result = self._player.step(action)
        self._left -= 1
        if self._left or len(result) != 5 or result[2] or result[3]:
            return result
        return result[0], result[1], False, True, {**result[4], CAPPED: True}


class OneOfVector(Env[Any, Any]):
    """A vector env of one as an ordinary env, so that each episode can have its own seed."""

    def __init__(self, source: EnvSource, seed: int) -> None:
        self._source, self._fresh_seed = source, seed
        self._attrs: dict[str, Any] = {}
        self.adapter = build_vector_env(source, [seed])
        self.observation_space = self.adapter.env.single_observation_space
        self.action_space = self.adapter.env.single_action_space

    def __getattr__(self, name: str) -> Any:
        if name != "reward_space":
            raise AttributeError(name)
        return [*layers(self.adapter.env)][-1].reward_space

    def set_vector_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set them where a collector would."""
        set_attrs(self.adapter.attribute_holder(0), attrs)
        self._attrs |= attrs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        if self.adapter.seeded_when_built and seed != self._fresh_seed:
            self.adapter.close()
            self.adapter = build_vector_env(self._source, [seed])
            self.set_vector_attrs(self._attrs)
        self._fresh_seed = -1
        observation, info = self.adapter.reset([seed], options)
        return unbatch(observation, 0), unbatch(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self.adapter.step(actions)
        if self.adapter.autoreset_mode is AutoresetMode.SAME_STEP and (terminated[0] or truncated[0]):
            observation, info = final_step_of(info, 0)
        else:
            observation, info = unbatch(observation, 0), unbatch(info, 0)
        return observation, np.asarray(reward)[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        return self.adapter.env.render()[0]

    def close(self) -> None:
        self.adapter.close()
