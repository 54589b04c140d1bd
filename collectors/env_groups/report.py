"""What a `StepHost` tells the caller, beside what it writes into the shared arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...specs.leaves import MASK
from ..batches.layout import Arrays
from ..batches.segment import FinishedEpisode
from .attributes import EnvCommand
from .infos import InfoColumns, InfoPicker, add_info, pack_infos
from .saved_envs import SavedEnv
from .shard import EnvShard


class EpisodeStart(NamedTuple):
    """How an env's episode began. The fields after `row` are explained at `SavedEnv`."""

    row: int
    seed: int
    num_resets: int
    origin: Any
    options: Any


class EnvReport(NamedTuple):
    """All that has happened to a worker's envs since its last report. A step with nothing to tell has none.

    Attributes:
        restored: By row, the saved envs that were loaded. Any that was lost is among `started` too.
        commands: Those that may have changed an env, each with that env's row.
        started, finished: Episodes.
        texts: The arrays that shared memory cannot hold.
        picked_infos: The step's entries of `info_keys`.
        infos: The whole infos, if they were asked for.
    """

    restored: list[SavedEnv]
    commands: list[tuple[int, EnvCommand]]
    started: list[EpisodeStart]
    finished: list[FinishedEpisode]
    texts: Arrays
    picked_infos: Arrays
    infos: InfoColumns

    def __reduce__(self) -> tuple[Any, ...]:
        # Most steps of many envs have a report, and plain tuples pickle several times more quickly than named ones.
        started = list(map(tuple, self.started))
        finished = list(map(tuple, self.finished))
        others = (self.texts, self.picked_infos, self.infos)
        return _unpickle_report, (self.restored, self.commands, started, finished, *others)


def _unpickle_report(restored: Any, commands: Any, started: Any, finished: Any, *others: Any) -> EnvReport:
    started = list(map(EpisodeStart._make, started))
    finished = list(map(FinishedEpisode._make, finished))
    return EnvReport(restored, commands, started, finished, *others)


class Reporter:
    """Gathers the next `EnvReport`. The group and its worker add to it.

    Attributes:
        wants_infos: Whether the current request is for whole infos.
        picker: Takes the entries of `info_keys` out of each step's infos, if there are any such keys.
    """

    def __init__(self, shard: EnvShard) -> None:
        self._start_index = shard.start_index
        self._info_keys = shard.info_keys
        self.picker = InfoPicker(shard.info_keys, len(shard)) if shard.info_keys else None
        self.wants_infos = False
        self._restored: list[SavedEnv] = []
        self._commands: list[tuple[int, EnvCommand]] = []
        self._started: list[EpisodeStart] = []
        self._finished: list[FinishedEpisode] = []
        self._infos: InfoColumns = {}

    @property
    def passes_mask_on(self) -> bool:
        """Whether an action mask in a step's info reaches the user, even if the specs do not have one."""
        return self.wants_infos or MASK in self._info_keys

    def begin_request(self, with_infos: bool) -> None:
        """What is left of a step that was interrupted is dropped."""
        self.wants_infos = with_infos
        self._finished = []
        self._infos = {}

    def add_restored(self, saved: list[SavedEnv]) -> None:
        """This takes the place of all that went before, including the resets that restoring itself took."""
        self._restored = saved
        self._commands = []
        self._started = []

    def add_command(self, row: int, command: EnvCommand) -> None:
        self._commands.append((row, command))

    def add_start(self, start: EpisodeStart) -> None:
        self._started.append(start)

    def add_finished(self, *episodes: FinishedEpisode) -> None:
        self._finished += episodes

    def add_info(self, row: int, info: Mapping[str, Any]) -> None:
        if self.wants_infos:
            add_info(self._infos, self._start_index + row, info)

    def take_report(self, texts: Arrays, picked_infos: Arrays) -> EnvReport | None:
        has_episodes = self._started or self._finished or self._restored
        if not (has_episodes or self._commands or self._infos or texts or picked_infos):
            return None
        infos = pack_infos(self._infos) if self._infos else {}
        report = EnvReport(self._restored, self._commands, self._started, self._finished, texts, picked_infos, infos)
        self._restored = []
        self._commands = []
        self._started = []
        self._finished = []
        self._infos = {}
        return report
