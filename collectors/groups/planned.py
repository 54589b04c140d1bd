"""A group that plays a given list of seeded episodes and then stops: evaluation's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from ...specs.describe import check_kind, layers, unbatch
from ...specs.source import EnvSource
from ..layout import Ended
from .group import Description, set_attrs
from .progress import Progress
from .recording import RECORD, Recorder
from .single import SingleEnvs
from .vector import autoreset_mode, final_of, holder_of, is_envpool, seeded_reset

CAPPED = "rollspec.capped"  # in the final info of an episode that `max_steps` ended
_NORMALIZERS = {
    "NormalizeObservation": "the policy's normalize_observations",
    "NormalizeReward": "PPO's normalize_rewards",
}


class PlannedEnvs(SingleEnvs):
    def __init__(
        self,
        sources: Sequence[EnvSource],
        first: int,
        progress: Progress,
        plans: Sequence[Sequence[int]],
        max_steps: int | None,
        record: bool,
    ) -> None:
        super().__init__(sources, first, progress)
        self._recorders: list[Recorder] | None = [] if record else None
        self._plans, self._max_steps = [list(plan) for plan in plans], max_steps

    def start(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> list[Description]:
        return super().start([plan.pop(0) for plan in self._plans], attrs)

    def build(self, source: EnvSource, seed: int) -> Any:
        env = build_single(source, seed)
        kinds = {type(layer).__name__ for layer in layers(env.vector if isinstance(env, OneOfVector) else env)}
        for kind in sorted(kinds & _NORMALIZERS.keys()) if self._recorders is None else ():
            warnings.warn(
                f"{kind} starts from blank statistics in an evaluation, so the results differ from training's and "
                f"depend on num_envs. In its place, use {_NORMALIZERS[kind]}.",
                stacklevel=1,
            )
        return env

    def adapt(self, env: Any) -> Any:
        player = super().adapt(env)
        if self._recorders is not None:
            self._recorders.append(player := Recorder(player, env))
        return player if self._max_steps is None else _Capped(player, self._max_steps)

    def end_episode(self, index: int, info: dict[str, Any], seed: int | None = None) -> Ended:
        if self._recorders is not None:
            info[RECORD] = self._recorders[index].finish()
        return super().end_episode(index, info, seed)

    def next_episode(self, index: int) -> None:
        if self._plans[index]:
            self.reset(index, self._plans[index].pop(0))
        else:
            self.playing.remove(index)
            if self.has_mask:
                self.arrays["action_mask",][index] = self.arrays["next", "action_mask"][index] = True


def build_single(source: EnvSource, seed: int) -> Any:
    """One env, even from a batched recipe."""
    if source.recipe.batched:
        return OneOfVector(source, seed)
    check_kind(env := source.build(), batched=False)
    return env


class _Capped:
    def __init__(self, player: Any, limit: int) -> None:
        self._player, self._limit = player, limit

    def reset(self, seed: int) -> Any:
        self._left = self._limit
        return self._player.reset(seed=seed)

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
        self.vector = source.build(1, seed)
        check_kind(self.vector, batched=True)
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self._same_step = autoreset_mode(self.vector) is AutoresetMode.SAME_STEP

    def __getattr__(self, name: str) -> Any:
        if name != "reward_space":
            raise AttributeError(name)
        return self.vector.unwrapped.reward_space

    def set_vector_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set them where a collector would."""
        set_attrs(holder_of(self.vector, 0), attrs)
        self._attrs |= attrs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        if is_envpool(self.vector) and seed != self._fresh_seed:
            self.vector.close()
            self.vector = self._source.build(1, seed)
            self.set_vector_attrs(self._attrs)
        self._fresh_seed = -1
        observation, info = seeded_reset(self.vector, [seed])
        return unbatch(observation, 0), unbatch(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self.vector.step(actions)
        if self._same_step and (terminated[0] or truncated[0]):
            observation, info = final_of(info, 0)
        else:
            observation, info = unbatch(observation, 0), unbatch(info, 0)
        return observation, np.asarray(reward)[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        return self.vector.render()[0]

    def close(self) -> None:
        self.vector.close()
