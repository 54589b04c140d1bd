"""`TrainConfig`: a job's config as plain data. `conf/train.yaml` has the defaults, and says what each key means."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ...common.arguments import closest_name
from ...common.secrets import conceal, declare_secret
from ...common.temporary import temporary_attribute
from .interpolations import secret_variables

AUTO = "auto"  # As the value of `resume`, this goes on in the job's own folder if that has a run.

# A part of the config that has a `_target_`, which `partial_from_config` reads.
TargetConfig = dict[str, Any]


class CheckpointConfig(TypedDict):
    every: int | None
    keep: int


class TrainConfig(TypedDict):
    """The keys that `rollspec train` reads. The user may add others, and each value is checked only where it is used.

    In place of a secret from an environment variable it has a template, which `reveal` fills in.
    """

    env: dict[str, Any] | list[dict[str, Any]]
    collector: TargetConfig
    policy: TargetConfig
    algo: TargetConfig
    logger: TargetConfig | None
    callbacks: dict[str, TargetConfig | None] | None
    seed: int | None
    total_frames: int
    resume: str | bool | None
    init_from: NotRequired[str | None]  # The config of a run from an earlier release may lack it.
    threads: int | str
    rank_timeout: NotRequired[float]
    progress: bool
    objective: str | list[str] | None
    checkpoint: CheckpointConfig
    eval: dict[str, Any] | None
    replays: dict[str, Any] | None
    trackers: dict[str, dict[str, Any] | None] | None
    episode_keys: list[str] | None
    python_path: list[str]


_KNOWN_KEYS = sorted(TrainConfig.__annotations__)


def resolve_config(composed: DictConfig) -> TrainConfig:
    """Check the config that Hydra has composed for the current job, and resolve its interpolations."""
    runtime = HydraConfig.get().runtime
    user_folders = [source.path for source in runtime.config_sources if source.provider == "command-line"]
    unresolved: Any = OmegaConf.to_container(composed)
    # The config of a resumed run was checked when that began.
    if unresolved["resume"] in (None, AUTO):
        _check_no_file_is_hidden(runtime.choices, user_folders)
        _check_every_key_is_read(unresolved)

    # A `_target_` may name a module beside the user's configs, also when the run is later resumed or evaluated.
    folders = [str(Path(folder).resolve()) for folder in [*composed.python_path, *user_folders]]
    python_path = without_repeats(folders)
    with temporary_attribute(sys, "path", sys.path + python_path):  # A resolver may build the env.
        resolved: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if set(resolved["checkpoint"]) != {"every", "keep"}:
        raise ValueError(f"checkpoint has the keys every and keep, not {', '.join(resolved['checkpoint'])}")

    declare_secret(secret_variables(unresolved))
    # A password that was typed stays, since no variable could give it back. It is left out of each file.
    config: TrainConfig = conceal(resolved, typed=False)
    config["python_path"] = python_path
    return config


def without_repeats(folders: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(folders))


def _check_no_file_is_hidden(choices: Mapping[str, str], user_folders: Sequence[str]) -> None:
    """Hydra looks among rollspec's configs first. `choices` has the name that it loaded for each config group."""
    for group, choice in choices.items():
        file_name = f"{group}/{choice}.yaml"
        if not resources.files("rollspec.conf").joinpath(file_name).is_file():
            continue
        for folder in user_folders:
            path = Path(folder, file_name)
            if path.exists():
                raise ValueError(f"{path} has the name of one of rollspec's configs, which would hide it. Rename it.")


def _check_every_key_is_read(unresolved: Mapping[str, Any]) -> None:
    """Refuse a key that looks mistyped or misplaced, and warn of any other that no interpolation reads."""
    own_keys = sorted(key for key in unresolved if key not in _KNOWN_KEYS)
    for key in own_keys:
        closest = closest_name(key, _KNOWN_KEYS, min_similarity=0.8)
        if closest is not None:
            raise ValueError(f"there is no config key {key!r}. Did you mean {closest}?")
        if _is_interpolated(key, unresolved):
            continue
        nested_keys = _nested_keys_named(key, unresolved)
        if nested_keys:
            raise ValueError(f"nothing reads the config key {key!r}. Did you mean {' or '.join(nested_keys)}?")
        warnings.warn(f"nothing reads the config key {key!r}, so it is only recorded", stacklevel=1)


def _is_interpolated(key: str, unresolved: Mapping[str, Any]) -> bool:
    """Whether the key appears as a word inside any `${...}`."""
    pattern = r"\$\{[^}]*\b" + re.escape(key) + r"\b"
    return re.search(pattern, str(unresolved)) is not None


def _nested_keys_named(key: str, unresolved: Mapping[str, Any]) -> list[str]:
    """For `lr`, this finds `algo.lr`."""
    found = []
    for section_name in _KNOWN_KEYS:
        section = unresolved.get(section_name)
        if isinstance(section, dict) and key in section:
            found.append(f"{section_name}.{key}")
    return found
