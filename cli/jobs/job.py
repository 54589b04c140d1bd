"""Running one job: build what its config names, train, and print the summary. `rollspec train` calls `run_job`."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...collectors import keeping_workers
from ...common.arguments import whole_number
from ...common.global_rng import RngScope
from ...common.imports import import_large
from ...common.secrets import reveal, same_variables_throughout
from ...common.seeds import SeedPurpose, derive_seed, draw_seed
from ...common.text import format_table
from ...specs import EnvRecipe
from ..env_argument import recipe_from_config
from .hydra_output import write_hydra_files
from .objective import ObjectiveValue, choose_objective, objective_value
from .process_state import restoring_process_state
from .resuming import match_run_in_folder, should_resume, with_policy_of_run
from .targets import partial_from_config
from .train_config import AUTO, TrainConfig, resolve_config

if TYPE_CHECKING:
    from torch import nn

    from ...collectors import MultiSyncCollector

_SMALL_POLICY = 500_000  # With fewer parameters than this, a second thread only slows the learner.


class _Job(NamedTuple):
    """What is to be trained, and where."""

    config: TrainConfig
    folder: Path
    resumes: bool


class _Parts(NamedTuple):
    """What the config's targets have been turned into."""

    make_collector: Callable[..., MultiSyncCollector]
    make_algorithm: Callable[..., Any]
    policy_factory: Callable[..., Any]
    callbacks: list[Any]
    logger_factories: list[Callable[..., Any]]


@same_variables_throughout()
def run_job(composed: DictConfig) -> ObjectiveValue:
    """Train as the config says, in the folder that Hydra has chosen, and return the value of the objective."""
    with restoring_process_state():
        config = resolve_config(composed)
        # The process that workers are forked from starts here, so that it imports torch while this one does.
        with keeping_workers(for_collector=_likely_acts_in_workers(config)):
            job = _plan_job(config)
            sys.path += job.config["python_path"]
            envs = _env_recipes(job.config)
            import_large("rollspec.training")
            objective = choose_objective(job.config)
            summary = _run(job, envs, composed)
    print(_format_summary(summary))
    return objective_value(objective, summary)


def _likely_acts_in_workers(config: TrainConfig) -> bool:
    """Whether the collector will call the policy in its workers, as the presets do. A wrong guess wastes a process."""
    collector = _section(config["collector"])
    env = _section(config["env"])
    policy = _section(config["policy"])
    is_usual_collector = (
        collector.get("_target_") == "rollspec.collectors.MultiSyncCollector"
        and collector.get("device") == "cpu"
        and collector.get("inference") == "auto"
        and collector.get("num_workers") != 0
    )
    needs_special_workers = bool(env.get("environ") or env.get("isolated"))
    is_built_in_policy = str(policy.get("_target_")).startswith("rollspec.policies.")
    return is_usual_collector and is_built_in_policy and not needs_special_workers


def _section(value: object) -> Mapping[str, Any]:
    """A part of the config that is not a mapping, such as a list of envs, counts as empty."""
    return value if isinstance(value, dict) else {}


def _plan_job(config: TrainConfig) -> _Job:
    """Decide whether the job resumes, and take into its config what comes from a stored run. This writes nothing."""
    hydra_config = HydraConfig.get()
    folder = Path(hydra_config.runtime.output_dir)
    overrides = hydra_config.overrides.task
    resumes = should_resume(config, folder)
    init_from = config.get("init_from")
    if resumes and config["resume"] == AUTO:
        config = match_run_in_folder(config, folder)
        if init_from is not None:
            # The run took on that policy when it began, and the other run may be gone by now.
            config = with_policy_of_run(config, folder, overrides)
    elif not resumes and init_from is not None:
        config = with_policy_of_run(config, Path(str(init_from)), overrides)
    return _Job(config, folder, resumes)


def _env_recipes(config: TrainConfig) -> EnvRecipe | list[EnvRecipe]:
    env = config["env"]
    if isinstance(env, list):
        return [recipe_from_config(item) for item in env]
    return recipe_from_config(env)


def _run(job: _Job, envs: EnvRecipe | list[EnvRecipe], composed: DictConfig) -> dict[str, Any]:
    """Open the collector, train, and return the summary."""
    config = job.config
    parts = _build_parts(config)
    # The process's state is noted a second time, because torch's threads could not be read before it was imported.
    with (
        restoring_process_state(),
        parts.make_collector(
            envs, policy_factory=parts.policy_factory, total_frames=config["total_frames"], seed=config["seed"]
        ) as collector,
    ):
        _set_learner_threads(config["threads"], collector.policy)
        print(f"Writing to {job.folder}", file=sys.stderr)
        if not job.resumes:
            write_hydra_files(composed, job.folder)
        try:
            return _train(job, parts, collector)
        except (KeyboardInterrupt, SystemExit):
            resume_argument = shlex.quote(f"resume={job.folder}")
            print(f"Stopped. To go on: rollspec train {resume_argument}", file=sys.stderr)
            raise


def _build_parts(config: TrainConfig) -> _Parts:
    seed = draw_seed() if config["seed"] is None else whole_number("seed", config["seed"], 0)
    # A network that the config nests in one of these three is built now, so its weights must follow from the seed.
    with RngScope(derive_seed(seed, SeedPurpose.FACTORY, 1)):
        make_collector = partial_from_config(config["collector"], "collector")
        make_algorithm = partial_from_config(config["algo"], "algo")
        policy_factory = partial_from_config(config["policy"], "policy")

    callbacks = []
    if config["callbacks"]:
        for name, callback_config in config["callbacks"].items():
            if callback_config:  # An override can turn a callback off with null.
                make_callback = partial_from_config(callback_config, f"callbacks.{name}")
                callbacks.append(make_callback())
    logger_factories: list[Callable[..., Any]] = []
    if config["logger"]:
        logger_factories.append(partial_from_config(config["logger"], "logger"))
    return _Parts(make_collector, make_algorithm, policy_factory, callbacks, logger_factories)


def _set_learner_threads(threads: int | str, policy: nn.Module) -> None:
    import torch

    num_parameters = sum(parameter.numel() for parameter in policy.parameters())
    if threads != "auto":
        torch.set_num_threads(whole_number("threads", threads, 1))
    elif num_parameters < _SMALL_POLICY:
        torch.set_num_threads(1)


def _train(job: _Job, parts: _Parts, collector: MultiSyncCollector) -> dict[str, Any]:
    from ...training import train

    config = job.config
    init_from = config.get("init_from")
    return train(
        collector,
        parts.make_algorithm,
        job.folder,
        resume=job.resumes,
        init_from=None if init_from is None else str(init_from),
        checkpoint_every=config["checkpoint"]["every"],
        keep_checkpoints=config["checkpoint"]["keep"],
        evaluation=reveal(config["eval"]),
        replays=reveal(config["replays"]),
        trackers=config["trackers"],
        episode_keys=config["episode_keys"] if config["episode_keys"] else (),
        loggers=parts.logger_factories,
        callbacks=parts.callbacks,
        config={**config, "seed": collector.seed, "resume": None},  # The seed may have been drawn.
        progress=config["progress"],
    )


def _format_summary(summary: Mapping[str, Any]) -> str:
    rows = []
    for name, value in summary.items():
        text = f"{value:,.6g}" if isinstance(value, float) else str(value)
        rows.append((name, text))
    return format_table(rows)
