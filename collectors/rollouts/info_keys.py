"""Watches the entries that `info_keys` names over many batches, to keep their shapes and to warn of misspellings."""

from __future__ import annotations

import warnings

import numpy as np

from ...common.arguments import suggestion
from ...common.keys import Key, Values
from ..batches.joining import is_info_key, widen_gaps
from ..parallel.env_commands import gather_info_names
from ..parallel.env_workers import EnvWorkers


class InfoKeyWatcher:
    def __init__(self, workers: EnvWorkers) -> None:
        self._workers = workers
        self._array_shapes: dict[Key, tuple[int, ...]] = {}
        self._unseen_keys = list(workers.all_envs.info_keys)  # Neither seen in a step nor warned of.

    @property
    def has_unseen_keys(self) -> bool:
        return bool(self._unseen_keys)

    def keep_shapes(self, values: Values) -> Values:
        """A new worker gives one NaN for an entry until it has seen it, though earlier batches may have had arrays."""
        values = dict(values)
        for key in filter(is_info_key, list(values)):
            if values[key].ndim > 2:
                self._array_shapes[key] = values[key].shape[2:]
            elif key in self._array_shapes:
                values[key] = widen_gaps(key, np.asarray(values[key]), self._array_shapes[key])
        return values

    def warn_of_unseen_keys(self, only_misspellings: bool = False) -> None:
        """Some entries come only at an episode's end. Until one has ended, only likely misspellings should be named."""
        if not self._unseen_keys:
            return
        by_group = gather_info_names(self._workers)
        seen_names = sorted({name for names in by_group for name in names.seen})
        unseen_keys = [key for key in self._unseen_keys if all(key in names.missing for names in by_group)]
        self._unseen_keys = []
        for key in unseen_keys:
            name = ".".join(key)
            did_you_mean = suggestion(name, seen_names)
            if only_misspellings and not did_you_mean:
                self._unseen_keys.append(key)
                continue
            warnings.warn(
                f"info_keys names {name!r}, which no step's info has had, so it is all NaN. They had: "
                f"{', '.join(seen_names) or 'nothing'}.{did_you_mean}",
                stacklevel=6,
            )
