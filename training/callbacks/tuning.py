"""Live tuning: the callback that applies each edit of `tuning.yaml` to the algorithm and the envs, between batches."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ...collectors import EnvError
from ..algorithms.adapter import AnyAlgorithm
from ..runs.folder import RunFolder
from ..tracking.run_log import RunLog
from .base import BuiltInCallback, Progress
from .tuning_file import ENV_PREFIX, TuningFile
from .tuning_values import convert_like


class TuningCallback(BuiltInCallback):
    """Owns the record of edits, which lets them hold across a resume unless the config has changed meanwhile."""

    def __init__(self, algorithm: AnyAlgorithm, run: RunFolder, log: RunLog) -> None:
        self._algorithm = algorithm
        self._file = TuningFile(run.tuning_path)
        self._log = log
        self._applied: dict[str, Any] = {}  # The latest edit of each name.
        self._configured_now = dict(algorithm.settings)  # The settings that this process was started with.
        # For each setting, what it had been configured as in the process that last edited it.
        self._configured_when_edited: dict[str, float | None] = dict(algorithm.settings)

    def before_training(self, progress: Progress) -> None:
        if progress.ranks.rank == 0:
            self._file.create_if_missing(self._configured_now)

    def before_batch(self, progress: Progress) -> None:
        """Apply what has changed in the file. A file with any mistake changes nothing."""
        ranks = progress.ranks
        changes = ranks.broadcast(self._read_changes() if ranks.rank == 0 else None)
        if changes is None:
            return
        problem = _set_env_attrs(progress, _env_attrs_among(changes))
        if problem is not None:
            self._warn_of(problem)
            return

        for name, value in changes.items():
            if name in self._configured_now:
                self._algorithm.tune(name, value)
                self._configured_when_edited[name] = self._configured_now[name]
        self._applied |= changes
        if ranks.rank == 0:
            self._log.add_tuning(progress.frames, changes)

    def _read_changes(self) -> dict[str, Any] | None:
        if not self._file.poll():
            return None
        try:
            return self._new_among(self._file.read(self._configured_now))
        except (OSError, ValueError) as error:
            self._warn_of(str(error))
            return None

    def _warn_of(self, problem: str) -> None:
        warnings.warn(f"{self._file.path} was ignored, and nothing changed: {problem}", stacklevel=1)

    def _new_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        changes = {}
        for name, value in values.items():
            if name not in self._applied or self._applied[name] != value:
                changes[name] = value
        return changes

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied, "configured": self._configured_when_edited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Apply the saved edits again, except where the resumed run's config has another value than before."""
        self._applied = dict(state["applied"])  # So a line that is still in the file does not count as a new edit.
        # The collector restores the envs' attributes itself.
        holding = {name: value for name, value in self._applied.items() if name.startswith(ENV_PREFIX)}
        for name in sorted(self._applied.keys() & self._configured_now.keys()):
            # The saved value stays even if the config now differs, so that an override also wins at later resumes.
            self._configured_when_edited[name] = state["configured"].get(name)
            is_overridden = self._configured_when_edited[name] != self._configured_now[name]
            if not is_overridden:
                self._algorithm.tune(name, self._applied[name])
                holding[name] = self._applied[name]
        if holding:
            warnings.warn(
                f"these live edits still hold, over the config: {holding}. Edit {self._file.path} to change them.",
                stacklevel=1,
            )


def _env_attrs_among(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(ENV_PREFIX): value for name, value in changes.items() if name.startswith(ENV_PREFIX)}


def _set_env_attrs(progress: Progress, values: Mapping[str, Any]) -> str | None:
    """Set all of them on every rank's envs. Or else set none, and return why."""
    collector = progress.collector
    replaced: dict[str, list[Any]] = {}
    own_problem = None
    try:
        old_values = {name: collector.get_env_attr(name) for name in values}  # Each has a value for every env.
        new_values = {name: convert_like(old_values[name][0], value, name) for name, value in values.items()}
        for name, value in new_values.items():
            collector.set_env_attr(name, value)  # A property may refuse its value.
            replaced[name] = old_values[name]
    except (AttributeError, EnvError, OSError, ValueError) as error:
        if collector.closed:
            raise
        own_problem = str(error)

    problems = progress.ranks.broadcast(progress.ranks.gather(own_problem))
    problem = next((each for each in problems if each is not None), None)
    if problem is not None:
        for name, values_by_env in replaced.items():
            for env_index, old_value in zip(collector.env_indices, values_by_env, strict=True):
                collector.set_env_attr(name, old_value, indices=[env_index])
    return problem
