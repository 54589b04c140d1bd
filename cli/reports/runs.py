"""Finding runs, and reading what each one is and what it reached."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...common.files import read_json
from ...common.runs import read_run
from .curves import read_curve
from .settings import Settings, is_under, read_settings

# The last evaluation, the highest, and the best checkpoint's on seeds that did not choose it.
ScoreName = Literal["final", "best", "best_on_new_seeds"]
_SCORE_COLUMN = "eval_return_mean"


class ReportedRun(NamedTuple):
    """What the report knows of a run. It has only the scores and figures that it has reached so far."""

    path: Path
    env: str
    seed: int
    settings: Settings
    is_finished: bool
    unrecorded: list[str]  # The parts that an earlier release could not store, such as an env that a function built.
    scores: dict[ScoreName, float]
    frames: float | None
    seconds: float | None


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Return each run in or under these folders once. Raises `ValueError` for a folder that has none."""
    runs = []
    for folder in folders:
        found = sorted(path.parent.resolve() for path in folder.rglob("run.json"))
        if not found:
            raise ValueError(f"{folder} is not a run folder, and holds none")
        runs += found
    return list(dict.fromkeys(runs))


def read_runs(paths: Iterable[Path], ignored: Sequence[str]) -> list[ReportedRun]:
    """Read the runs without the settings under the `ignored` names. Raises `ValueError` for a name that none has."""
    runs = [_read(path) for path in paths]
    for section in ignored:
        if not any(is_under(name, section) for run in runs for name in run.settings):
            raise ValueError(f"--ignore {section}: no run has that setting. Give a name from the table, before its =.")
        runs = [_without(run, section) for run in runs]
    return runs


def _without(run: ReportedRun, section: str) -> ReportedRun:
    settings = {name: value for name, value in run.settings.items() if not is_under(name, section)}
    return run._replace(settings=settings)


def _read(path: Path) -> ReportedRun:
    description: Mapping[str, Any] = read_run(path)
    settings = read_settings(path, description)
    summary_path = path / "summary.json"
    summary = read_json(summary_path, "rollspec-summary", 1) if summary_path.exists() else None
    if summary is not None:
        settings.setdefault("total_frames", summary["frames"])  # An earlier release stored it only in a config.
    times = read_curve(path, "seconds", required=False)
    return ReportedRun(
        path=path,
        env=_env_title(description),
        seed=description["seed"],
        settings=settings,
        is_finished=summary is not None,
        unrecorded=[part for part in ("env", "policy", "algo") if not any(is_under(name, part) for name in settings)],
        scores=_read_scores(path, summary),
        frames=None if times.is_empty else float(times.frames[-1]),
        seconds=None if times.is_empty else float(times.values[-1]),
    )


def _read_scores(path: Path, summary: Mapping[str, Any] | None) -> dict[ScoreName, float]:
    scores: dict[ScoreName, float] = {}
    evaluations = read_curve(path, _SCORE_COLUMN, required=False)
    if not evaluations.is_empty:
        scores["final"] = float(evaluations.values[-1])
        scores["best"] = float(evaluations.values.max())
    if summary is not None and summary.get(_SCORE_COLUMN) is not None and summary.get("eval_env") != "training":
        scores["best_on_new_seeds"] = float(summary[_SCORE_COLUMN])
    return scores


def _env_title(description: Mapping[str, Any]) -> str:
    """Name the run's envs and their wrappers, such as `Pong-v5 + AtariPreprocessing`."""
    if not description["envs"]:
        return _env_class_name(description)
    ids = []
    for recipe in description["envs"]:
        ids.append(recipe["id"])
        ids += [wrapper["id"] for wrapper in recipe["wrappers"]]
    distinct_names = dict.fromkeys(without_module(path) for path in ids)
    return " + ".join(distinct_names)


def _env_class_name(description: Mapping[str, Any]) -> str:
    """A class of a script or a notebook has no recipe. A function's name, such as `make`, would say nothing."""
    env = description.get("sketches", {}).get("env")
    name = without_module(str(env.get("_target_", ""))) if isinstance(env, dict) else ""
    return name if name[:1].isupper() else "env"


def without_module(import_path: str) -> str:
    return import_path.split(".")[-1]
