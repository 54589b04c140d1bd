"""Finding runs, and sorting them into experiments. An experiment is the runs that differ only in their seed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.runs import read_run

# These differ between the seeds of one experiment, or do not change what is learned.
_IGNORED_SETTINGS = (
    "seed",
    "resume",
    "progress",
    "threads",
    "logger",
    "objective",
    "checkpoint",
    "replays",
    "python_path",
    "algo.compile",
    "collector.num_workers",
)
# A run that was trained from Python may have no config. These keys of its `run.json` are then its settings.
_DESCRIPTION_KEYS = ("algorithm", "policy", "batch", "envs", "total_frames")

Settings = Mapping[str, Any]  # By dotted name, such as "algo.lr".


class Experiment(NamedTuple):
    """Runs with the same settings on one env."""

    env: str
    label: str  # It tells this experiment from the others on that env.
    runs: list[Path]


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Return each run in or under these folders once. Raises `ValueError` for a folder that has none."""
    runs = []
    for folder in folders:
        found = sorted(path.parent.resolve() for path in folder.rglob("run.json"))
        if not found:
            raise ValueError(f"{folder} is not a run folder, and holds none")
        runs += found
    return list(dict.fromkeys(runs))


def group_into_experiments(runs: Iterable[Path]) -> list[Experiment]:
    """The experiments on one env come together. Apart from that, they are in the order of their first runs."""
    # The inner key is the settings as JSON text, since a dict cannot be a key.
    runs_by_env: dict[str, dict[str, list[Path]]] = {}
    for run in runs:
        description = read_run(run)
        settings_text = json.dumps(_settings_of(description), sort_keys=True)
        runs_by_settings = runs_by_env.setdefault(_env_title(description), {})
        runs_by_settings.setdefault(settings_text, []).append(run)

    experiments = []
    for env, runs_by_settings in runs_by_env.items():
        all_settings = [json.loads(settings_text) for settings_text in runs_by_settings]
        for settings, own_runs in zip(all_settings, runs_by_settings.values(), strict=True):
            experiments.append(Experiment(env, _label(settings, all_settings), own_runs))
    return experiments


def _env_title(description: Mapping[str, Any]) -> str:
    """Name the run's envs and their wrappers, such as `Pong-v5 + AtariPreprocessing`."""
    if not description["envs"]:
        return "env"
    ids = []
    for recipe in description["envs"]:
        ids.append(recipe["id"])
        ids += [wrapper["id"] for wrapper in recipe["wrappers"]]
    distinct_names = dict.fromkeys(_without_module(path) for path in ids)
    return " + ".join(distinct_names)


def _settings_of(description: Mapping[str, Any]) -> Settings:
    config = description["config"]
    if not config:
        config = {key: description.get(key) for key in _DESCRIPTION_KEYS}
    settings = _flatten(config, prefix="")
    settings["init_from"] = _init_from_without_seed(description)
    return settings


def _flatten(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Give each value its dotted name, and leave out the settings that are ignored."""
    settings = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if name in _IGNORED_SETTINGS:
            continue
        if isinstance(value, Mapping):
            settings.update(_flatten(value, prefix=f"{name}."))
        else:
            settings[name] = value
    return settings


def _init_from_without_seed(description: Mapping[str, Any]) -> str | None:
    """Runs belong together if each starts from its own seed of another experiment, as from `old/0` and `old/1`."""
    init_from = description.get("init_from")
    if not init_from:
        return None
    seed = str(description["seed"])
    parts = ["SEED" if part == seed else part for part in Path(init_from).parts]
    return "/".join(parts) if parts else None


def _label(settings: Settings, all_settings: Sequence[Settings]) -> str:
    """Name the algorithm, and just enough settings to tell this experiment from the others with that algorithm."""
    algorithm_key = "algo._target_" if "algo._target_" in settings else "algorithm.id"
    algorithm = settings.get(algorithm_key)
    words = [_without_module(str(algorithm)) if algorithm else "run"]
    # These are the experiments that the words so far would fit.
    still_alike = [other for other in all_settings if other.get(algorithm_key) == algorithm]
    for name, value in settings.items():
        sharing_value = [other for other in still_alike if other.get(name) == value]
        if len(sharing_value) < len(still_alike):
            words.append(f"{name}={value}")
            still_alike = sharing_value
    return " ".join(words)


def _without_module(import_path: str) -> str:
    return import_path.split(".")[-1]
