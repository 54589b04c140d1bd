"""Writes an evaluation's episodes as a Minari dataset."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...common.imports import require
from ...common.keys import Key
from ...common.secrets import conceal, mask
from ...specs.leaves import MASK, MASK_NAME, Array
from ..batches.layout import REWARDS, TERMINATED, TRUNCATED, Arrays, Layout
from ..batches.masks import mask_is_in_info
from ..batches.nesting import action_space_of, join_leaves, observation_space_of
from ..batches.observations import to_env_form
from .dataset_env import env_spec_of
from .episode_env import GYMNASIUM_SPEC
from .episode_plan import EpisodePlan
from .trajectories import Trajectory

_INSTALL = 'pip install "rollspec[minari]"'
# Each write opens the file and walks its episodes, so short episodes are gathered until they reach either limit.
_EPISODES_PER_WRITE = 256
_BYTES_PER_WRITE = 2**18
_MAX_OPTION_BYTES = 2**15  # An attribute in HDF5 holds less than 64 KB.


class DatasetWriter:
    """Minari takes episodes in order. One that ends before its turn waits on disk. Call `flush` at the end."""

    def __init__(self, folder: Path, dataset_id: str, plan: EpisodePlan, algorithm_name: str) -> None:
        self._minari = require("minari", _INSTALL)
        self._h5py = require("h5py", _INSTALL)
        self._folder = folder
        self._dataset_id = dataset_id
        self._plan = plan
        self._algorithm_name = algorithm_name
        self._storage: Any = None  # It needs the spaces, and so is made with the first episode.
        self._num_taken = 0
        self._gathered: list[Any] = []
        self._gathered_bytes = 0

        # An env would be given a secret's template as it stands. So such options go into the env's spec instead.
        options = dict(plan.all_envs.reset_options or {})
        are_storable = _fits_in_episode(options) and conceal(options) is options
        self._episode_options = options if options and are_storable else None
        self._default_options = None if are_storable else options

    def add(self, trajectory: Trajectory) -> None:
        layout = trajectory.layout
        if self._storage is None:
            self._storage = self._create_storage(layout, trajectory.episode.info.get(GYMNASIUM_SPEC))
        if trajectory.number > self._num_taken:
            # NumPy would pickle an array of objects.
            arrays = [array.astype(str) if array.dtype == object else array for array in trajectory.arrays.values()]
            np.savez(self._waiting_file(trajectory.number), *arrays)
            return

        self._take(layout, trajectory.arrays)
        while self._waiting_file(self._num_taken).exists():
            path = self._waiting_file(self._num_taken)
            with np.load(path) as stored:
                self._take(layout, dict(zip(trajectory.arrays, stored.values(), strict=True)))
            path.unlink()

    def flush(self) -> None:
        """Write the episodes that have been gathered."""
        if self._gathered:
            self._storage.update_episodes(self._gathered)
        self._gathered = []
        self._gathered_bytes = 0

    def _waiting_file(self, number: int) -> Path:
        return self._folder.with_name(f"{self._folder.name} {number}.npz")

    def _create_storage(self, layout: Layout, gymnasium_spec: Mapping[str, Any] | None) -> Any:
        for leaf in (*layout.observation, *layout.action):
            if "/" in leaf.name:
                raise ValueError(f"Minari would read the slash in {leaf.name!r} as nesting. Rename that key.")
        self._folder.mkdir()
        spaces = (observation_space_of(layout.specs), action_space_of(layout.specs))
        env_spec = env_spec_of(self._plan, layout.specs, gymnasium_spec, self._default_options)
        storage_class = self._minari.dataset.minari_storage.MinariStorage
        try:
            storage = storage_class.new(self._folder / "data", *spaces, env_spec, jpeg_encoding=False)
        except NotImplementedError as error:
            raise ValueError(f"Minari cannot store this env's spaces: {error}") from None
        # Minari counts the file's episodes for each one that it adds. A file that tracks their order has that count.
        self._h5py.File(storage.data_path / "main_data.hdf5", "w", track_order=True).close()
        storage.update_metadata(
            {
                "dataset_id": self._dataset_id,
                "minari_version": self._minari.__version__,
                "algorithm_name": self._algorithm_name,
            }
        )
        return storage

    def _take(self, layout: Layout, arrays: Arrays) -> None:
        observations = []
        for leaf in layout.env_observation:
            values = _with_final_value(arrays, leaf.key)
            observations.append(_as_text(values) if leaf.kind == "text" else to_env_form(leaf, values))
        actions = []
        for leaf in layout.action:
            actions.append(_as_text(arrays[leaf.key]) if leaf.kind == "text" else arrays[leaf.key])
        rewards = arrays[REWARDS]

        episode = self._minari.data_collector.EpisodeBuffer(
            id=self._num_taken,
            seed=self._plan.episode_seeds[self._num_taken],
            options=self._episode_options,
            observations=join_leaves(layout.specs.observation_space, layout.env_observation, observations),
            actions=join_leaves(layout.specs.action_space, layout.action, actions),
            rewards=rewards if rewards.shape[1] > 1 else rewards[:, 0],
            terminations=arrays[TERMINATED][:, 0],
            truncations=arrays[TRUNCATED][:, 0],
            infos={MASK_NAME: _with_final_value(arrays, MASK)} if mask_is_in_info(layout) else {},
        )
        self._num_taken += 1
        self._gathered.append(episode)
        self._gathered_bytes += sum(array.nbytes for array in arrays.values())
        if len(self._gathered) >= _EPISODES_PER_WRITE or self._gathered_bytes >= _BYTES_PER_WRITE:
            self.flush()


def _with_final_value(arrays: Arrays, key: Key) -> Array:
    """Minari stores one more observation than there are steps."""
    return np.concatenate([arrays[key], arrays["next", *key][-1:]])


def _as_text(values: Array) -> list[str]:
    """An env may show what it was given. Text that only looks like a secret is data, and stays."""
    texts = [str(value) for value in values]
    masked: list[str] = mask(texts, typed=False)
    if masked != texts:
        warnings.warn("the env's text holds a secret, so the dataset has its variable's name there", stacklevel=1)
    return masked


def _fits_in_episode(options: Mapping[str, Any]) -> bool:
    """Whether Minari would give these reset options back, as attributes of an HDF5 group."""
    for key, value in options.items():
        if not isinstance(key, str) or "/" in key:
            return False
        if isinstance(value, dict):
            fits = bool(value) and _fits_in_episode(value)
        elif isinstance(value, str):
            fits = "\0" not in value
        else:
            fits = _is_small_and_numeric(value)
        if not fits:
            return False
    return True


def _is_small_and_numeric(value: object) -> bool:
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return False
    return array.dtype.kind in "biuf" and array.nbytes <= _MAX_OPTION_BYTES


def dataset_id(folder: Path) -> str:
    """Return the id under which Minari finds this folder. If it would not, warn, and return a name that it would."""
    folder = folder.resolve()
    name = re.sub(r"[^-\w]", "_", folder.name)
    if not re.search(r".-v\d+$", name):
        name += "-v0"
    if name != folder.name:
        warnings.warn(
            f"Minari cannot list the datasets in {folder.parent} while one is called {folder.name!r}. Name it {name}.",
            stacklevel=3,
        )
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    namespace = folder.parent.relative_to(root) if root in folder.parents else Path()
    return (namespace / name).as_posix()
