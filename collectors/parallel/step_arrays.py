"""The arrays that a step reads and writes, and the journal of what each worker has done with them."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import AutoresetMode

from ...common.keys import Key
from ..batches.layout import (
    AUTORESET,
    NEEDS_RESET,
    RETURNS,
    WITH_INFOS,
    Arrays,
    Layout,
    allocate,
    numeric_fields,
    take_rows,
)
from ..env_groups.protocol import AUTORESET_MODES, SAME_STEP
from ..env_groups.report import EnvReport
from ..env_groups.saved_envs import SavedEnv, SavedEnvs
from ..env_groups.shard import EnvShard
from ..env_groups.step_host import SharedArrays, StepHost
from ..processes.backend import Request, request
from ..processes.shared_memory import Arena, view_arrays
from .interfaces import ShardChanges
from .journal import Journal


class StepArrays:
    """The `EnvMirror` of `SharedEnvs`.

    Args:
        keep_backup: Copy each env's observation and return before its step. A worker that dies may have written over
            some of them, and its replacement has to be compared with the old ones.

    Attributes:
        arrays: Those of `layout.step`, with a row for each env. They are empty until `bind`.
        backup: Those copies.
        text_action_keys: Of the actions that shared memory cannot hold.
    """

    def __init__(self, keep_backup: bool) -> None:
        self._keep_backup = keep_backup
        self.arrays: Arrays = {}
        self.backup: Arrays = {}
        self.text_action_keys: list[Key] = []
        self._layout: Layout | None = None
        self._start_index = 0
        self._outcome_keys: list[Key] = []
        self._mode = (SAME_STEP, False)  # What arrays of zeros say.
        # A shard is known by its start index in these three.
        self._journals: dict[int, Journal] = {}
        self._action_views: dict[int, Arrays] = {}
        self._stepping: set[int] = set()

    def forget(self, shard: EnvShard) -> None:
        journal = Journal(len(shard))
        if self._layout is not None:
            journal.fit_limit_to(self._layout)
        self._journals[shard.start_index] = journal
        self._stepping.discard(shard.start_index)

    def bind(self, layout: Layout, all_envs: EnvShard, arena: Arena | None) -> Request[Any]:
        self._layout = layout
        self._start_index = all_envs.start_index
        self.text_action_keys = [leaf.key for leaf in layout.text_action]
        self._outcome_keys = [*(leaf.key for leaf in layout.observation), RETURNS, NEEDS_RESET]
        self._mode = (SAME_STEP, False)
        self._action_views = {}
        for journal in self._journals.values():
            journal.fit_limit_to(layout)

        self.arrays = allocate(layout.step, len(all_envs))
        if self._keep_backup:
            self.backup = {key: self.arrays[key].copy() for key in self._outcome_keys}
        if arena is None:
            return request(StepHost.bind, layout, self.arrays)
        fields = numeric_fields(layout.step)
        region = arena.allocate_arrays(fields, len(all_envs))
        self.arrays |= view_arrays(region.map_bytes(arena.descriptor), fields, len(all_envs))
        return request(StepHost.bind, layout, SharedArrays(region, all_envs.indices))

    def _rows_of(self, shard: EnvShard) -> slice:
        start = shard.start_index - self._start_index
        return slice(start, start + len(shard.sources))

    def set_mode(self, autoreset_mode: AutoresetMode, with_infos: bool) -> None:
        if (autoreset_mode, with_infos) != self._mode:
            self.arrays[AUTORESET][:] = AUTORESET_MODES.index(autoreset_mode)
            self.arrays[WITH_INFOS][:] = with_infos
            self._mode = (autoreset_mode, with_infos)

    def back_up(self, shard: EnvShard) -> None:
        """Call this before a step, if there is a `backup`."""
        rows = self._rows_of(shard)
        for key, backup in self.backup.items():
            backup[rows] = self.arrays[key][rows]
        self._stepping.add(shard.start_index)

    def end_step(self, shard: EnvShard, unshared_actions: Arrays, report: EnvReport | None) -> None:
        """`unshared_actions` have a row for each env, and go before those in the arrays."""
        journal = self._journals[shard.start_index]
        if journal.keeps_actions:
            actions = self._actions_of(shard)
            if unshared_actions:
                actions = actions | take_rows(unshared_actions, self._rows_of(shard))
            journal.add_step(actions)
        if report is not None or self._stepping:
            self.add_report(shard, report)

    def _actions_of(self, shard: EnvShard) -> Arrays:
        if shard.start_index not in self._action_views:
            assert self._layout is not None
            all_rows = {leaf.key: self.arrays[leaf.key] for leaf in self._layout.action}
            self._action_views[shard.start_index] = take_rows(all_rows, self._rows_of(shard))
        return self._action_views[shard.start_index]

    def add_report(self, shard: EnvShard, report: object) -> None:
        self._stepping.discard(shard.start_index)
        if report is None:
            return
        assert isinstance(report, EnvReport)
        self._journals[shard.start_index].add_report(report)
        for key, texts in report.texts.items():
            self.arrays[key][self._rows_of(shard)] = texts

    def saved_envs(self, shard: EnvShard) -> list[SavedEnv]:
        assert self._layout is not None
        return self._journals[shard.start_index].saved_envs(self._layout, self._outcomes(shard))

    def last_known(self, shard: EnvShard) -> SavedEnvs:
        """The worker's global generators have died with it."""
        return SavedEnvs(self.saved_envs(shard), rngs=[], extra_states=[])

    def take_changes(self, shard: EnvShard) -> ShardChanges:
        return ShardChanges(shard.indices, self._journals[shard.start_index].take_changes(), self._outcomes(shard))

    def _outcomes(self, shard: EnvShard) -> Arrays:
        source = self.backup if shard.start_index in self._stepping else self.arrays
        return take_rows({key: source[key] for key in self._outcome_keys}, self._rows_of(shard))
