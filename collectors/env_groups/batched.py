"""A group that is one vector env, in any of the three autoreset modes."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from ...common.transform_statistics import normalizers
from ...specs.describe import describe
from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError
from ...specs.leaves import MASK, Key
from ...specs.live_envs import is_torchrl, unbatch
from ...specs.versions import modules_of
from ..adapters.gymnasium_vector import final_step_of
from ..adapters.interfaces import VectorAdapter
from ..adapters.selection import build_vector_env
from ..batches.copying import snapshot
from ..batches.layout import Arrays, Layout
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import as_numbers, to_batch_form
from ..processes.heartbeat import ITEM, Heartbeat
from .attributes import set_attrs
from .group import DISABLED, MODES, NEXT_STEP, SAME_STEP, BatchSizeError, Call, EnvMetadata, Group
from .infos import add_info
from .shard import EnvShard


class BatchedEnvGroup(Group):
    """`built` is the first of the batched TorchRL envs that a function builds."""

    def __init__(self, share: EnvShard, progress: Heartbeat, built: Any = None) -> None:
        super().__init__(share, progress)
        self._built = built

    def build(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        self.close()
        self.progress.begin(Call.CONSTRUCTOR)
        source = self.share.sources[0]
        self.adapter = adapter = build_vector_env(source, seeds) if source.recipe.batched else self._build_torchrl()
        self.envs, self._seeds, self._attrs = [adapter], list(seeds), attrs
        self.resident = adapter.keep_observations_on_device() if self.share.borrowed else None
        if adapter.num_envs != self.size:
            raise BadDataError(f"it was asked for num_envs={self.size}, but has {adapter.num_envs}")
        self._modes: tuple[AutoresetMode, ...] = (adapter.autoreset_mode,)
        if adapter.autoreset_mode is not SAME_STEP and adapter.can_reset_finished_members:
            self._modes = MODES if adapter.autoreset_mode is NEXT_STEP else (SAME_STEP, DISABLED)
        elif self.share.reset_options:
            raise BadDataError("it resets its own episodes, so reset_options would reach only the first")
        for index, target in enumerate(self.targets(range(self.size))):
            self.progress.begin(Call.ATTRIBUTES, index)
            set_attrs(target, attrs[index])
        self._first_result: tuple[Any, Any] = None, {}

    def _build_torchrl(self) -> VectorAdapter:
        from ..adapters.torchrl_env import TorchRLVectorAdapter

        source, env, self._built = self.share.sources[0], self._built, None
        env = source.build() if env is None else env
        if any(other != source for other in self.share.sources):
            raise BadDataError("a function that returns a batched env cannot be listed with others")
        if self.size % (size := env.batch_size.numel()):
            self.envs = [env]
            message = f"{source.label} builds {size} envs at a time, so num_envs must be a multiple of {size}"
            raise BatchSizeError(f"{message}, not {self.share.total}", size)
        return TorchRLVectorAdapter([env, *(source.build() for _ in range(self.size // size - 1))])

    def describe(self) -> list[EnvMetadata]:
        env = self.adapter.env
        render = (None, {}) if is_torchrl(env) else (env.render_mode, snapshot(dict(env.metadata)))
        specs, modules = describe(env, self._first_result[1]), modules_of(env, self.share.sources[0])
        return [
            EnvMetadata(specs, modules, self._modes, render, self.adapter.warning, bool(normalizers(env)))
        ] * self.size

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        super().bind(layout, arrays)
        if self.resident is not None:
            self.watch([leaf for leaf in self.leaves if leaf.key == MASK])
        self.progress.begin(Call.RESET)
        self._begin({index: index for index in range(self.size)}, *self._first_result, self.size)

    def reseed(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        if not self.share.borrowed:  # built anew, since the builder is given a seed too
            self.build(seeds, attrs)
        self.reset(dict(enumerate(seeds)))

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        given: Any = list(seeds.values())
        if self.adapter.seeded_when_built and None not in given and not self.share.borrowed and given != self._seeds:
            self.build(given, self._attrs)
        self.progress.begin(Call.RESET if self.bound else Call.FIRST_RESET, next(iter(seeds)))
        self._seeds, merged = [], self.options(options).get("options")
        if len(seeds) == self.size:
            (observation, info), rows = self.adapter.reset(given, merged), {index: index for index in seeds}
        elif self.adapter.can_reset_finished_members or self.adapter.takes_reset_mask:
            observation, info, rows, _ = self.adapter.reset_members(seeds, merged)
        else:
            raise BadDataError("it is not known to reset some of its envs and not the others")
        self._add_infos(info, rows)
        if self.bound:
            self._begin(rows, observation, info, len(info["env_id"]) if self.adapter.seeded_when_built else self.size)
        else:
            self._first_result = copy.deepcopy((observation, info))

    def _begin(self, rows: Mapping[int, int], observation: Any, info: Mapping[str, Any], count: int) -> None:
        for leaf in self.leaves:
            self.arrays[leaf.key][list(rows)] = _rows(
                to_batch_form(leaf, pick_leaf(observation, leaf), (count,)), rows.values()
            )
        self._write_masks((), rows, observation, info)
        for index in rows:
            self.begin_episode(index)
        self.check_resets()

    def step(self, mode: AutoresetMode, actions: Arrays) -> None:
        self.progress.begin(Call.STEP)
        layout, own_mode = self.layout, self.adapter.autoreset_mode
        parts = (actions[leaf.key].copy() for leaf in layout.action)
        result = self.adapter.step(join_leaves(layout.specs.action_space, layout.action, parts))
        if len(result) != 5:
            raise BadDataError(f"it returned {len(result)} values, but gymnasium's step returns 5")
        observation, reward, self.terminated[:], self.truncated[:], info = result
        if (reward := as_numbers("reward", reward)).size != self.rewards.size:
            raise BadDataError(f"reward has shape {reward.shape}, but the specs say {self.rewards.shape}")
        self.rewards[...] = reward.reshape(self.rewards.shape)
        done: list[int] = (self.terminated | self.truncated).nonzero()[0].tolist()
        for leaf in self.leaves:
            self.arrays["next", *leaf.key][...] = to_batch_form(leaf, pick_leaf(observation, leaf), (self.size,))
        if self.has_mask:
            self._write_masks(("next",), {index: index for index in range(self.size)}, observation, info, done)
        elif info and MASK[0] in info:
            self.refuse_late_mask()
        if own_mode is SAME_STEP:
            finals = {index: self._write_final(index, info) for index in done}
        else:
            finals = {index: snapshot(unbatch(info, index)) if info else {} for index in done}
        for index in range(self.size) if self.picker else ():
            self.picker.add(index, finals[index] if index in finals else unbatch(info, index))  # type: ignore[union-attr]
        resets_now = mode is SAME_STEP and own_mode is not SAME_STEP and mode in self._modes
        if self.infos is not None:
            self._add_infos(info, {i: i for i in range(self.size) if not (resets_now and i in finals)})
            for index in finals if resets_now else ():
                final = {"final_obs": unbatch(observation, index), "final_info": finals[index]}
                add_info(self.infos, self.first + index, final)
        self.finish_step()
        for index in self.over.nonzero()[0].tolist():  # their step was spent on a reset
            self.begin_episode(index)
        for index, final in finals.items():
            self.end_episode(index, final)
            if own_mode is not SAME_STEP and not resets_now:
                self.await_reset(index)
        if done and own_mode is SAME_STEP:
            self._begin({index: index for index in done}, observation, info, self.size)
        elif done and resets_now:
            self.reset(dict.fromkeys(done))

    def _add_infos(self, info: Mapping[str, Any], rows: Mapping[int, int]) -> None:
        for index, row in rows.items() if self.infos is not None and info else ():
            add_info(self.infos, self.first + index, unbatch(info, row))  # type: ignore[arg-type]

    def _write_masks(
        self, prefix: Key, rows: Mapping[int, int], observation: Any, info: Any, done: Sequence[int] = ()
    ) -> None:
        if self.has_mask:
            source = observation if leaves_of(self.layout.specs).mask[0] == "observation" else info  # type: ignore[index]
            masks = {key: source[key] for key in (MASK[0], f"_{MASK[0]}") if key in source}
            for index, row in rows.items():
                self.progress.slots[ITEM] = index
                own = unbatch(masks, row)
                (self.masks.write_next if prefix else self.masks.write_current)(index, own, own, index in done)

    def _write_final(self, index: int, info: Mapping[str, Any]) -> dict[str, Any]:
        """Replace what belongs to the new episode with the old one's end, and return its info."""
        self.progress.slots[ITEM] = index
        observation, final = final_step_of(info, index)
        for leaf in self.leaves:
            self.arrays["next", *leaf.key][index] = to_batch_form(leaf, pick_leaf(observation, leaf))
        if self.has_mask:
            self.masks.write_next(index, observation, final, final=True)
        return dict(snapshot(final))

    def targets(self, indices: Sequence[int]) -> list[Any]:
        holders = [self.adapter.attribute_holder(index) for index in range(self.size)]
        for index in indices:
            members = [other for other in range(self.size) if holders[other] is holders[index]]
            if not set(members) <= set(indices):
                raise ValueError(
                    f"envs {self.first + members[0]} to {self.first + members[-1]} are one "
                    f"{type(self.adapter.env).__name__}, so indices must hold all of them or none"
                )
        return [holders[index] for index in indices]

    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        self.reseed(seeds, attrs)
        return dict.fromkeys(range(self.size), "a batched env cannot replay one episode")


def _rows(values: Any, rows: Iterable[int]) -> Any:
    return [values[row] for row in rows] if isinstance(values, tuple | list) else values[list(rows)]
