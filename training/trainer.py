"""One process's part of a run: all that a checkpoint holds, or that a batch is reported to."""

from __future__ import annotations

import contextlib
import copy
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from ..collectors import MultiSyncCollector
from ..common.global_rng import RngScope, get_global_rng_state, set_global_rng_state
from ..common.seeds import SeedPurpose, derive_seed
from ..common.serializable import from_serializable, jsonable, to_serializable
from .callbacks.evaluation import Evaluator
from .callbacks.tuning import Tuning
from .runs.checkpoints import read_checkpoint
from .runs.folder import RunFolder
from .runs.stored_policy import restore_policy
from .runs.tables import Table
from .runs.warm_start import Origin
from .tracking.loggers import Loggers
from .tracking.trackers import Trackers, episode_row


@dataclass
class Progress:
    """What a callback is shown. `batch` is the last one collected."""

    folder: Path
    collector: MultiSyncCollector
    algorithm: Any
    frames: int = 0
    batch: TensorDictBase | None = None


class Session:
    def __init__(
        self,
        run: RunFolder,
        origin: Origin,
        progress: Progress,
        evaluator: Evaluator,
        trackers: Trackers,
        episode_keys: Sequence[str],
        callbacks: Sequence[Any],
        keep: int,
    ) -> None:
        self._run, self._progress, self._evaluator, self._trackers = run, progress, evaluator, trackers
        self._collector, self._algorithm = progress.collector, progress.algorithm
        self._episode_keys = [episode_keys] if isinstance(episode_keys, str) else list(episode_keys)
        self._unseen_keys = self._episode_keys
        self.callbacks, self._keep, self._origin = list(callbacks), keep, origin
        self._started = time.monotonic()
        self._batches = iter(self._collector)
        self.unsaved = False
        self._summary: dict[str, Any] | None = None

    @contextlib.contextmanager
    def opened(
        self, loggers: Sequence[Any], config: Mapping[str, Any] | None, about: Mapping[str, Any]
    ) -> Iterator[None]:
        """Nothing in the folder changes until the envs have started and the checkpoint has loaded."""
        run, collector = self._run, self._collector
        collector.wait_for_envs()
        for name in self._evaluator.options.env_attrs or ():
            try:
                collector.get_env_attr(name)
            except AttributeError as error:
                raise ValueError(f"in the evaluation's env_attrs: {error}") from None
        if saved := run.checkpoints.resume_point():
            self._load(saved)
        run.checkpoints.repair(saved, self._keep)
        if saved and not (run.path / "checkpoints" / "best.pt").exists():
            self._evaluator.best = self._evaluator.best_frames = None
        saved = {name: part for name, part in saved.items() if name not in ("algorithm", "collector", "policy")}
        earlier = (run.started and run.description().get("loggers")) or saved.get("loggers", {})
        self._loggers = Loggers(loggers, earlier)
        try:
            run.describe(self._description(about) | {"config": config, "loggers": self._loggers.state_dict()})
            self._tuning = Tuning(run.path / "tuning.yaml", self._algorithm, collector)
            if saved:
                self._tuning.load_state_dict(saved["tuning"])
            (run.path / "summary.json").unlink(missing_ok=True)
            self._open_tables(saved)
            self._loggers.parameters(config or {})
            self._notify("before_training")
            if saved:
                set_global_rng_state(from_serializable(saved["streams"]))
            yield
        finally:
            self._loggers.close(self._summary)

    def _description(self, about: Mapping[str, Any]) -> dict[str, Any]:
        collector, (factory, specs) = self._collector, self._origin
        own = specs == collector.specs
        return {
            "envs": self._evaluator.recipes(),
            "specs": (specs if own else collector.specs).to_dict(),
            "policy": factory,
            **({} if own else {"policy_specs": specs.to_dict()}),
            **about,
            "total_frames": collector.total_frames,
            "batch": [collector.num_envs, collector.frames_per_batch // collector.num_envs],
            "seed": collector.seed,
            "reset_options": jsonable(collector.reset_options, keep_arrays=True),
            "evaluation": asdict(self._evaluator.options),
        }

    def _open_tables(self, saved: Mapping[str, Any]) -> None:
        columns = {
            "metrics": ["frames", "seconds", "episodes", *self._trackers.names],
            "episodes": ["frames"],
            "tuning": ["frames", "name", "value"],
        }
        self._tables = {name: Table(self._run.path / f"{name}.csv", first) for name, first in columns.items()}
        for name, table in self._tables.items():
            table.open(*(saved["rows"][name], saved["frames"], saved.get("tables", {}).get(name)) if saved else ())

    def log_file(self, path: Path) -> None:
        self._loggers.file(path)

    def _notify(self, event: str, *args: Any) -> None:
        for callback in self.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(self._progress, *args)

    def advance(self) -> dict[str, Any]:
        """Collect a batch and learn from it."""
        progress, collector = self._progress, self._collector
        changes = self._tuning.poll()
        self._tables["tuning"].append([{"frames": progress.frames, "name": k, "value": v} for k, v in changes.items()])
        began = time.perf_counter()
        progress.batch = next(self._batches)
        collected = time.perf_counter()
        learned = self._algorithm.update(progress.batch, progress.frames / collector.total_frames)
        times = {"collect_seconds": collected - began, "learn_seconds": time.perf_counter() - collected}
        progress.frames += collector.frames_per_batch
        self.unsaved = True
        keys = [*self._episode_keys, *self._trackers.keys]
        episodes = [episode_row(episode, keys) for episode in collector.episodes]
        named = ({"info.frames" if key == "frames" else key: value for key, value in row.items()} for row in episodes)
        self._tables["episodes"].append([{"frames": progress.frames, **row} for row in named])
        self._trackers.add(episodes)
        self._unseen_keys = [key for key in self._unseen_keys if not any(key in row for row in episodes)]
        if episodes and self._unseen_keys:
            warnings.warn(f"no final info so far has the episode_keys {self._unseen_keys}", stacklevel=1)
        for row in episodes if self._episode_keys else ():
            self._loggers.row({"frames": progress.frames} | {f"episode/{k}": row.get(k) for k in self._episode_keys})
        metrics: dict[str, Any] = {"frames": progress.frames, "episodes": self._tables["episodes"].rows}
        metrics |= self._trackers.values() | {name: float(value) for name, value in learned.items()} | times
        self._notify("after_update", metrics)
        return metrics

    def record(self, metrics: dict[str, Any]) -> None:
        metrics["seconds"] = time.monotonic() - self._started
        self._tables["metrics"].append([metrics])
        self._loggers.row(metrics)

    def write_checkpoint(self) -> Path:
        frames, evaluator, collector = self._progress.frames, self._evaluator, self._collector.state_dict()
        state = {
            "frames": frames,
            "policy": collector.pop("policy"),
            "collector": collector,
            "algorithm": self._algorithm.state_dict(),
            "seconds": time.monotonic() - self._started,
            "best": evaluator.state_dict(),
            "env_attrs": collector["envs"][0]["attrs"],
            "trackers": self._trackers.state_dict(),
            "tuning": self._tuning.state_dict(),
            "rows": {name: table.rows for name, table in self._tables.items()},
            "tables": {name: table.sync() for name, table in self._tables.items()},
            "loggers": self._loggers.state_dict(),
            "callbacks": {name: to_serializable(callback.state_dict()) for name, callback in self._stateful().items()},
            "streams": to_serializable(get_global_rng_state()),
        }
        path = self._run.checkpoints.save(state, self._keep)
        self.unsaved = evaluator.superseded = False
        return path

    def save(self) -> None:
        path = self.write_checkpoint()
        # What follows a checkpoint is not repeated on resuming, so it must not move the learner's streams.
        with RngScope(derive_seed(self._collector.seed, SeedPurpose.LEARNER, self._progress.frames)):
            self._loggers.file(path)
            self._notify("after_checkpoint", path)

    def _stateful(self) -> dict[str, Any]:
        return {f"{n} {type(c).__name__}": c for n, c in enumerate(self.callbacks) if hasattr(c, "state_dict")}

    def _load(self, saved: Mapping[str, Any]) -> None:
        self._collector.load_state_dict({**saved["collector"], "policy": saved["policy"]})
        self._algorithm.load_state_dict(saved["algorithm"])
        self._trackers.load_state_dict(saved["trackers"])
        self._evaluator.load_state_dict(saved["best"])
        self._progress.frames = saved["frames"]
        self._started -= saved["seconds"]
        for name, callback in self._stateful().items():
            if name in saved["callbacks"]:
                callback.load_state_dict(from_serializable(saved["callbacks"][name]))

    def summarize(self) -> dict[str, Any]:
        summary = {"frames": self._progress.frames, "seconds": time.monotonic() - self._started}
        summary |= {
            "seed": self._collector.seed,
            "episodes": self._tables["episodes"].rows,
        } | self._trackers.values()
        self._run.checkpoints.settle_best({"best": self._evaluator.state_dict()})
        best, policy = read_checkpoint(self._run.checkpoints.find("best")), copy.deepcopy(self._collector.policy)
        restore_policy(policy, best)
        final = self._evaluator.final(policy)
        self._run.summarize(summary := summary | {"best_frames": best["frames"]} | final)
        self._loggers.row({"frames": summary["frames"]} | {f"final_{name}": value for name, value in final.items()})
        self._summary = summary
        return summary
