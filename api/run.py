"""`rollspec.load`, and the `Run` that it returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..cli.stored_run import StoredRun
from ..collectors import Evaluation, PolicyRunner, evaluate
from ..specs import EnvSpecs
from ..training import export_policy
from ..training.runs.tables import Columns, read_columns


def load(
    folder: str | os.PathLike[str],
    checkpoint: str | int = "best",
    *,
    factory: Callable[[EnvSpecs], Any] | None = None,
) -> Run:
    """Open a run, and build its policy from the stored specs. No env is built.

    This imports and calls the code that the run names, so load only runs that you trust.

    Args:
        folder: A run folder, or the path of one of its checkpoints.
        checkpoint: `"best"`, `"latest"`, or a frame count.
        factory: Builds the policy, in place of the stored one. It is needed if that cannot be imported here.

    Raises:
        ValueError: There is no such run or checkpoint, or its policy cannot be built.
    """
    return Run(StoredRun(os.fspath(folder), checkpoint, factory))


class Run:
    """A trained policy, and what its run recorded. `rollspec.load` makes one."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored
        self._specs = stored.specs()
        if hasattr(stored.policy, "eval"):
            stored.policy.eval()

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, at {self._stored.frames:,} frames)"

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self._stored.folder.path

    @property
    def specs(self) -> EnvSpecs:
        """The specs of the env that it trained on."""
        return self._specs

    @property
    def policy(self) -> Any:
        """The checkpoint's policy, on the CPU and in `eval()` mode."""
        return self._stored.policy

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `train` returned, or None if the run has not finished."""
        return self._stored.folder.summary()

    @property
    def metrics(self) -> Columns:
        """An array for each metric, with an entry for each batch. `pandas.DataFrame` takes this as it is."""
        return read_columns(self._stored.folder.table_path("metrics"))

    @property
    def episodes(self) -> Columns:
        """Arrays of `frames`, `return`, `length` and the like, with an entry for each episode of the training."""
        columns = read_columns(self._stored.folder.table_path("episodes"))
        for name in ("return", "length"):
            columns.setdefault(name, np.empty(0))  # The file gets these columns when the first episode ends.
        return columns

    @functools.cached_property
    def _runner(self) -> PolicyRunner:
        return PolicyRunner(self.policy, self.specs)

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """Return the likeliest action for one observation, both as a single env has them.

        A recurrent policy's state is carried from call to call, so call `reset` when an episode begins.

        Args:
            observation: As the training's env gave it, with all of its wrappers.
            action_mask: As `info["action_mask"]`, for an env that gives its mask there.

        Raises:
            ValueError: An argument does not fit the specs.
        """
        observations = _as_batch(observation, self.specs.observation_space)
        masks = None if action_mask is None else [action_mask]
        actions = self._runner.act(observations, action_mask=masks)
        return _first_of(actions, self.specs.action_space)

    def reset(self) -> None:
        """Begin a new episode, by clearing any recurrent state."""
        self._runner.reset()

    def evaluate(self, episodes: int = 100, *, env: Any = None, **options: Any) -> Evaluation:
        """Play episodes on distinct seeds, as `rollspec eval` does.

        Args:
            episodes: How many.
            env: In place of the run's own. It is needed if that cannot be built in this process.
            options: Any others of `rollspec.collectors.evaluate`, such as `seed` or `greedy`.
        """
        env_attrs = options.pop("env_attrs", None)
        setup = self._stored.setup_on(env, {} if env_attrs is None else env_attrs)
        options = {"max_steps": setup.max_steps, "reset_options": setup.reset_options, **options}
        with setup.open_envs(options.pop("num_envs", None), options.pop("num_workers", None)) as envs:
            return evaluate(policy=self.policy, episodes=episodes, env_attrs=setup.env_attrs, **envs, **options)

    def export(self, path: str | os.PathLike[str]) -> dict[str, list[str]]:
        """Write the policy as a new `.onnx` or `.pt2` file, and return the names of its `inputs` and `outputs`."""
        return export_policy(self.policy, self.specs, path)


def _as_batch(observation: Any, space: Space[Any] | None) -> Any:
    """Put each array of an observation in a list of one. The runner checks them all against the specs."""
    if isinstance(observation, Mapping):
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        return {key: _as_batch(item, parts.get(key)) for key, item in observation.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_batch(item, part) for item, part in zip(observation, space.spaces, strict=False))
    if isinstance(space, spaces.Box) and space.shape and np.ndim(observation) != len(space.shape):
        raise ValueError(
            f"act takes one observation of shape {space.shape}, not {tuple(np.shape(observation))}. For several at "
            "once, use rollspec.collectors.PolicyRunner."
        )
    return [observation]


def _first_of(actions: Any, space: Space[Any] | None) -> Any:
    if isinstance(actions, Mapping):
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        return {key: _first_of(item, parts.get(key)) for key, item in actions.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_first_of(item, part) for item, part in zip(actions, space.spaces, strict=True))
    return actions[0]
