"""A group that is one gymnasium vector env, in any of the three autoreset modes."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from ...specs.describe import check_kind, check_reset, describe, layers, modules_of, unbatch
from ...specs.errors import BadDataError
from ...specs.leaves import MASK, Array, Key
from ..layout import Arrays, Ended, Layout
from .convert import info_path, join_actions, numbers_of, pick, read_info, read_mask, to_batch
from .group import Description, Group, set_attrs, snapshot
from .progress import ENV, Call

# Wrappers that remember nothing between steps, and so do not mind a reset of some envs.
_STATELESS = (
    wrappers.TransformAction,
    wrappers.TransformObservation,
    wrappers.TransformReward,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformReward,
)


def _is(env: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def is_envpool(env: Any) -> bool:
    return _is([*layers(env)][-1], "envpool.python.envpool", "EnvPoolMixin")


def seeded_reset(env: Any, seeds: Sequence[int]) -> tuple[Any, Mapping[str, Any]]:
    """Give each env its own seed where the source takes that. EnvPool is seeded when it is built."""
    core = [*layers(env)][-1]
    if is_envpool(env):
        return check_reset(env.reset())
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return check_reset(env.reset(seed=list(seeds)))
    is_atari = _is(core, "ale_py.vector_env", "AtariVectorEnv")
    return check_reset(env.reset(seed=np.array(seeds) if is_atari else seeds[0]))


def autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: some vector envs write theirs into metadata that the whole class shares.
    mode = getattr([*layers(env)][-1], "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise BadDataError('this vector env does not say how it resets. Set its metadata["autoreset_mode"].')
    return AutoresetMode(mode)


def final_of(info: Mapping[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """Return the last observation and info of an episode that was reset in the same step."""
    if "final_obs" not in info or (observation := unbatch(info["final_obs"], index)) is None:
        raise BadDataError(
            'this vector env resets in the same step but gives no info["final_obs"], so the final '
            "observation is lost (build it with next-step or disabled autoreset)"
        )
    return observation, unbatch(info.get("final_info", {}), index)


def holder_of(env: Any, index: int) -> Any:
    """What holds a member's attributes: itself where it can be reached, or else the whole vector env."""
    core = [*layers(env)][-1]
    return core.envs[index] if isinstance(core, SyncVectorEnv) else env


def _resets_singly(env: Any) -> bool:
    """Whether `reset_mask` is known to work. A vector env that does not know it resets every env."""
    *outer, core = layers(env)
    known = isinstance(core, SyncVectorEnv | AsyncVectorEnv) or _is(core, "ale_py.vector_env", "AtariVectorEnv")
    return (known and all(isinstance(layer, _STATELESS) for layer in outer)) or (is_envpool(env) and not outer)


