"""`rollspec train`: compose a config with Hydra, and run it."""

from __future__ import annotations

import math
import re
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...collectors import keeping_workers
from ...common.arguments import whole_number
from ...common.global_rng import RngScope
from ...common.imports import import_large
from ...common.runs import check_unused, read_run, run_of
from ...common.secrets import conceal
from ...common.seeds import SeedPurpose, derive_seed, draw_seed
from ...common.text import format_table
from .. import register_resolvers
from ..env_argument import recipe_from_config
from ..jobs.surroundings import leaving_no_trace, record_overrides
from ..jobs.targets import check_nothing_is_dropped, literal, reading_files_as_saved, revealed, secret_variables, target
from ..mistakes import is_mistake

_GROUPS = ("env", "collector", "policy", "algo", "experiment")
_SMALL_POLICY = 500_000  # parameters, below which a second thread only slows the learner
_DEFAULT_OBJECTIVE = "eval_return_mean"


def main(argv: Sequence[str]) -> None:
    register_resolvers()
    arguments, name = list(argv), "train"
    resumed = [a.partition("=")[2].strip("'\"") for a in arguments if re.match(r"\+*resume=(?!null$)", a)]
    if resumed and (resumed[-1] != "auto" or Path("auto/run.json").exists()):
        name, arguments = "rollspec_resume", [a for a in arguments if not re.match(r"\+*resume=", a)]
        ConfigStore.instance().store(name, _resumed_config(Path(resumed[-1]).resolve(), arguments))
    with mock.patch.object(sys, "argv", [sys.argv[0], *arguments]), reading_files_as_saved(), leaving_no_trace():
        hydra.main("pkg://rollspec.conf", name, version_base="1.3")(_job)()


