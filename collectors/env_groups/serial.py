"""The `EnvGroup` of ordinary envs, which it steps one after another."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from ...common.transform_statistics import normalizers
from ...specs.describe import describe
from ...specs.leaves import MASK_NAME
from ...specs.live_envs import check_kind, is_pettingzoo
from ...specs.versions import modules_of
from ..adapters.selection import adapt_env
from ..batches.actions import split_actions
from ..batches.copying import snapshot
from ..batches.layout import Arrays, Layout
from ..processes.heartbeat import Heartbeat
from .attributes import set_attrs
from .group import AttrsByEnv, close_all
from .phases import Phase
from .protocol import NEXT_STEP, SAME_STEP, EnvMetadata
from .report import EpisodeStart, Reporter
from .restoring import play_saved_episode
from .saved_envs import SavedEnv
from .seeded_env import SeededEnv
from .shard import BuiltEnv, EnvShard
from .space_generators import SpaceGenerators, space_generators_of
from .step_writer import StepWriter


class _ResetResult(NamedTuple):
    observation: Any
    info: Mapping[str, Any]


class _FinalStep(NamedTuple):
    row: int
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class SerialEnvGroup:
    """`first_env` is the first row's env, if it has been built already."""

    def __init__(self, shard: EnvShard, heartbeat: Heartbeat, reporter: Reporter, first_env: Any = None) -> None:
        self._shard = shard
        self._heartbeat = heartbeat
        self._item_slot = heartbeat.item_slot()
        self._reporter = reporter
        self._first_env = first_env
        self._envs: list[SeededEnv] = []
        self._space_generators: SpaceGenerators = {}  # Of the batch's first env, if this group has that.
        self._writer: StepWriter | None = None
        self._first_resets: dict[int, _ResetResult] = {}  # Kept until there is a writer.
        self._used = False  # Whether the envs have had more done to them than their first reset.

    def build(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        self.close()
        self._writer = None
        self._first_resets = {}
        self._used = False
        for row, source in enumerate(self._shard.sources):
            self._heartbeat.begin(Phase.CONSTRUCTOR, row)
            built = self._build_env(row, seeds[row])
            self._envs.append(SeededEnv(source, built, seeds[row]))
            if self._shard.start_index + row == 0:
                self._space_generators = space_generators_of(built.env)
            self._heartbeat.begin(Phase.ATTRIBUTES, row)
            set_attrs(built.env, attrs[row])

    def _build_env(self, row: int, seed: int) -> BuiltEnv:
        source = self._shard.sources[row]
        if self._shard.build_env is not None:
            return self._shard.build_env(source, seed)
        env = source.build() if self._first_env is None else self._first_env
        self._first_env = None
        check_kind(env, batched=False)
        return BuiltEnv(env, adapt_env(env))

    def describe(self) -> list[EnvMetadata]:
        described = []
        modules_by_kind: dict[tuple[int, type], set[str]] = {}  # They are slow to find.
        for row, seeded in enumerate(self._envs):
            self._heartbeat.begin(Phase.FIRST_RESET, row)
            env = seeded.env
            kind = (id(seeded.source), type(env))
            if kind not in modules_by_kind:
                modules_by_kind[kind] = modules_of(env, seeded.source)
            first_info = self._first_resets[row].info if row in self._first_resets else None
            metadata = EnvMetadata(
                describe(env, first_info),
                modules_by_kind[kind],
                has_statistics=bool(normalizers(env)),
                shares_nothing=getattr(env, "__dict__", {}).get("shares_nothing", False),
            )
            if row == 0:
                metadata = metadata._replace(space_generators=self._space_generators)
            if row == 0 and (isinstance(env, gym.Env) or is_pettingzoo(env)):
                gym_metadata = snapshot(dict(getattr(env, "metadata", {})))
                metadata = metadata._replace(render_mode=getattr(env, "render_mode", None), gym_metadata=gym_metadata)
            described.append(metadata)
        return described

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        writer = StepWriter(layout, arrays, layout.env_observation, self._shard.start_index, self._heartbeat)
        for row, (observation, info) in self._first_resets.items():
            self._heartbeat.begin(Phase.RESET, row)
            writer.write_reset(row, observation, info)
        writer.check_resets()
        self._writer = writer
        self._first_resets = {}

    def step(self, mode: AutoresetMode, actions: Arrays) -> None:
        writer = self._writer
        assert writer is not None
        self._used = True
        # An env whose episode has ended does not step. In next-step mode it is reset instead.
        waiting_rows = [] if mode is SAME_STEP else writer.rows_needing_reset()
        rows = list(range(len(self._envs)))
        for row in reversed(waiting_rows):
            del rows[row]
            writer.rewards[row] = 0

        final_steps = self._step_envs(rows, split_actions(writer.layout, actions), writer, mode)
        writer.end_step()
        if not final_steps and not waiting_rows:
            return
        finished_rows = []
        for row, terminated, truncated, info in final_steps:
            episode = writer.end_episode(row, terminated, truncated, info, self._envs[row].episode_seed)
            self._reporter.add_finished(episode)
            finished_rows.append(row)

        if mode is SAME_STEP:
            self.reset(dict.fromkeys(finished_rows))
        elif mode is NEXT_STEP:
            writer.await_reset(finished_rows)
            self.reset(dict.fromkeys(waiting_rows))
        else:
            writer.await_reset(finished_rows + waiting_rows)

    def _step_envs(
        self, rows: Sequence[int], actions: Sequence[Any], writer: StepWriter, mode: AutoresetMode
    ) -> list[_FinalStep]:
        """This loop is most of what rollspec adds to a cheap env, so all that it needs is looked up beforehand."""
        envs = self._envs
        item_slot = self._item_slot
        next_vectors = writer.next_vectors
        reward_scalars = writer.reward_scalars
        always_needs_info = writer.masks.has_mask or self._reporter.picker is not None
        wants_infos = self._reporter.wants_infos

        final_steps = []
        self._heartbeat.begin(Phase.STEP)
        for row in rows:
            item_slot[0] = row
            result = envs[row].adapter.step(actions[row])
            try:
                observation, reward, terminated, truncated, info = result
                reward_scalars[row] = reward
            except (TypeError, ValueError):
                observation, reward, terminated, truncated, info = writer.write_any_reward(row, result)
            # It is written at once, since envs reuse their arrays, even between instances.
            if next_vectors is None:
                writer.write_next(row, observation)
            else:
                try:
                    next_vectors[row][:] = observation
                except (TypeError, ValueError):
                    writer.write_next(row, observation)
            if terminated or truncated:
                final_info = snapshot(dict(info)) if info else {}
                final_steps.append(_FinalStep(row, bool(terminated), bool(truncated), final_info))
                if always_needs_info or wants_infos or info:
                    self._use_info(row, observation, info, writer, mode, final=True)
            elif always_needs_info or (info and (wants_infos or MASK_NAME in info)):
                self._use_info(row, observation, info, writer, mode, final=False)
        return final_steps

    def _use_info(
        self, row: int, observation: Any, info: Any, writer: StepWriter, mode: AutoresetMode, final: bool
    ) -> None:
        reporter = self._reporter
        if writer.masks.has_mask:
            writer.masks.write_next(row, observation, info, final)
        elif info and MASK_NAME in info and not reporter.passes_mask_on:
            writer.masks.refuse_unknown_mask(info)
        if reporter.picker is not None:
            reporter.picker.add(row, info)
        if reporter.wants_infos:
            if final and mode is SAME_STEP:
                info = {"final_obs": observation, "final_info": info}
            reporter.add_info(row, info)

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        writer = self._writer
        for row, seed in seeds.items():
            self._heartbeat.begin(Phase.FIRST_RESET if writer is None else Phase.RESET, row)
            env = self._envs[row]
            observation, info = env.reset(seed, self._shard.options_for_reset(options))
            self._reporter.add_start(EpisodeStart(row, env.seed, env.num_resets, env.origin, options))
            if info:
                self._reporter.add_info(row, info)
            if writer is None:
                self._keep_first_reset(row, observation, info)
            else:
                self._used = True
                writer.write_reset(row, observation, info)
        if writer is not None and seeds:
            writer.check_resets()

    def _keep_first_reset(self, row: int, observation: Any, info: Mapping[str, Any]) -> None:
        env = self._envs[row]
        env.find_generators()
        # Only masks are needed of the info. A PettingZoo env has one under each agent.
        kept_info = dict(info) if is_pettingzoo(env.env) else {MASK_NAME: info.get(MASK_NAME)}
        self._first_resets[row] = _ResetResult(copy.deepcopy(observation), snapshot(kept_info))

    def reseed(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        self.reset(dict(enumerate(seeds)))

    def attribute_holders(self, rows: Sequence[int]) -> list[Any]:
        self._used = True
        return [self._envs[row].env for row in rows]

    def generator_states(self) -> list[Any]:
        return [env.generators.get_state() for env in self._envs]

    def restore(self, saved: list[SavedEnv], seeds: Sequence[int], attrs: AttrsByEnv) -> dict[int, str]:
        # An env that has been used may remember things that no reset clears.
        if self._used:
            self._rebuild([entry.get("seed", seed) for entry, seed in zip(saved, seeds, strict=True)])
        assert self._writer is not None
        self._used = True

        lost = {}
        for row, entry in enumerate(saved):
            reason = play_saved_episode(entry, self._envs[row], row, self._shard, self._writer, self._heartbeat)
            if reason is not None:
                lost[row] = reason
        self._reporter.add_restored(saved)

        for row in lost:
            set_attrs(self._envs[row].env, attrs[row])
        self.reset({row: seeds[row] for row in lost})
        return lost

    def _rebuild(self, seeds: Sequence[int]) -> None:
        writer = self._writer
        assert writer is not None
        self.build(seeds, [{}] * len(seeds))
        self.reset(dict(enumerate(seeds)))
        self.bind(writer.layout, writer.arrays)

    def close(self) -> None:
        envs = self._envs
        self._envs = []
        if not self._shard.borrowed:
            close_all(seeded.env for seeded in envs)
