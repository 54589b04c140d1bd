"""A group of ordinary envs, stepped one after another."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from ...common.seeds import SeedPurpose, derive_seed
from ...common.transform_statistics import normalizers
from ...specs import EnvSource
from ...specs.describe import describe
from ...specs.errors import BadDataError
from ...specs.leaves import MASK
from ...specs.live_envs import check_kind, check_reset, is_pettingzoo, is_torchrl
from ...specs.versions import modules_of
from ..adapters.selection import adapt_env
from ..batches.actions import split_actions
from ..batches.copying import snapshot
from ..batches.layout import RETURNS, Arrays, Layout
from ..batches.observations import as_numbers, observation_writer
from ..processes.heartbeat import ITEM, Heartbeat
from .attributes import EnvCommand, perform, set_attrs
from .env_generators import Generators
from .group import NEXT_STEP, SAME_STEP, Call, EnvMetadata, Group
from .infos import add_info
from .shard import EnvShard


class IsBatched(BaseException):
    """The function has built a batched TorchRL env, which needs another kind of group."""


class SerialEnvGroup(Group):
    def __init__(self, share: EnvShard, progress: Heartbeat) -> None:
        super().__init__(share, progress)
        self.players: list[Any] = []

    def build(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        self.close()
        self.players, self.bound, self._touched = [], False, False
        self._first_results: dict[int, tuple[Any, Any]] = {}
        self._generators: dict[int, Generators] = {}
        self._seeds = list(seeds)  # each env's last given one
        self._episodes = [0] * self.size  # resets since that one
        self._origins: list[Any] = list(seeds)  # each episode's seed, or its generators' state at its start
        for index, source in enumerate(self.share.sources):
            self.progress.begin(Call.CONSTRUCTOR, index)
            self.envs.append(env := self.build_env(source, seeds[index]))
            self.players.append(self.adapt(env))
            self.progress.begin(Call.ATTRIBUTES, index)
            set_attrs(env, attrs[index])

    def build_env(self, source: EnvSource, seed: int) -> Any:
        env = source.build()
        if is_torchrl(env) and env.batch_size and not self.envs:
            raise IsBatched(env)
        check_kind(env, batched=False)
        return env

    def adapt(self, env: Any) -> Any:
        return adapt_env(env)

    def describe(self) -> list[EnvMetadata]:
        descriptions: list[EnvMetadata] = []
        modules: dict[tuple[int, type], set[str]] = {}
        for index, (source, env) in enumerate(zip(self.share.sources, self.envs, strict=True)):
            self.progress.begin(Call.FIRST_RESET, index)
            if (kind := (id(source), type(env))) not in modules:
                modules[kind] = modules_of(env, source)
            specs = describe(env, self._first_results.get(index, (None, None))[1])
            descriptions.append(
                EnvMetadata(
                    specs,
                    modules[kind],
                    has_statistics=bool(normalizers(env)),
                    shares_nothing=getattr(env, "__dict__", {}).get("shares_nothing", False),
                )
            )
        if isinstance(env := self.envs[0], gym.Env) or is_pettingzoo(env):
            render = getattr(env, "render_mode", None), snapshot(dict(getattr(env, "metadata", {})))
            descriptions[0] = descriptions[0]._replace(render=render)
        return descriptions

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        super().bind(layout, arrays)
        self._write = observation_writer(self.leaves, [arrays[leaf.key] for leaf in self.leaves])
        self._write_next = observation_writer(self.leaves, [arrays["next", *leaf.key] for leaf in self.leaves])
        # Writing to a memoryview is the cheapest way to both check and store a number.
        self._scalars: Any = self.rewards[:, 0].data if self.rewards.shape[1] == 1 else None
        for index, result in self._first_results.items():
            self.progress.begin(Call.RESET, index)
            self._show(index, *result)
            self.begin_episode(index)
        self.check_resets()
        self._first_results = {}

    def step(self, mode: AutoresetMode, actions: Arrays) -> None:
        self._touched = True
        each = split_actions(self.layout, actions)
        self.progress.begin(Call.STEP)
        slots, players, write, scalars = self.progress.slots, self.players, self._write_next, self._scalars
        extras, infos = self.has_mask or self.picker, self.infos is not None
        waiting = [] if mode is SAME_STEP else self.over.nonzero()[0].tolist()
        finished = []
        for index in np.flatnonzero(~self.over).tolist() if waiting else range(self.size):
            slots[ITEM] = index
            result = players[index].step(each[index])
            try:
                observation, reward, terminated, truncated, info = result
                scalars[index] = reward
            except (TypeError, ValueError):
                observation, terminated, truncated, info = self._unusual(index, result)
            write(index, observation)  # at once: envs reuse arrays, even between instances
            if terminated or truncated:
                finished.append((index, bool(terminated), bool(truncated), snapshot(dict(info)) if info else {}))
            if extras or (infos and (info or terminated or truncated)) or (info and "action_mask" in info):
                self._write_extras(index, observation, info, bool(terminated or truncated), mode)
        if waiting:
            self.rewards[waiting] = 0
        self.finish_step()
        self.terminated.fill(False)
        self.truncated.fill(False)
        for index, terminated, truncated, info in finished:
            self.terminated[index], self.truncated[index] = terminated, truncated
            origin = self._origins[index]
            self.end_episode(index, info, origin if isinstance(origin, int) else None)
        if mode is SAME_STEP:
            due = [index for index, *_ in finished]
        else:
            for index in (*waiting, *(index for index, *_ in finished)):
                self.await_reset(index)
            due = waiting if mode is NEXT_STEP else []
        if due:
            self.reset(dict.fromkeys(due))

    def _unusual(self, index: int, result: Any) -> tuple[Any, Any, Any, Any]:
        """Store a reward that is not a plain number, or say what is wrong with the step's result."""
        if not isinstance(result, Sequence) or len(result) != 5:
            got = f"{len(result)} values" if isinstance(result, Sequence) else f"a {type(result).__name__}"
            raise BadDataError(
                f"it returned {got}, but gymnasium's step returns 5: observation, reward, terminated, "
                "truncated and info"
            )
        reward = as_numbers("reward", result[1])
        if reward.size != self.rewards.shape[1]:
            mend = "a wrapper that makes it one number must set its own reward_space to None"
            raise BadDataError(
                f"reward has shape {reward.shape}, but the specs say {self.rewards.shape[1:]} "
                f"({mend if reward.size == 1 else 'a vector reward needs a reward_space of its shape'})"
            )
        self.rewards[index] = reward.ravel()
        return result[0], result[2], result[3], result[4]

    def _write_extras(self, index: int, observation: Any, info: Any, final: bool, mode: AutoresetMode) -> None:
        if self.has_mask:
            self.masks.write_next(index, observation, info, final)
        elif info and info.get(MASK[0]) is not None:
            self.refuse_late_mask()
        if self.picker:
            self.picker.add(index, info)
        if self.infos is not None:
            if final and mode is SAME_STEP:
                info = {"final_obs": observation, "final_info": info}
            add_info(self.infos, self.first + index, info)

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        for index, seed in seeds.items():
            if seed is not None:
                self._seeds[index], self._episodes[index] = seed, 0
            else:
                self._episodes[index] += 1
                if self.share.sources[index].recipe.seed_each_episode:
                    seed = derive_seed(self._seeds[index], SeedPurpose.EPISODE, self._episodes[index])
            self._reset(index, seed, options)
            self.begun.append((index, self._seeds[index], self._episodes[index], self._origins[index], options))
        if self.bound:
            self.check_resets()

    def _reset(self, index: int, seed: int | None, options: Mapping[str, Any] | None) -> None:
        self.progress.begin(Call.RESET if self.bound else Call.FIRST_RESET, index)
        env, keywords = self.envs[index], self.options(options)
        if seed is None and index not in self._generators:
            getattr(env, "np_random", None)  # which a gymnasium env makes when it is first read
            self._generators[index] = Generators(env)
        self._origins[index] = self._generators[index].state() if seed is None else seed
        if seed is not None:
            keywords["seed"] = seed
        observation, info = check_reset(self.players[index].reset(**keywords))
        if self.infos is not None:
            add_info(self.infos, self.first + index, info)
        if self.bound:
            self._touched = True
            self._show(index, observation, info)
            self.begin_episode(index)
        else:
            kept = dict(info) if is_pettingzoo(env) else {MASK[0]: info.get(MASK[0])}
            self._first_results[index] = copy.deepcopy(observation), snapshot(kept)
            self._generators[index] = Generators(env)

    def _show(self, index: int, observation: Any, info: Mapping[str, Any], final: bool = False) -> None:
        self._write(index, observation)
        if self.has_mask:
            self.masks.write_current(index, observation, info, final)

    def targets(self, indices: Sequence[int]) -> list[Any]:
        self._touched = True
        return [self.envs[index] for index in indices]

    def generators(self) -> list[Any]:
        return [self._generators[index].state() for index in range(self.size)]

    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        if self._touched:  # a used env may remember things that no reset clears
            first_seeds = [entry.get("seed", seed) for entry, seed in zip(saved, seeds, strict=True)]
            self.build(first_seeds, [{}] * self.size)
            self.reset(dict(enumerate(first_seeds)))
            self.bind(self.layout, self.arrays)
        lost = {}
        for index, entry in enumerate(saved):
            try:
                reason = entry.get("lost") or self._replay(index, entry)
            except Exception as error:  # the recorded actions may be illegal in an env that has drifted
                reason = f"replaying its episode raised {error!r}"
            if reason:
                lost[index] = reason
        self.begun, self._touched = [], True
        for index in lost:
            set_attrs(self.envs[index], attrs[index])
        self.reset({index: seeds[index] for index in lost})
        return lost

    def _replay(self, index: int, entry: dict[str, Any]) -> str | None:
        """Return the reason if the env does not arrive where it was."""
        env, origin, steps, over = self.envs[index], entry["origin"], entry["steps"], entry.get("over", False)
        operations = defaultdict(list)
        for step, operation in entry["operations"]:
            operations[step].append(EnvCommand(*operation))
        if self._seeds[index] != entry["seed"]:
            self.reset({index: entry["seed"]})
        for operation in operations[-1]:
            perform(env, operation)
        if isinstance(origin, dict):
            self._generators[index].restore(origin)
        if entry["episodes"] or operations[-1] or entry.get("options") is not None:
            self._reset(index, origin if isinstance(origin, int) else None, entry.get("options"))
        actions = split_actions(self.layout, entry["actions"])
        for step in range(steps + 1):
            self.progress.begin(Call.STEP, index)
            for operation in operations.get(step, ()):
                perform(env, operation)
            if step < steps:
                observation, terminated, truncated, info = self._unusual(index, self.players[index].step(actions[step]))
                if (final := bool(terminated or truncated)) != (over and step == steps - 1):
                    return f"replaying its episode gave another end, at step {step + 1}"
                self._show(index, observation, info, final)
                self.returns[index] += self.rewards[index]
        if over:
            self.await_reset(index)
        found = outcome(self.layout, self.arrays, index) | {"random generator": self._generators[index].state()}
        for name, value in entry["outcome"].items():
            if not data_equivalence(found[name], value, exact=True):
                return f"replaying its episode gave another {name}"
        self._episodes[index], self.began[index] = entry["episodes"], self.clock - steps
        self.is_init[index] = steps == 0
        return None


def outcome(layout: Layout, arrays: Arrays, index: int) -> dict[str, Any]:
    seen = {leaf.name: arrays[leaf.key][index : index + 1].astype(leaf.dtype) for leaf in layout.observation}
    return seen | {"return": arrays[RETURNS][index].copy()}