def _resumed_config(run: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """The run's own config, as a primary config that writes into the run again."""
    config = read_run(run)["config"]
    if not isinstance(config, dict) or "algo" not in config:
        raise ValueError(f"{run} was trained from Python. Resume it there, with train(..., resume=True).")
    keys = [override.partition("=")[0].lstrip("+") for override in overrides]
    if fixed := [key for key in keys if key in (*_GROUPS, "seed", "hydra.run.dir", "-m", "--multirun")]:
        raise ValueError(f"a resumed run keeps its {fixed[0]}. Override single values, such as algo.lr=1e-4.")
    defaults: list[Any] = ["_self_", {"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    if "logger" in keys:
        del config["logger"]
        defaults.insert(1, {"logger": "csv"})
    elif "log_dir" in (logger := config["logger"] or {}) and (run / str(logger.get("exp_name"))).is_dir():
        logger["log_dir"] = str(run)  # its logs are in the run, which may have been moved or copied
    where = {"run": {"dir": literal(str(run))}, "output_subdir": None}
    return {"defaults": defaults, **literal(config), "resume": literal(str(run)), "hydra": where}


def _job(composed: DictConfig) -> Any:
    try:
        with leaving_no_trace():
            config = _resolved(composed)
            with keeping_workers(for_collector=_acts_in_workers(config)):
                return _run(composed, config, Path(HydraConfig.get().runtime.output_dir))
    except Exception as error:
        if not (is_mistake(error) or isinstance(error, OmegaConfBaseException)):
            raise
        raise CompactHydraException(f"rollspec train: {error}") from None


def _resolved(composed: DictConfig) -> dict[str, Any]:
    """Plain data, in which the environment's secrets are templates."""
    runtime = HydraConfig.get().runtime
    raw: Any = OmegaConf.to_container(composed)
    folders = [source.path for source in runtime.config_sources if source.provider == "command-line"]
    if raw["resume"] in (None, "auto"):
        check_nothing_is_dropped(raw, runtime.choices, folders)
    # A `_target_` may name a module beside the user's configs, also when the run is resumed or evaluated.
    paths = list(dict.fromkeys(str(Path(path).resolve()) for path in [*composed.python_path, *folders]))
    with mock.patch.object(sys, "path", sys.path + paths):  # a resolver may build the env
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if set(config["checkpoint"]) != {"every", "keep"}:
        raise ValueError(f"checkpoint has the keys every and keep, not {', '.join(config['checkpoint'])}")
    return conceal(config, set(secret_variables(raw)), typed=False) | {"python_path": paths}  # type: ignore[no-any-return]


def _resumes(config: dict[str, Any], folder: Path) -> bool:
    """Raise unless the job may write into the folder."""
    if config["resume"] == "auto" and (folder / "run.json").exists():
        stored = (run := read_run(folder))["config"] or {}
        config["seed"] = run["seed"] if config["seed"] is None else config["seed"]
        for part, key in [("env", "id"), ("algo", "_target_"), ("seed", None)]:
            old, new = (v.get(key) if isinstance(v := side.get(part), dict) else v for side in (stored, config))
            if old != new and not isinstance(new, list):
                raise ValueError(f"{folder} holds a run whose {part} is {old}, not {new}. Choose another folder.")
        return True
    if config["resume"] in (None, False, "auto"):
        check_unused(folder)
        return False
    if Path(str(revealed(config["resume"]))).resolve() != folder.resolve():
        raise ValueError("resume= goes on the command line, since the run's own config then takes the place of yours")
    return True


def _take_policy(config: dict[str, Any], source: Path) -> None:
    """Put another run's policy in the config, with the folders that its code may be in."""
    run = read_run(run_of(source) if source.is_file() else source)
    stored = run["config"] if isinstance(run["config"], dict) and "algo" in run["config"] else {}
    if not (
        policy := stored.get("policy")
        or (run["policy"] and {"_target_": run["policy"]["id"], **run["policy"]["kwargs"]})
    ):
        raise ValueError(
            f"{source}'s policy has no importable factory. Start from it in Python: train(..., init_from=)."
        )
    for key in (override.partition("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task):
        name = "_target_" if key == "policy" else key.split(".")[1] if key.startswith("policy.") else None
        if name and config["policy"].get(name) != policy.get(name):
            raise ValueError(
                f"the policy's options come from {source}, where {name} is {policy.get(name)}. Drop {key}."
            )
    config |= {
        "policy": policy,
        "python_path": list(dict.fromkeys([*config["python_path"], *stored.get("python_path", ())])),
    }


def _acts_in_workers(config: Mapping[str, Any]) -> bool:
    """As the presets do. A wrong guess only wastes a process."""
    collector, policy, env = (
        part if isinstance(part := config[key], dict) else {} for key in ("collector", "policy", "env")
    )
    usual = {"_target_": "rollspec.collectors.MultiSyncCollector", "device": "cpu", "inference": "auto"}
    plain = collector.get("num_workers") != 0 and not (env.get("environ") or env.get("isolated"))
    return plain and usual.items() <= collector.items() and str(policy.get("_target_")).startswith("rollspec.policies.")


def _run(composed: DictConfig, config: dict[str, Any], folder: Path) -> Any:
    resume, objective, env = _resumes(config, folder), _objective(config), config["env"]
    if (init_from := config.get("init_from")) is not None and (not resume or config["resume"] == "auto"):
        _take_policy(config, folder if resume else Path(str(init_from)))
    sys.path += config["python_path"]
    envs = [recipe_from_config(item) for item in env] if isinstance(env, list) else recipe_from_config(env)
    import_large("rollspec.training")
    import torch

    from ...training import train

    with RngScope(
        derive_seed(
            draw_seed() if config["seed"] is None else whole_number("seed", config["seed"], 0), SeedPurpose.FACTORY, 1
        )
    ):
        # A network that the config nests in one of these is built now.
        make_collector, algorithm, factory = (target(config[key], key) for key in ("collector", "algo", "policy"))
    callbacks = [target(item, f"callbacks.{name}")() for name, item in (config["callbacks"] or {}).items() if item]
    loggers = [target(config["logger"], "logger")] if config["logger"] else []
    options = {"policy_factory": factory, "total_frames": config["total_frames"], "seed": config["seed"]}
    with leaving_no_trace(), make_collector(envs, **options) as collector:  # again, now that torch is there
        small = sum(parameter.numel() for parameter in collector.policy.parameters()) < _SMALL_POLICY
        if config["threads"] != "auto" or small:
            torch.set_num_threads(1 if config["threads"] == "auto" else whole_number("threads", config["threads"], 1))
        print(f"Writing to {folder}", file=sys.stderr)
        if not resume:
            record_overrides(composed, folder)
        try:
            summary = train(
                collector,
                algorithm,
                folder,
                resume=resume,
                init_from=None if init_from is None else str(init_from),
                checkpoint_every=config["checkpoint"]["every"],
                keep_checkpoints=config["checkpoint"]["keep"],
                evaluation=revealed(config["eval"]),
                replays=revealed(config["replays"]),
                trackers=config["trackers"],
                episode_keys=config["episode_keys"] or (),
                loggers=loggers,
                callbacks=callbacks,
                config=config | {"seed": collector.seed, "resume": None},
                progress=config["progress"],
            )
        except (KeyboardInterrupt, SystemExit):
            print(f"Stopped. To go on: rollspec train {shlex.quote(f'resume={folder}')}", file=sys.stderr)
            raise
    print(
        format_table(
            [(name, f"{value:,.6g}" if isinstance(value, float) else value) for name, value in summary.items()]
        )
    )
    if isinstance(objective, list):
        return [summary.get(name, math.nan) for name in objective]
    return summary.get(objective, math.nan)


def _objective(config: Mapping[str, Any]) -> Any:
    """The summary's entry or entries that the job is to return. In a sweep, one that it will lack is an error."""
    objective, evaluation = config["objective"], config["eval"] or {}
    names = ["frames", "seconds", "seed", "episodes", "best_frames"]
    trackers = {"return_mean": True, "length_mean": True} | (config["trackers"] or {})
    names += [name for name, options in trackers.items() if options is not None]
    if episodes := evaluation.get("final_episodes", 100):
        keys = dict.fromkeys(["return", evaluation.get("key") or "return"])
        statistics = ["mean", "standard_error"][: 1 + (episodes != 1)]
        names += ["eval_episodes", "eval_length_mean", *(f"eval_{key}_{name}" for key in keys for name in statistics)]
    elif objective == _DEFAULT_OBJECTIVE:
        return "return_mean"
    for name in objective if isinstance(objective, list) else [objective]:
        # A group of agents has its own, and only the env can say which groups there are.
        if name is not None and name not in names and not re.fullmatch(r"(eval_)?return_.+_mean", str(name)):
            message = f"the objective {name!r} will not be in the summary, which has {', '.join(names)}"
            if HydraConfig.get().mode.name == "MULTIRUN":  # type: ignore[union-attr]
                raise ValueError(message)
            warnings.warn(message, stacklevel=1)
    return objective
