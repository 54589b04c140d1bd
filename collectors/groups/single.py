"""A group of ordinary envs, stepped one after another."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.utils.env_checker import data_equivalence

from ...specs.describe import check_kind, check_reset, describe, is_torchrl, modules_of
from ...specs.errors import BadDataError
from ...specs.leaves import MASK
from ...specs.source import EnvSource
from ..layout import Arrays, Ended, Layout
from ..seeds import Use, derive
from .convert import numbers_of, observation_writer, read_info, read_mask, split_actions
from .group import Description, Group, Operation, perform, set_attrs, snapshot
from .journal import Generators, Journal
from .progress import ENV, Call, Progress


def player_of(env: Any) -> Any:
    """The env behind gymnasium's `reset` and `step`."""
    if is_torchrl(env):
        from .torchrl_env import TorchRLEnv

        return TorchRLEnv(env)
    return env


class SingleEnvs(Group):
    def __init__(self, sources: Sequence[EnvSource], first: int, progress: Progress) -> None:
        super().__init__(sources, first, progress)
        self.playing = list(range(self.size))
        self.players: list[Any] = []

    def start(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> list[Description]:
        self.close()
        self.players, self._first_results, descriptions = [], [], []
        self._generators: list[Generators] = []
        self._seeds = list(seeds)  # each env's first
        self._episodes = [0] * self.size  # resets since that one
        self._origins: list[Any] = list(seeds)  # each episode's seed, or its generators' state at its start
        self._untouched = True
        self._attrs = attrs
        modules: dict[tuple[int, type], set[str]] = {}
        try:
            for index, source in enumerate(self.sources):
                self.progress.begin(Call.CONSTRUCTOR, index)
                self.envs.append(env := self.build(source, seeds[index]))
                self.players.append(self.adapt(env))
                self.progress.begin(Call.ATTRIBUTES, index)
                set_attrs(env, attrs[index])
            # No env is reset before all are built, since constructors can disturb shared state too.
            for index, (source, env) in enumerate(zip(self.sources, self.envs, strict=True)):
                self.progress.begin(Call.FIRST_RESET, index)
                observation, info = check_reset(self.players[index].reset(seed=seeds[index]))
                self._first_results.append((copy.deepcopy(observation), {MASK[0]: snapshot(info.get(MASK[0]))}))
                self._generators.append(Generators(env))
                if (kind := (id(source), type(env))) not in modules:
                    modules[kind] = modules_of(env, source)
                descriptions.append(Description(describe(env, info), modules[kind]))
        except Exception as error:
            raise self.fault(error) from None
        return descriptions

    def build(self, source: EnvSource, seed: int) -> Any:
        env = source.build()
        check_kind(env, batched=False)
        return env

    def adapt(self, env: Any) -> Any:
        return player_of(env)

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        super().bind(layout, arrays)
        self._write = observation_writer(self.leaves, [arrays[leaf.key] for leaf in self.leaves])
        self._write_next = observation_writer(self.leaves, [arrays["next", *leaf.key] for leaf in self.leaves])
        # Writing to a memoryview is the cheapest way to both check and store a number.
        self._scalars: Any = self.rewards[:, 0].data if self.rewards.shape[1] == 1 else None
        self._journal = Journal(layout, arrays, self.size)
        try:
            for index, result in enumerate(self._first_results):
                self.progress.begin(Call.RESET, index)
                for name, value in self._attrs[index].items():
                    self._journal.note(index, 0, Operation(name, (value,), None))
                self._begin(index, *result)
            self.check_resets()
        except Exception as error:
            raise self.fault(error) from None
        self._first_results = []

    def step(self) -> list[Ended]:
        self._untouched = False
        self._journal.record(self.clock, self.began)
        actions = split_actions(self.layout, self.arrays, self.size)
        self.progress.begin(Call.STEP)
        slots, players, write, scalars = self.progress.slots, self.players, self._write_next, self._scalars
        extras = self.has_mask or self.infos
        finished = []
        try:
            for index in self.playing:
                slots[ENV] = index
                result = players[index].step(actions[index])
                try:
                    observation, reward, terminated, truncated, info = result
                    scalars[index] = reward
                except (TypeError, ValueError):
                    observation, terminated, truncated, info = self._unusual(index, result)
                write(index, observation)  # at once: envs reuse arrays, even between instances
                if terminated or truncated:
                    finished.append((index, bool(terminated), bool(truncated), snapshot(dict(info)) if info else {}))
                if extras:
                    self._write_extras(index, observation, info, bool(terminated or truncated))
            self.finish_step()
            for flags in (self.terminated, self.truncated, self.is_init):
                flags.fill(False)
            return self._turn_over(finished) if finished else []
        except Exception as error:
            raise self.fault(error) from None

    def _unusual(self, index: int, result: Any) -> tuple[Any, Any, Any, Any]:
        """Store a reward that is not a plain number, or say what is wrong with the step's result."""
        if not isinstance(result, Sequence) or len(result) != 5:
            got = f"{len(result)} values" if isinstance(result, Sequence) else f"a {type(result).__name__}"
            raise BadDataError(
                f"it returned {got}, but gymnasium's step returns 5: observation, reward, terminated, "
                "truncated and info"
            )
        reward = numbers_of("reward", result[1])
        if reward.size != self.rewards.shape[1]:
            mend = "a wrapper that makes it one number must set its own reward_space to None"
            raise BadDataError(
                f"reward has shape {reward.shape}, but the specs say {self.rewards.shape[1:]} "
                f"({mend if reward.size == 1 else 'a vector reward needs a reward_space of its shape'})"
            )
        self.rewards[index] = reward.ravel()
        return result[0], result[2], result[3], result[4]

    def _write_extras(self, index: int, observation: Any, info: Mapping[str, Any], final: bool) -> None:
        if self.has_mask:
            self.arrays["next", *MASK][index] = read_mask(self.layout, observation, info, final)
        for key, target in self.infos:
            target[index] = read_info(info, key)

    def _turn_over(self, finished: Sequence[tuple[int, bool, bool, dict[str, Any]]]) -> list[Ended]:
        ended = []
        for index, terminated, truncated, info in finished:
            self.terminated[index], self.truncated[index] = terminated, truncated
            origin = self._origins[index]
            ended.append(self.end_episode(index, info, origin if isinstance(origin, int) else None))
            self.next_episode(index)
        self.check_resets()
        return ended

    def next_episode(self, index: int) -> None:
        self._episodes[index] += 1
        seeded = self.sources[index].recipe.seed_each_episode
        self.reset(index, derive(self._seeds[index], Use.EPISODE, self._episodes[index]) if seeded else None)

    def reset(self, index: int, seed: int | None) -> None:
        self.progress.begin(Call.RESET, index)
        self._origins[index] = self._generators[index].state() if seed is None else seed
        player = self.players[index]
        self._begin(index, *check_reset(player.reset() if seed is None else player.reset(seed=seed)))

    def _begin(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        self._show(index, observation, info)
        self.begin_episode(index)
        self._journal.settle(index)

    def _show(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        self._write(index, observation)
        if self.has_mask:
            self.arrays[MASK][index] = read_mask(self.layout, observation, info, final=False)

    def reseed(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        try:
            for index, seed in enumerate(seeds):
                self._reseed(index, seed)
            self.check_resets()
        except Exception as error:
            raise self.fault(error) from None

    def _reseed(self, index: int, seed: int) -> None:
        self._seeds[index], self._episodes[index], self._untouched = seed, 0, False
        self.reset(index, seed)

    def targets(self, indices: Sequence[int]) -> list[Any]:
        return [self.envs[index] for index in indices]

    def note(self, index: int, operation: Operation) -> None:
        self._untouched = False
        self._journal.note(index, self.clock - self.began[index], operation)

    def save(self) -> list[dict[str, Any]]:
        saved: list[dict[str, Any]] = []
        for index, began in enumerate(self.began):
            steps = self.clock - began
            if steps > self._journal.limit:
                saved.append({"lost": f"its episode had passed the limit of {self._journal.limit} steps"})
                continue
            saved.append(
                {
                    "seed": self._seeds[index],
                    "episodes": self._episodes[index],
                    "origin": self._origins[index],
                    "steps": steps,
                    "actions": self._journal.actions(index, began, self.clock),
                    "operations": self._journal.operations(index),
                    "outcome": self._outcome(index),
                }
            )
        return saved

    def _outcome(self, index: int) -> dict[str, Any]:
        """What a replay must arrive at."""
        seen = {leaf.name: self.arrays[leaf.key][index : index + 1].copy() for leaf in self.layout.observation}
        return seen | {"return": self.returns[index].copy(), "random generator": self._generators[index].state()}

    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        if not self._untouched:  # a used env may remember things that no reset clears
            self.start([state.get("seed", seed) for state, seed in zip(saved, seeds, strict=True)], [{}] * self.size)
            self.bind(self.layout, self.arrays)
        lost = {}
        try:
            for index, state in enumerate(saved):
                try:
                    reason = state.get("lost") or self._replay(index, state)
                except Exception as error:  # the recorded actions may be illegal in an env that has drifted
                    reason = f"replaying its episode raised {error!r}"
                if reason:
                    lost[self.first + index] = reason
                    set_attrs(self.envs[index], attrs[index])
                    changes = [(-1, (name, (value,), None)) for name, value in attrs[index].items()]
                    self._journal.set_operations(index, state.get("operations", changes))
                    self._reseed(index, seeds[index])
            self.check_resets()
        except Exception as error:
            raise self.fault(error) from None
        self._untouched = False
        return lost

    def _replay(self, index: int, state: dict[str, Any]) -> str | None:
        """Return the reason if the env does not arrive where it was."""
        env, origin, steps = self.envs[index], state["origin"], state["steps"]
        operations = defaultdict(list)
        for step, operation in state["operations"]:
            operations[step].append(Operation(*operation))
        if self._seeds[index] != state["seed"]:
            self._reseed(index, state["seed"])
        for operation in operations[-1]:
            perform(env, operation)
        if isinstance(origin, dict):
            self._generators[index].restore(origin)
        if state["episodes"] or operations[-1]:
            self.reset(index, origin if isinstance(origin, int) else None)
        actions = split_actions(self.layout, state["actions"], steps)
        for step in range(steps + 1):
            self.progress.begin(Call.STEP, index)
            for operation in operations.get(step, ()):
                perform(env, operation)
            if step < steps:
                observation, terminated, truncated, info = self._unusual(index, self.players[index].step(actions[step]))
                if terminated or truncated:
                    return f"its episode ended at step {step + 1} of the replay, and not before the save"
                self._show(index, observation, info)
                self.returns[index] += self.rewards[index]
        for name, value in self._outcome(index).items():
            if not data_equivalence(value, state["outcome"][name], exact=True):
                return f"replaying its episode gave another {name}"
        self._episodes[index], self.began[index] = state["episodes"], self.clock - steps
        self.is_init[index] = steps == 0
        self._journal.rewrite(index, self.began[index], state["actions"])
        self._journal.set_operations(index, state["operations"])
        return None