class _KeepsItsEnd(Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` resets before it copies, and some envs rewrite the final observation then."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:4], snapshot(result[4])) if result[2] or result[3] else result


class VectorEnvs(Group):
    def start(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> list[Description]:
        self.close()
        try:
            self.progress.begin(Call.CONSTRUCTOR)
            self.envs = [env := self.sources[0].build(self.size, seeds[0])]
            check_kind(env, batched=True)
            if env.num_envs != self.size:
                raise BadDataError(f"it was asked for num_envs={self.size}, but has {env.num_envs}")
            self._mode = autoreset_mode(env)
            if self._mode is AutoresetMode.SAME_STEP and isinstance(core := [*layers(env)][-1], SyncVectorEnv):
                core.envs = [_KeepsItsEnd(member) for member in core.envs]
            self.ragged = self._mode is AutoresetMode.NEXT_STEP and not _resets_singly(env)
            for index, target in enumerate(self.targets(range(self.size))):
                self.progress.begin(Call.ATTRIBUTES, index)
                set_attrs(target, attrs[index])
            self.progress.begin(Call.FIRST_RESET)
            self._first_result = copy.deepcopy(seeded_reset(env, seeds))
            return [Description(describe(env, self._first_result[1]), modules_of(env, self.sources[0]))] * self.size
        except Exception as error:
            raise self.fault(error) from None

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        super().bind(layout, arrays)
        self._resetting: list[int] = []  # the envs whose coming step is a filler
        self.filler[:] = False
        self.is_init[:] = True
        self.progress.begin(Call.RESET)
        try:
            self._write((), self._first_result[0])
            self._write_masks((), range(self.size), *self._first_result)
            self.check_resets()
        except Exception as error:
            raise self.fault(error) from None

    def step(self) -> list[Ended]:
        self.progress.begin(Call.STEP)
        try:
            parts = (self.arrays[leaf.key].copy() for leaf in self.layout.action)
            result = self.envs[0].step(join_actions(self.layout, parts, self.layout.specs.action_space))
            if len(result) != 5:
                raise BadDataError(f"it returned {len(result)} values, but gymnasium's step returns 5")
            observation, reward, self.terminated[:], self.truncated[:], info = result
            if (reward := numbers_of("reward", reward)).size != self.rewards.size:
                raise BadDataError(f"reward has shape {reward.shape}, but the specs say {self.rewards.shape}")
            self.rewards[...] = reward.reshape(self.rewards.shape)
            done: list[int] = (self.terminated | self.truncated).nonzero()[0].tolist()
            self._write(("next",), observation)
            self._write_masks(("next",), range(self.size), observation, info, done)
            for key, target in self.infos:
                target[:] = _read_infos(info, key, self.size)
            if self._mode is AutoresetMode.SAME_STEP:
                infos = [self._write_final(index, info) for index in done]
            else:
                infos = [snapshot(unbatch(info, index)) if info else {} for index in done]
            self.finish_step()
            self.is_init.fill(False)
            ended = [self.end_episode(index, final) for index, final in zip(done, infos, strict=True)]
            if self.ragged:
                self._await_resets(done)
            elif done:
                self._reset(done, observation, info)
            return ended
        except Exception as error:
            raise self.fault(error) from None

    def _write(self, prefix: Key, observation: Any) -> None:
        for leaf in self.leaves:
            self.arrays[prefix + leaf.key][...] = to_batch(leaf, pick(observation, leaf), (self.size,))

    def _write_masks(
        self, prefix: Key, indices: Sequence[int], observation: Any, info: Any, done: Sequence[int] = ()
    ) -> None:
        if self.has_mask:
            source = observation if self.layout.specs._mask[0] == "observation" else info  # type: ignore[index]
            masks = {key: source[key] for key in (MASK[0], f"_{MASK[0]}") if key in source}
            for index in indices:
                self.progress.slots[ENV] = index
                own = unbatch(masks, index)
                self.arrays[prefix + MASK][index] = read_mask(self.layout, own, own, index in done)

    def _write_final(self, index: int, info: Mapping[str, Any]) -> dict[str, Any]:
        """Replace what belongs to the new episode with the old one's end, and return its info."""
        self.progress.slots[ENV] = index
        observation, final = final_of(info, index)
        for leaf in self.leaves:
            self.arrays["next", *leaf.key][index] = to_batch(leaf, pick(observation, leaf))
        if self.has_mask:
            self.arrays["next", *MASK][index] = read_mask(self.layout, observation, final, final=True)
        for key, target in self.infos:
            target[index] = read_info(final, key)
        return dict(snapshot(final))

    def _await_resets(self, done: list[int]) -> None:
        for index in self._resetting:
            self.begin_episode(index)
            self.filler[index] = False
        for index in done:
            self.filler[index] = True
            if self.has_mask:
                self.arrays[MASK][index] = True  # the action will be ignored, but one must be possible
        self._resetting = done

    def _reset(self, done: list[int], observation: Any, info: Mapping[str, Any]) -> None:
        self.progress.begin(Call.RESET, done[0])
        rows, count = done, self.size
        if self._mode is not AutoresetMode.SAME_STEP:
            mask = np.zeros(self.size, bool)
            mask[done] = True
            observation, info = check_reset(self.envs[0].reset(options={"reset_mask": mask}))
            if is_envpool(self.envs[0]):  # it returns only those that it reset
                done = info["env_id"].tolist()
                rows, count = list(range(len(done))), len(done)
        for leaf in self.leaves:
            values = to_batch(leaf, pick(observation, leaf), (count,))
            for index, row in zip(done, rows, strict=True):
                self.arrays[leaf.key][index] = values[row]
        for index, row in zip(done, rows, strict=True):
            if self.has_mask:
                own = unbatch(observation, row), unbatch(info, row)
                self.arrays[MASK][index] = read_mask(self.layout, *own, final=False)
            self.begin_episode(index)
        self.check_resets()

    def reseed(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        self.start(seeds, attrs)  # built anew, since EnvPool cannot be seeded again
        self.bind(self.layout, self.arrays)

    def targets(self, indices: Sequence[int]) -> list[Any]:
        core = [*layers(self.envs[0])][-1]
        if not isinstance(core, SyncVectorEnv) and len(set(indices)) != self.size:
            raise ValueError(
                f"envs {self.first} to {self.first + self.size - 1} are one {type(core).__name__}, so "
                "indices must hold all of them or none"
            )
        return [holder_of(self.envs[0], index) for index in indices]

    def save(self) -> list[dict[str, Any]]:
        return [{"lost": "a batched env cannot replay one episode"} for _ in range(self.size)]

    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        self.reseed(seeds, attrs)
        return {self.first + index: self.save()[0]["lost"] for index in range(self.size)}


def _read_infos(info: Mapping[str, Any], key: Key, size: int) -> Array | list[Any]:
    key = info_path(info, key)
    value = info.get(key[0])
    if len(key) == 1 and isinstance(value, np.ndarray) and value.shape == (size,) and value.dtype != object:
        return np.where(info.get(f"_{key[0]}", True), numbers_of(f"info[{key[0]!r}]", value), np.nan)
    part = {name: info[name] for name in (key[0], f"_{key[0]}") if name in info}
    return [read_info(unbatch(part, index), key) for index in range(size)]
