"""`rollspec train`: compose a config with Hydra, and run it."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..common.arguments import whole_number
from ..common.files import read_json
from ..common.imports import import_large
from ..common.text import table
from .env_argument import recipe_from_config
from .errors import is_mistake

_GROUPS = ("env", "collector", "policy", "algo", "experiment")
_KEYS = {"env", "collector", "policy", "algo", "logger", "seed", "total_frames", "resume", "threads", "progress"}
_KEYS |= {"objective", "checkpoint", "eval", "replays", "trackers", "episode_keys", "callbacks", "python_path"}
_SMALL_POLICY = 500_000  # parameters, below which a second thread only slows the learner


def main(argv: Sequence[str]) -> None:
    arguments, name = list(argv), "train"
    if resumed := _values(arguments, r"\+*resume=(?!null$)"):
        name = "rollspec_resume"
        others = [argument for argument in arguments if not re.match(r"\+*resume=", argument)]
        ConfigStore.instance().store(name, _resumed_config(Path(resumed[-1]).resolve(), others))
        arguments = others
    for folder in _values(arguments, r"hydra\.run\.dir="):
        if Path(folder, "run.json").exists():  # now, before Hydra writes over that run's record of its overrides
            raise ValueError(f"{folder} already holds a run. Resume it, or choose another folder.")
    sys.argv[1:] = arguments
    hydra.main("pkg://rollspec.conf", name, version_base="1.3")(_job)()


def _values(overrides: Sequence[str], pattern: str) -> list[str]:
    """The values, without their quotes, of the overrides that begin with the pattern."""
    return [override.partition("=")[2].strip("'\"") for override in overrides if re.match(pattern, override)]


def _resumed_config(run: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """The run's own config, as a primary config that writes into the run again."""
    if not (run / "run.json").exists():
        raise ValueError(f"{run} is not a run folder: it has no run.json")
    config = read_json(run / "run.json", "rollspec-run", 1)["config"]
    if not isinstance(config, dict) or "algo" not in config:
        raise ValueError(f"{run} was trained from Python. Resume it there, with train(..., resume=True).")
    keys = [override.partition("=")[0].lstrip("+") for override in overrides]
    if fixed := [key for key in keys if key in (*_GROUPS, "seed", "hydra.run.dir", "-m", "--multirun")]:
        raise ValueError(f"a resumed run keeps its {fixed[0]}. Override single values, such as algo.lr=1e-4.")
    defaults: list[Any] = [
        "_self_",
        {"override hydra/job_logging": "none"},
        {"override hydra/hydra_logging": "none"},
    ]
    if "logger" in keys:
        del config["logger"]
        defaults.insert(1, {"logger": "csv"})
    elif "log_dir" in (logger := config["logger"] or {}) and (run / str(logger.get("exp_name"))).is_dir():
        logger["log_dir"] = str(run)  # its logs are in the run, which may have been moved or copied
    where = {"run": {"dir": _literal(str(run))}, "output_subdir": None}
    return {"defaults": defaults, **_literal(config), "resume": _literal(str(run)), "hydra": where}


def _literal(value: Any) -> Any:
    """Keep text that was already resolved from being read as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _job(config: DictConfig) -> Any:
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return _run(resolved, Path(HydraConfig.get().runtime.output_dir))
    except Exception as error:
        if not (is_mistake(error) or isinstance(error, OmegaConfBaseException)):
            raise
        raise CompactHydraException(f"rollspec train: {error}") from None


def _run(config: dict[str, Any], folder: Path) -> Any:
    for key in config.keys() - _KEYS:  # any other may be the user's own, for interpolations
        for close in difflib.get_close_matches(key, _KEYS, 1, 0.8):
            raise ValueError(f"there is no config key {key!r}. Did you mean {close}?")
    if config["resume"] and Path(str(config["resume"])).resolve() != folder.resolve():
        raise ValueError("resume= goes on the command line, since the run's own config then takes the place of yours")
    # A `_target_` may name a module beside the user's configs, also when the run is resumed or evaluated.
    folders = [source.path for source in HydraConfig.get().runtime.config_sources if source.provider == "command-line"]
    config["python_path"] = list(
        dict.fromkeys(str(Path(path).resolve()) for path in [*config["python_path"], *folders])
    )
    sys.path += config["python_path"]
    env = config["env"]
    envs = [recipe_from_config(item) for item in env] if isinstance(env, list) else recipe_from_config(env)
    if set(config["checkpoint"]) != {"every", "keep"}:
        raise ValueError(f"checkpoint has the keys every and keep, not {', '.join(config['checkpoint'])}")
    import_large("rollspec.training")
    import torch

    from ..training import train

    make_collector, algorithm, factory = (target(config[key], key) for key in ("collector", "algo", "policy"))
    callbacks = [target(item, f"callbacks.{name}")() for name, item in (config["callbacks"] or {}).items() if item]
    loggers = [target(config["logger"], "logger")] if config["logger"] else []
    with make_collector(
        envs, policy_factory=factory, total_frames=config["total_frames"], seed=config["seed"]
    ) as collector:
        small = sum(parameter.numel() for parameter in collector.policy.parameters()) < _SMALL_POLICY
        if config["threads"] != "auto" or small:
            torch.set_num_threads(1 if config["threads"] == "auto" else whole_number("threads", config["threads"], 1))
        print(f"Writing to {folder}", file=sys.stderr)
        try:
            summary = train(
                collector,
                algorithm,
                folder,
                resume=bool(config["resume"]),
                checkpoint_every=config["checkpoint"]["every"],
                keep_checkpoints=config["checkpoint"]["keep"],
                evaluation=config["eval"],
                replays=config["replays"],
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
    print(table([(name, f"{value:,.6g}" if isinstance(value, float) else value) for name, value in summary.items()]))
    if (objective := config["objective"]) not in summary and HydraConfig.get().mode.name == "MULTIRUN":  # type: ignore[union-attr]
        raise ValueError(f"the objective {objective!r} is not in the summary, which has {', '.join(summary)}")
    return summary.get(objective)


def target(config: Any, where: str) -> Callable[..., Any]:
    """A config with a `_target_` as a partial, its keys checked against the target's arguments."""
    from ..training.evaluator import check_flags

    if not isinstance(config, Mapping) or "_target_" not in config:
        raise ValueError(f"{where} needs a `_target_`")
    try:
        partial: functools.partial[Any] = hydra.utils.instantiate(_literal(config), _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{where}: {str(error).splitlines()[0]} {error.__cause__ or ''}") from None
    parameters = inspect.signature(partial.func).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in partial.keywords.keys() - parameters.keys():
            close = difflib.get_close_matches(key, parameters, 1)
            raise ValueError(
                f"{config['_target_']} takes no {where}.{key}." + "".join(f" Did you mean {c}?" for c in close)
            )
    check_flags(partial.func, partial.keywords, where)
    return partial
