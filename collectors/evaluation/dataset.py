"""Writing episodes as a Minari dataset."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ...common.imports import require
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK
from ..batches.layout import REWARDS, TERMINATED, TRUNCATED, Arrays, Layout
from ..batches.nesting import action_space_of, join_leaves, observation_space_of
from ..batches.observations import to_env_form
from .episode_env import CAPPED
from .episodes import EpisodePlan
from .trajectories import Trajectory

_INSTALL = 'pip install "rollspec[minari]"'


class DatasetWriter:
    """Minari takes episodes in order, so one that ends early waits on disk, beside the folder."""

    def __init__(self, folder: Path, plan: EpisodePlan, algorithm: str, progress: Callable[[], None] | None) -> None:
        self._minari, _ = require("minari", _INSTALL), require("h5py", _INSTALL)
        self._folder, self._plan, self._algorithm, self._progress = folder, plan, algorithm, progress
        self._storage: Any = None
        self._written = 0
        self.infos: list[dict[str, Any]] = []  # enough of the final infos to tell which were cut off

    def add(self, episode: Trajectory) -> None:
        self._storage = self._storage or self._open(episode.layout)
        self.infos.append({CAPPED: episode.ended[3].get(CAPPED, False)})
        if episode.number > self._written:
            arrays = (array.astype(str) if array.dtype == object else array for array in episode.arrays.values())
            np.savez(self._waiting(episode.number), *arrays)
        else:
            self._write(episode.layout, episode.arrays)
        while (path := self._waiting(self._written)).exists():
            with np.load(path) as stored:
                self._write(episode.layout, dict(zip(episode.arrays, stored.values(), strict=True)))
            path.unlink()
        if self._progress is not None:
            self._progress()

    def _waiting(self, number: int) -> Path:
        return self._folder.with_name(f"{self._folder.name} {number}.npz")

    def _open(self, layout: Layout) -> Any:
        if slashed := [leaf.name for leaf in (*layout.observation, *layout.action) if "/" in leaf.name]:
            raise ValueError(f"Minari would read the slash in {slashed[0]!r} as nesting. Rename that key.")
        self._folder.mkdir()
        try:
            storage = self._minari.dataset.minari_storage.MinariStorage.new(
                self._folder / "data",
                observation_space_of(layout.specs),
                action_space_of(layout.specs),
                _env_spec(self._plan),
                jpeg_encoding=False,
            )
        except NotImplementedError as error:
            raise ValueError(f"Minari cannot store this env's spaces: {error}") from None
        name = re.sub(r"[^-\w]", "_", self._folder.name)
        name += "" if re.search(r".-v\d+$", name) else "-v0"  # the form of id that Minari parses
        version = self._minari.__version__
        storage.update_metadata({"dataset_id": name, "minari_version": version, "algorithm_name": self._algorithm})
        return storage

    def _write(self, layout: Layout, arrays: Arrays) -> None:
        def seen(key: Any) -> Any:
            return np.concatenate([arrays[key], arrays["next", *key][-1:]])

        specs, rewards = layout.specs, arrays[REWARDS]
        leaves = [leaf for leaf in layout.observation if leaf.key != MASK or leaves_of(specs).mask is None]
        observed = (
            list(map(str, seen(leaf.key))) if leaf.kind == "text" else to_env_form(leaf, seen(leaf.key))
            for leaf in leaves
        )
        taken = (
            list(map(str, arrays[leaf.key])) if leaf.kind == "text" else arrays[leaf.key] for leaf in layout.action
        )
        episode = self._minari.data_collector.EpisodeBuffer(
            id=self._written,
            seed=self._plan.seeds[self._written],
            observations=join_leaves(specs.observation_space, leaves, observed),
            actions=join_leaves(specs.action_space, layout.action, taken),
            rewards=rewards if rewards.shape[1] > 1 else rewards[:, 0],
            terminations=arrays[TERMINATED][:, 0],
            truncations=arrays[TRUNCATED][:, 0],
            infos={MASK[0]: seen(MASK)} if layout.mask and layout.mask.source == "info" else {},
        )
        self._storage.update_episodes([episode])
        self._written += 1


def _env_spec(plan: EpisodePlan) -> Any:
    """For Minari's `recover_environment`, but only if `gymnasium.make` alone builds the very same env."""
    source = plan.share.sources[0]
    recipe = source.recipe
    altered = source.factory or recipe.wrappers or recipe.batched or plan.attrs or plan.share.reset_options
    if altered or any(other != source for other in plan.share.sources) or recipe.id not in gym.registry:
        return None
    spec, kwargs = gym.spec(recipe.id), dict(recipe.to_dict()["kwargs"])
    steps = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    spec = dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=steps)
    return spec if isinstance(spec.entry_point, str) else None
