"""Writes an evaluation's episodes as a Minari dataset."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ...common.imports import require
from ...common.keys import Key
from ...specs.leaves import MASK, MASK_NAME, Array
from ..batches.layout import REWARDS, TERMINATED, TRUNCATED, Arrays, Layout
from ..batches.masks import mask_is_in_info
from ..batches.nesting import action_space_of, join_leaves, observation_space_of
from ..batches.observations import to_env_form
from .episode_plan import EpisodePlan
from .trajectories import Trajectory

_INSTALL = 'pip install "rollspec[minari]"'


class DatasetWriter:
    """Minari takes episodes in order. One that ends before its turn waits on disk, beside the folder."""

    def __init__(self, folder: Path, plan: EpisodePlan, algorithm_name: str) -> None:
        self._minari = require("minari", _INSTALL)
        require("h5py", _INSTALL)
        self._folder = folder
        self._plan = plan
        self._algorithm_name = algorithm_name
        self._storage: Any = None  # It needs the spaces, and so is made with the first episode.
        self._num_written = 0

    def add(self, trajectory: Trajectory) -> None:
        layout = trajectory.layout
        if self._storage is None:
            self._storage = self._create_storage(layout)
        if trajectory.number > self._num_written:
            # NumPy would pickle an array of objects.
            arrays = [array.astype(str) if array.dtype == object else array for array in trajectory.arrays.values()]
            np.savez(self._waiting_file(trajectory.number), *arrays)
            return

        self._write(layout, trajectory.arrays)
        while self._waiting_file(self._num_written).exists():
            path = self._waiting_file(self._num_written)
            with np.load(path) as stored:
                self._write(layout, dict(zip(trajectory.arrays, stored.values(), strict=True)))
            path.unlink()

    def _waiting_file(self, number: int) -> Path:
        return self._folder.with_name(f"{self._folder.name} {number}.npz")

    def _create_storage(self, layout: Layout) -> Any:
        for leaf in (*layout.observation, *layout.action):
            if "/" in leaf.name:
                raise ValueError(f"Minari would read the slash in {leaf.name!r} as nesting. Rename that key.")
        self._folder.mkdir()
        spaces = (observation_space_of(layout.specs), action_space_of(layout.specs))
        storage_class = self._minari.dataset.minari_storage.MinariStorage
        try:
            storage = storage_class.new(self._folder / "data", *spaces, _env_spec(self._plan), jpeg_encoding=False)
        except NotImplementedError as error:
            raise ValueError(f"Minari cannot store this env's spaces: {error}") from None
        storage.update_metadata(
            {
                "dataset_id": _dataset_id(self._folder.name),
                "minari_version": self._minari.__version__,
                "algorithm_name": self._algorithm_name,
            }
        )
        return storage

    def _write(self, layout: Layout, arrays: Arrays) -> None:
        observations = []
        for leaf in layout.env_observation:
            values = _with_final_value(arrays, leaf.key)
            observations.append(list(map(str, values)) if leaf.kind == "text" else to_env_form(leaf, values))
        actions = []
        for leaf in layout.action:
            actions.append(list(map(str, arrays[leaf.key])) if leaf.kind == "text" else arrays[leaf.key])
        rewards = arrays[REWARDS]

        episode = self._minari.data_collector.EpisodeBuffer(
            id=self._num_written,
            seed=self._plan.episode_seeds[self._num_written],
            observations=join_leaves(layout.specs.observation_space, layout.env_observation, observations),
            actions=join_leaves(layout.specs.action_space, layout.action, actions),
            rewards=rewards if rewards.shape[1] > 1 else rewards[:, 0],
            terminations=arrays[TERMINATED][:, 0],
            truncations=arrays[TRUNCATED][:, 0],
            infos={MASK_NAME: _with_final_value(arrays, MASK)} if mask_is_in_info(layout) else {},
        )
        self._storage.update_episodes([episode])
        self._num_written += 1


def _with_final_value(arrays: Arrays, key: Key) -> Array:
    """Minari stores one more observation than there are steps."""
    return np.concatenate([arrays[key], arrays["next", *key][-1:]])


def _dataset_id(folder_name: str) -> str:
    """Minari parses only ids of the form `name-v0`."""
    name = re.sub(r"[^-\w]", "_", folder_name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _env_spec(plan: EpisodePlan) -> EnvSpec | None:
    """For Minari's `recover_environment`, but only if `gymnasium.make` alone builds the very same env."""
    source, *others = plan.all_envs.sources
    recipe = source.recipe
    is_plain_id = source.factory is None and recipe.id in gym.registry and not recipe.wrappers and not recipe.batched
    is_altered = bool(plan.attrs or plan.all_envs.reset_options)
    if not is_plain_id or is_altered or any(other != source for other in others):
        return None
    spec = gym.spec(recipe.id)
    if not isinstance(spec.entry_point, str):
        return None
    kwargs = dict(recipe.to_dict()["kwargs"])
    max_episode_steps = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=max_episode_steps)
