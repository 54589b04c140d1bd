"""A record of each env's current episode: how it began, its actions, and the commands between its steps.

That is what it takes to play the episode again in another env. The journal is kept outside the process that steps the
envs, so that it outlives a worker that dies.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from ..batches.layout import NEEDS_RESET, Arrays, Layout
from ..env_groups.attributes import EnvCommand
from ..env_groups.batched import CANNOT_RESTORE
from ..env_groups.report import EnvReport, EpisodeStart
from ..env_groups.saved_envs import BEFORE_RESET, SavedEnv, TimedCommand, commands_of, outcome_of

MAX_STEPS = 30_000  # Of one episode. An Atari episode has at most 27,000.
MAX_ACTION_BYTES = 4 * 2**20  # Of one episode.
MAX_CALLS = 1000  # From before the current episode. It holds for each method, so polling one does not push out another.
MAX_COMMAND_BYTES = 16 * 2**20  # Of the arguments that are kept for one env, apart from each attribute's last value.
_TRIM_EVERY = 256  # Steps.


class _Actions(NamedTuple):
    """All envs' actions in consecutive steps, as `[steps, envs, ...]`."""

    first_step: int  # By the journal's clock.
    arrays: Arrays


@dataclasses.dataclass(slots=True)
class _EnvHistory:
    """One env's part of the journal.

    Attributes:
        first_step: The journal's clock when the episode began, or when it was restored.
        start: None for a member of a batched env, whose episodes cannot be played again.
        restored_actions: The episode's actions from before it was restored.
        earlier_commands: What still matters of those from before the episode.
        commands: Those of the episode.
        command_bytes: The size of both together.
        episode_is_incomplete: Some of the episode's commands have been dropped, for their size or their number.
        calls_are_incomplete: Some calls have been dropped for their size. They may matter to any later episode.
    """

    first_step: int = 0
    start: EpisodeStart | None = None
    restored_actions: Arrays = dataclasses.field(default_factory=dict)
    earlier_commands: list[EnvCommand] = dataclasses.field(default_factory=list)
    commands: list[TimedCommand] = dataclasses.field(default_factory=list)
    command_bytes: int = 0
    episode_is_incomplete: bool = False
    calls_are_incomplete: bool = False

    def num_steps(self, clock: int) -> int:
        restored_steps = len(next(iter(self.restored_actions.values()), ()))
        return restored_steps + clock - self.first_step

    def begin(self, start: EpisodeStart, clock: int) -> None:
        self.first_step = clock
        self.start = start
        self.restored_actions = {}
        self.episode_is_incomplete = False
        if self.commands:
            self.retire_commands()

    def add_command(self, timed: TimedCommand) -> None:
        if timed.step == BEFORE_RESET:
            self.earlier_commands.append(timed.command)
        else:
            self.commands.append(timed)
        self.command_bytes += timed.command.nbytes
        if self.command_bytes > MAX_COMMAND_BYTES and self._droppable_bytes() > MAX_COMMAND_BYTES:
            self._drop_large_commands()

    def _all_commands(self) -> list[EnvCommand]:
        return self.earlier_commands + [timed.command for timed in self.commands]

    def _droppable_bytes(self) -> int:
        last_values = {command.name: command.nbytes for command in self._all_commands() if command.is_set}
        return self.command_bytes - sum(last_values.values())

    def _drop_large_commands(self) -> None:
        """An attribute's earlier values go first, which costs only this episode. Then the calls do."""
        self.retire_commands()
        self.episode_is_incomplete = True
        if self._droppable_bytes() > MAX_COMMAND_BYTES:
            self.earlier_commands = [command for command in self.earlier_commands if command.is_set]
            self.command_bytes = sum(command.nbytes for command in self.earlier_commands)
            self.calls_are_incomplete = True

    def drop_oldest_command(self) -> None:
        self.command_bytes -= self.commands.pop(0).command.nbytes
        self.episode_is_incomplete = True

    def retire_commands(self) -> None:
        """Move the episode's commands before its reset, keeping each attribute's last value and the latest calls."""
        counts: Counter[tuple[str, bool]] = Counter()
        kept = []
        for command in reversed(self._all_commands()):
            kind = (command.name, command.is_set)
            counts[kind] += 1
            if counts[kind] <= (1 if command.is_set else MAX_CALLS):
                kept.append(command)
        self.earlier_commands = kept[::-1]
        self.commands = []
        self.command_bytes = sum(command.nbytes for command in kept)


class JournalChanges(NamedTuple):
    """What a copy of a journal lacks."""

    clock: int
    max_steps: int
    actions: _Actions | None
    histories: dict[int, _EnvHistory]


