"""Builds the envs of an evaluation. Each stands alone, and its episodes can be cut off and recorded."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import gymnasium as gym

from ...common.serializable import to_typed_json
from ...common.transform_statistics import is_blank, normalizers
from ...specs import EnvSource
from ...specs.live_envs import is_torchrl, layers
from ...specs.masks import MaskInInfo
from ..adapters.interfaces import EnvAdapter
from ..env_groups.group import close_all
from ..env_groups.protocol import UnexpectedBatchError
from ..env_groups.shard import BuiltEnv
from .episode_recorder import EpisodeRecorder
from .held_env import HeldEnv
from .single_member import SingleMember, adapt_single_env, as_single_env, build_single_env

# These are keys of an episode's final info.
CUT_OFF = "rollspec.capped"  # True if `max_steps` has ended the episode.
RECORDING = "rollspec.record"  # Its `Recording`, if one was asked for.
GYMNASIUM_SPEC = "rollspec.spec"  # In an env's first episode, what `gymnasium_spec_of` gives, if that was asked for.

# Gymnasium's wrappers whose statistics cannot reach an evaluation, and what to use instead.
_NORMALIZING_WRAPPERS = {
    "NormalizeObservation": "the policy's normalize_observations",
    "NormalizeReward": "PPO's normalize_rewards",
}


def build_episode_env(source: EnvSource, seed: int, max_steps: int | None, record: bool, tell_spec: bool) -> BuiltEnv:
    """Raises `UnexpectedBatchError` for a batched TorchRL env, whose episodes are better played in rounds."""
    env = build_single_env(source, seed)
    # An episode replay is recorded beside an evaluation, which has given the same warnings.
    if not record:
        if is_torchrl(env) and (source.recipe.batched or env.batch_size.numel() > 1):
            close_all([env])
            raise UnexpectedBatchError
        _warn_of_single_env(env)
    return BuiltEnv(env, _EpisodeAdapter(env, max_steps, record, tell_spec))


def recording_first_member(held: HeldEnv, max_steps: int | None) -> BuiltEnv:
    env = as_single_env(held)
    return BuiltEnv(env, _EpisodeAdapter(env, max_steps, record=True, tell_spec=False))


def gymnasium_spec_of(env: Any) -> dict[str, Any] | None:
    """Return the env's `spec` as typed JSON, or None unless `gymnasium.make` could build the env from that."""
    if isinstance(env, MaskInInfo):
        env = env.env
    spec = env.spec if isinstance(env, gym.Env) else None
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    wrappers = [dict(vars(wrapper)) for wrapper in spec.additional_wrappers]
    if any(wrapper["kwargs"] is None for wrapper in wrappers):
        return None
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec) if field.init}
    try:
        return dict(to_typed_json(fields | {"additional_wrappers": wrappers}, "spec"))
    except TypeError:
        return None


def _warn_of_single_env(env: Any) -> None:
    if isinstance(env, SingleMember):
        adapter = env.held.adapter
        if adapter.warning:
            warnings.warn(adapter.warning, stacklevel=1)
        env = adapter.env
    warn_of_misleading_results(env)


def warn_of_misleading_results(env: Any) -> None:
    class_names = {type(layer).__name__ for layer in layers(env)}
    for name, alternative in _NORMALIZING_WRAPPERS.items():
        if name in class_names:
            warnings.warn(
                f"{name} starts from blank statistics in an evaluation, so the results differ from training's and "
                f"depend on num_envs. In its place, use {alternative}.",
                stacklevel=1,
            )


def freeze_statistics(env: Any, warn_if_blank: bool) -> None:
    for normalizer in normalizers(env):
        if not is_blank(normalizer):
            normalizer.freeze()
        elif warn_if_blank:
            warnings.warn(
                "VecNormV2 starts from blank statistics in this evaluation. A policy that has collected on this "
                "env carries the right ones, as env_statistics.",
                stacklevel=1,
            )


class _EpisodeAdapter:
    """An `EnvAdapter` around the env's usual one."""

    def __init__(self, env: Any, max_steps: int | None, record: bool, tell_spec: bool) -> None:
        self._env = env
        self._has_spec_to_tell = tell_spec
        self._adapter: EnvAdapter = adapt_single_env(env)
        self._recorder = None
        if record:
            self._recorder = EpisodeRecorder(self._adapter, env)
            self._adapter = self._recorder
        self._max_steps = max_steps
        self._steps = 0
        self._has_been_reset = False

    def reset(self, **keywords: Any) -> Any:
        # By now the env has been given its attributes, and with them any statistics.
        if not self._has_been_reset:
            freeze_statistics(self._env, warn_if_blank=self._recorder is None)
            self._has_been_reset = True
        self._steps = 0
        return self._adapter.reset(**keywords)

    def step(self, action: Any) -> Any:
        result = self._adapter.step(action)
        self._steps += 1
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            return result  # The group will say what is wrong with it.
        if self._steps == self._max_steps and not (terminated or truncated):
            truncated = True
            info = {**info, CUT_OFF: True}
        if self._recorder is not None and (terminated or truncated):
            info = {**info, RECORDING: self._recorder.finish()}
        if self._has_spec_to_tell and (terminated or truncated):
            self._has_spec_to_tell = False
            info = {**info, GYMNASIUM_SPEC: gymnasium_spec_of(self._env)}
        return observation, reward, terminated, truncated, info
