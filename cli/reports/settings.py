"""All that a run's folder says of how it was trained, under the names that a config uses, such as `algo.lr`."""

from __future__ import annotations

import csv
import fnmatch
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.callables import callables_as_targets
from ...common.runs import Stage, is_run, read_run
from ...common.secrets import TEMPLATE

Settings = dict[str, Any]  # By dotted name.

UNSET = "(unset)"  # It stands for a setting that a run lacks, which need not mean what None does.
SPECS = "specs"  # A digest of the env's spaces.
# Where a run has two values for one setting, the later of these sources puts its name in front, as in `config.algo.lr`.
SOURCES = ("sketch", "config")
# These keys of the command's config do not change what is learned.
_NOT_SETTINGS = (
    "resume",
    "progress",
    "threads",
    "logger",
    "objective",
    "checkpoint.keep",
    "replays",
    "python_path",
)
# These change it only as another seed would.
_LIKE_SEEDS = ("seed", "algo.compile", "collector.num_workers")


def read_settings(run: Path, description: Mapping[str, Any]) -> Settings:
    """The settings that the run has now, those that it had before a resume, and its live edits."""
    settings = _described_settings(description)
    for stage in description.get("earlier_stages", ()):
        settings |= _changed_since(stage, description)
    settings |= _live_edits(run)
    settings |= _origin(description.get("init_from"))
    if "specs" in description:
        settings[SPECS] = _digest([description["specs"], description.get("policy_specs")])
    return settings


def is_same(value: Any, other: Any) -> bool:
    """As `==`, except that NaN equals itself."""
    return bool(value == other) or repr(value) == repr(other)


def is_under(name: str, section: str) -> bool:
    """Whether a setting is that section or in it. `algo.lr` and `config.algo.lr` are under `algo` and `*.lr`."""
    pattern = f"{section}[. ]*"
    return any(fnmatch.fnmatchcase(f"{text}.", pattern) for text in (name, without_source(name)))


def without_source(name: str) -> str:
    source, _, rest = name.partition(".")
    return rest if source in SOURCES and rest else name


def _changed_since(stage: Stage, description: Mapping[str, Any]) -> Settings:
    before = _described_settings(stage["description"])
    now = _described_settings(description)
    is_same_release = "sketches" in stage["description"]  # An earlier one stored fewer settings.
    changed = {}
    for name in before | now if is_same_release else before:
        if not is_same(before.get(name, UNSET), now.get(name, UNSET)):
            changed[f"{name} until frame {stage['frames']}"] = before.get(name, UNSET)
    return changed


def _described_settings(description: Mapping[str, Any]) -> Settings:
    settings = _flatten(_in_terms_of_a_config(description))
    additions = [_flatten(description.get("sketches", {})), _config_settings(description["config"])]
    for source, addition in zip(SOURCES, additions, strict=True):
        for name, value in addition.items():
            if name not in settings:
                settings[name] = value
            elif not is_same(value, settings[name]):
                settings[f"{source}.{name}"] = value
    return {name: value for name, value in settings.items() if _tells_runs_apart(name)}


def _tells_runs_apart(name: str) -> bool:
    return name not in _LIKE_SEEDS and not name.endswith("._partial_")


def _in_terms_of_a_config(description: Mapping[str, Any]) -> dict[str, Any]:
    """What a run lacks is left out, as it is from a file of an earlier release."""
    num_envs, num_steps = description["batch"]
    collector = {"num_envs": num_envs, "frames_per_batch": num_envs * num_steps}
    if description.get("reset_options"):
        collector["reset_options"] = description["reset_options"]
    envs = description["envs"]
    sections = {
        "algo": _as_target(description["algorithm"]),
        "policy": _as_target(description["policy"]),
        "env": envs[0] if envs and len(envs) == 1 else envs,
        "collector": collector,
        "total_frames": description.get("total_frames"),
        "init_from": description.get("init_from"),
        "eval": description["evaluation"],
    }
    return {name: section for name, section in sections.items() if section is not None}


def _as_target(factory: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if factory is None else {"_target_": factory["id"], **callables_as_targets(factory["kwargs"])}


def _config_settings(config: Any) -> Settings:
    """Every key of a user's own config counts, since its meaning is not known."""
    if not config:
        return {}
    settings = _flatten(config if isinstance(config, Mapping) else {"config": config})
    if "algo._target_" not in settings or "collector._target_" not in settings:
        return settings
    return {name: value for name, value in settings.items() if not any(is_under(name, key) for key in _NOT_SETTINGS)}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Give each value its dotted name. A list of mappings, such as wrappers, is named by position."""
    settings = {}
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            settings[f"{prefix}{key}"] = value
        elif TEMPLATE in value:
            settings[f"{prefix}{key}"] = value[TEMPLATE]
        else:
            settings |= _flatten(value, f"{prefix}{key}.")
    return settings


def _live_edits(run: Path) -> Settings:
    path = run / "tuning.csv"
    if not path.exists():
        return {}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = list(csv.DictReader(file))
    return {f"tuning.{row.get('name')} from frame {row.get('frames')}": row.get("value") for row in rows}


def _origin(init_from: Any) -> Settings:
    """A digest of the run that this one started from, if that is still there.

    Its path is not enough: `old/0` and `old/1` may be two seeds of one experiment, or two experiments.
    """
    if not isinstance(init_from, str):
        return {}
    path = Path(init_from)
    origin = path.parent.parent if path.is_file() else path
    if not is_run(origin):
        return {}
    settings = _described_settings(read_run(origin))
    settings.pop("init_from", None)  # In a chain of warm starts, it may hold the seed.
    return {"init_from.settings": _digest(settings)}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