class Journal:
    """The record of one worker's envs. Its memory is bounded, and an episode past a bound is given up for lost."""

    def __init__(self, num_envs: int) -> None:
        self._clock = 0  # How many steps the envs have taken.
        self._max_steps = MAX_STEPS
        self._histories = [_EnvHistory() for _ in range(num_envs)]
        self._actions: deque[_Actions] = deque()  # They go back to the start of the oldest episode.
        self._latest_actions: list[Arrays] = []  # Those of each step since the last of `_actions`.
        # These two are for a copy in another process.
        self._copied_until: int | None = None
        self._changed_rows = set(range(num_envs))

    def fit_limit_to(self, layout: Layout) -> None:
        """Large actions allow fewer steps."""
        action_bytes = sum(layout.step[leaf.key].nbytes for leaf in layout.action)
        self._max_steps = max(1, min(MAX_STEPS, MAX_ACTION_BYTES // max(action_bytes, 1)))

    @property
    def keeps_actions(self) -> bool:
        """A batched env's actions would be of no use, since its episodes cannot be played again."""
        return self._histories[0].start is not None

    def add_step(self, actions: Arrays) -> None:
        """Call this before `add_report`, since the episodes that a step has begun come after its actions."""
        self._latest_actions.append({key: value.copy() for key, value in actions.items()})
        self._clock += 1
        if self._clock % _TRIM_EVERY == 0 or self._max_steps < _TRIM_EVERY:
            self._trim()

    def _stack_latest_actions(self) -> None:
        steps = self._latest_actions
        if steps:
            arrays = {key: np.array([step[key] for step in steps]) for key in steps[0]}
            self._actions.append(_Actions(self._clock - len(steps), arrays))
            self._latest_actions = []

    def _trim(self) -> None:
        """Drop the actions that neither an episode nor the copy still needs."""
        self._stack_latest_actions()
        needed = [history.first_step for history in self._histories if not self._is_too_long(history)]
        if self._copied_until is not None:
            needed.append(self._copied_until)
        oldest_needed = min(needed, default=self._clock)
        while len(self._actions) > 1 and self._actions[1].first_step <= oldest_needed:
            self._actions.popleft()

    def _is_too_long(self, history: _EnvHistory) -> bool:
        return history.num_steps(self._clock) > self._max_steps

    def add_report(self, report: EnvReport) -> None:
        for row, saved in enumerate(report.restored):
            self._load(row, saved)
        for row, command in report.commands:
            self._add_command(row, command)
        for start in report.started:
            self._histories[start.row].begin(start, self._clock)
            self._changed_rows.add(start.row)

    def _add_command(self, row: int, command: EnvCommand) -> None:
        history = self._histories[row]
        history.add_command(TimedCommand(history.num_steps(self._clock), command))
        self._changed_rows.add(row)
        if self._is_too_long(history):
            # The episode cannot be played again, so it no longer matters at which step a command came.
            history.retire_commands()
        elif len(history.commands) > self._max_steps:
            history.drop_oldest_command()

    def _load(self, row: int, saved: SavedEnv) -> None:
        history = _EnvHistory(self._clock)
        for timed in commands_of(saved):
            history.add_command(timed)
        if "lost" not in saved:
            history.start = EpisodeStart(row, saved["seed"], saved["episodes"], saved["origin"], saved.get("options"))
            history.restored_actions = saved["actions"]
        self._histories[row] = history
        self._changed_rows.add(row)

    def saved_envs(self, layout: Layout, arrays: Arrays) -> list[SavedEnv]:
        """`arrays` has the envs' `outcome_keys` as they are now. The caller adds `attrs` and `epoch`."""
        actions = self._actions_since(0)
        return [self._saved_env(row, actions, layout, arrays) for row in range(len(self._histories))]

    def _saved_env(self, row: int, actions: _Actions, layout: Layout, arrays: Arrays) -> SavedEnv:
        history = self._histories[row]
        if history.start is None:
            return {"lost": CANNOT_RESTORE}
        if self._is_too_long(history):
            return {"lost": f"its episode had passed the limit of {self._max_steps} steps"}
        size_limit = f"{MAX_COMMAND_BYTES // 2**20} MB"
        if history.calls_are_incomplete:
            return {"lost": f"the arguments of its calls had passed the limit of {size_limit}"}
        if history.episode_is_incomplete:
            return {"lost": f"its episode's calls had passed the limit of {size_limit} or of {self._max_steps} calls"}

        own_actions = {}
        for leaf in layout.action:
            parts = [history.restored_actions.get(leaf.key, np.zeros((0, *leaf.shape), leaf.env_dtype))]
            if actions.arrays:
                parts.append(actions.arrays[leaf.key][history.first_step - actions.first_step :, row])
            own_actions[leaf.key] = np.concatenate(parts)
        commands = [TimedCommand(BEFORE_RESET, command) for command in history.earlier_commands] + history.commands
        return {
            "seed": history.start.seed,
            "episodes": history.start.num_resets,
            "origin": history.start.origin,
            "options": history.start.options,
            "steps": history.num_steps(self._clock),
            "actions": own_actions,
            "operations": [(step, (command.name, command.args, command.kwargs)) for step, command in commands],
            "over": bool(arrays[NEEDS_RESET][row]),
            "outcome": outcome_of(layout, arrays, row),
        }

    def _actions_since(self, step: int) -> _Actions:
        """The actions that are kept, from that step or from a little before it."""
        self._stack_latest_actions()
        runs: deque[_Actions] = deque()
        for run in reversed(self._actions):
            runs.appendleft(run)
            if run.first_step <= step:
                break
        if not runs:
            return _Actions(self._clock, {})
        arrays = {key: np.concatenate([run.arrays[key] for run in runs]) for key in runs[0].arrays}
        return _Actions(runs[0].first_step, arrays)

    def take_changes(self) -> JournalChanges:
        """Return what has happened since the last call, for `apply_changes` in another process."""
        copied_until = self._copied_until or 0
        actions = self._actions_since(copied_until) if self._clock > copied_until else None
        histories = {row: self._histories[row] for row in self._changed_rows}
        self._copied_until = self._clock
        self._changed_rows = set()
        return JournalChanges(self._clock, self._max_steps, actions, histories)

    def apply_changes(self, changes: JournalChanges) -> None:
        self._clock = changes.clock
        self._max_steps = changes.max_steps
        if changes.actions is not None:
            self._actions.append(changes.actions)
        for row, history in changes.histories.items():
            self._histories[row] = history
        self._trim()
