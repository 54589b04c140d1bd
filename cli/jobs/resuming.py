"""A job that goes on from a stored run. There are three ways, and in each a part of the stored config is used.

- With `resume=FOLDER`, the run's config takes the place of `conf/train.yaml`.
- With `resume=auto`, the job keeps its own config, and resumes whatever run is in its folder.
- With `init_from=RUN`, the job is a new run, whose policy is built as the other run's was.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from ...common.callables import callables_as_targets
from ...common.runs import check_unused, is_run, read_run, run_of
from ...common.secrets import comparable, reveal
from .interpolations import escape_interpolations
from .python_objects import is_placeholder
from .train_config import AUTO, TargetConfig, TrainConfig, without_repeats

# A resumed run keeps its choice in each config group, its seed and its folder, and is not a sweep.
_CONFIG_GROUPS = ("env", "collector", "policy", "algo", "buffer", "experiment")
_FIXED_IN_RESUME = (*_CONFIG_GROUPS, "seed", "hydra.run.dir", "-m", "--multirun")


def register_config_for_resume(run: Path, overrides: Sequence[str]) -> str:
    """Give Hydra the run's config, and return the name under which to compose it."""
    name = "rollspec_resume"
    ConfigStore.instance().store(name, _primary_config_for_resume(run, overrides))
    return name


def _primary_config_for_resume(run: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the run's config in the form of Hydra's primary config, set to write into the run's folder again."""
    config = _command_config(read_run(run))
    if config is None:
        raise ValueError(f"{run} was trained from Python. Resume it there, with train(..., resume=True).")
    overridden_keys = [_key_of(override).lstrip("+") for override in overrides]
    for key in overridden_keys:
        if key in _FIXED_IN_RESUME:
            raise ValueError(f"a resumed run keeps its {key}. Override single values, such as algo.lr=1e-4.")

    defaults: list[str | dict[str, str]] = ["_self_"]
    if "logger" in overridden_keys:
        # Hydra can override a config group only if that is in the defaults list.
        del config["logger"]
        defaults.append({"logger": "csv"})
    elif _logs_inside_run(config["logger"], run):
        config["logger"]["log_dir"] = str(run)  # The run may have been moved or copied.
    defaults += [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]

    folder = escape_interpolations(str(run))
    return {
        "defaults": defaults,
        **escape_interpolations(config),
        "resume": folder,
        "hydra": {"run": {"dir": folder}, "output_subdir": None},
    }


def _logs_inside_run(logger: TargetConfig | None, run: Path) -> bool:
    if not logger or "log_dir" not in logger:
        return False
    return (run / str(logger.get("exp_name"))).is_dir()


def should_resume(config: TrainConfig, folder: Path) -> bool:
    """Return whether the job resumes a run in its folder. Raises `ValueError` if it may not write there at all."""
    resume = config["resume"]
    if resume == AUTO and is_run(folder):
        return True
    if resume in (None, False, AUTO):
        check_unused(folder)
        return False
    named_folder = Path(str(reveal(resume)))
    if named_folder.resolve() != folder.resolve():
        raise ValueError("resume= goes on the command line, since the run's own config then takes the place of yours")
    return True


def match_run_in_folder(config: TrainConfig, folder: Path) -> TrainConfig:
    """For `resume=auto`: return the config with the run's seed, if it has none of its own.

    Raises:
        ValueError: The folder's run has another env, algorithm or seed.
    """
    description = read_run(folder)
    config = config.copy()
    if config["seed"] is None:
        config["seed"] = description["seed"]

    stored_config = description["config"] if description["config"] else {}
    stored_identity = _identity_of(stored_config)
    for name, value in _identity_of(config).items():
        is_list_of_envs = isinstance(value, list)  # It has no single id to compare.
        if value != stored_identity[name] and not is_list_of_envs:
            raise ValueError(
                f"{folder} holds a run whose {name} is {stored_identity[name]}, not {value}. Choose another folder."
            )
    if (folder / "summary.json").exists() and config["total_frames"] == stored_config["total_frames"]:
        _warn_of_changes_too_late(config, stored_config, folder)
    return config


def _warn_of_changes_too_late(config: Mapping[str, Any], stored_config: Mapping[str, Any], folder: Path) -> None:
    """A finished run returns its summary at once, which could be taken for the result of the new settings."""
    changed = []
    for section in ("env", "algo", "collector"):
        given = comparable(config[section])
        stored = comparable(stored_config[section])
        if isinstance(given, dict) and isinstance(stored, dict):
            # The config of an earlier release has fewer keys.
            changed += [f"{section}.{key}" for key in stored if given.get(key) != stored[key]]
    if changed:
        warnings.warn(
            f"{folder} holds a finished run, so nothing is trained with the new {', '.join(changed)}. "
            "Choose another folder, or raise total_frames.",
            stacklevel=1,
        )


def _identity_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that make a run the one that it is."""
    env = config.get("env")
    algo = config.get("algo")
    env_name_key = "import_path" if is_placeholder(env) else "id"
    return {
        "env": env.get(env_name_key) if isinstance(env, dict) else env,
        "algo": algo.get("_target_") if isinstance(algo, dict) else algo,
        "seed": config.get("seed"),
    }


def with_policy_of_run(config: TrainConfig, source: Path, overrides: Sequence[str]) -> TrainConfig:
    """For `init_from`: return the config with the policy of another run, and the folders that its code may be in.

    Args:
        source: That run's folder, or one of its checkpoints.
        overrides: Those of the command line, which may not contradict that policy.
    """
    description = read_run(run_of(source) if source.is_file() else source)
    stored_config = _command_config(description)
    if stored_config is None:
        stored_config = {}

    if stored_config.get("policy"):
        policy = stored_config["policy"]
    elif description["policy"]:
        factory = description["policy"]
        policy = {"_target_": factory["id"], **callables_as_targets(factory["kwargs"])}
    else:
        raise ValueError(
            f"{source}'s policy has no importable factory. Start from it in Python: train(..., init_from=)."
        )

    for override in overrides:
        key = _key_of(override).lstrip("+~")
        option = _policy_option(key)
        if option and config["policy"].get(option) != policy.get(option):
            raise ValueError(
                f"the policy's options come from {source}, where {option} is {policy.get(option)}. Drop {key}."
            )

    config = config.copy()
    config["policy"] = policy
    config["python_path"] = without_repeats([*config["python_path"], *stored_config.get("python_path", ())])
    return config


def _policy_option(key: str) -> str | None:
    """Return the option of the policy that an override of this key sets, if it sets any."""
    if key == "policy":
        return "_target_"
    if key.startswith("policy."):
        _, option, *_ = key.split(".")
        return option
    return None


def _command_config(description: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a run's config if `rollspec train` made the run. One from Python may have any config, or none."""
    config = description["config"]
    if isinstance(config, dict) and "algo" in config:
        return config
    return None


def _key_of(override: str) -> str:
    key, _, _ = override.partition("=")
    return key
