"""One job: `plan_job` reads what Hydra has composed, and `run_job` builds what that names, and trains.

The command and `rollspec.train` both call the two, inside `job_scope`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ...collectors import keeping_workers
from ...common.arguments import whole_number
from ...common.global_rng import RngScope
from ...common.imports import import_large
from ...common.launch import current_launch
from ...common.machine import cores_per_rank
from ...common.secrets import reveal, same_variables_throughout
from ...common.seeds import SeedPurpose, derive_seed, draw_seed
from ..env_argument import env_from_argument, recipe_from_config
from .hydra_output import hydra_files, write_hydra_files
from .objective import ObjectiveValue, choose_objective, objective_value
from .process_state import restoring_process_state
from .python_objects import PythonObjects, is_placeholder, with_objects
from .resuming import match_run_in_folder, should_resume, with_policy_of_run
from .targets import partial_from_config
from .train_config import AUTO, TrainConfig, resolve_config

if TYPE_CHECKING:
    from torch import nn

    from ...collectors import MultiSyncCollector

_SMALL_POLICY = 500_000  # With fewer parameters than this, a second thread only slows the learner.


class Job(NamedTuple):
    """What is to be trained, and where. It needs nothing more of Hydra's state.

    Attributes:
        hydra_files: What goes into `.hydra/`, by file name.
        objects: Those that the config has placeholders for.
        callbacks: Those that were given as objects. They are called after the config's.
    """

    config: TrainConfig
    folder: Path
    resumes: bool
    is_in_sweep: bool
    hydra_files: Mapping[str, Any]
    objects: PythonObjects
    callbacks: Sequence[Any]


class JobResult(NamedTuple):
    """The run's summary, and the entry of it that a sweep optimises."""

    summary: dict[str, Any]
    objective: ObjectiveValue


class _Parts(NamedTuple):
    """What the config's targets have been turned into."""

    make_collector: Callable[..., MultiSyncCollector]
    make_algorithm: Callable[..., Any]
    policy_factory: Callable[..., Any]
    callbacks: list[Any]
    logger_factories: list[Callable[..., Any]]


@contextlib.contextmanager
def job_scope() -> Iterator[None]:
    """Keep a job from affecting whatever its process does next."""
    with same_variables_throughout(), restoring_process_state():
        yield


def plan_job(composed: DictConfig, objects: PythonObjects, callbacks: Sequence[Any] = ()) -> Job:
    """Decide whether the job resumes, and take into its config what comes from a stored run. This writes nothing."""
    config = resolve_config(composed)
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
    is_in_sweep = hydra_config.mode == RunMode.MULTIRUN
    return Job(config, folder, resumes, is_in_sweep, hydra_files(composed), objects, callbacks)


def run_job(job: Job, how_to_resume: str) -> JobResult:
    """Train as the config says. `how_to_resume` is printed if a signal stops the run."""
    # The process that workers are forked from starts here, so that it imports torch while this one does.
    with keeping_workers(for_collector=_likely_acts_in_workers(job.config)):
        sys.path += job.config["python_path"]
        envs = _envs_of(job.config["env"], job.objects)
        import_large("rollspec.training")
        objective = choose_objective(job.config, job.is_in_sweep)
        summary = _run(job, envs, how_to_resume)
    return JobResult(summary, objective_value(objective, summary))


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


def _envs_of(env: object, objects: PythonObjects) -> Any:
    """Return a recipe, or whatever was given in Python, or a list of those."""
    if isinstance(env, list):
        return [_envs_of(item, objects) for item in env]
    if is_placeholder(env):
        return with_objects(env, objects)
    return recipe_from_config(with_objects(env, objects))


def _evaluation_of(job: Job) -> dict[str, Any]:
    """Return `train`'s `evaluation`. A recipe keeps the templates of its secrets until its env is built."""
    options = dict(_section(job.config["eval"]))
    env = options.pop("env", None)
    if isinstance(env, str):
        env = env_from_argument(env)
    elif env is not None:
        env = _envs_of(env, job.objects)
    return {**with_objects(reveal(options), job.objects), "env": env}


def _run(job: Job, envs: Any, how_to_resume: str) -> dict[str, Any]:
    """Open the collector, train, and return the summary."""
    config = job.config
    parts = _build_parts(job)
    # The process's state is noted a second time, because torch's threads could not be read before it was imported.
    with (
        restoring_process_state(),
        parts.make_collector(
            envs,
            policy_factory=parts.policy_factory,
            total_frames=config["total_frames"],
            seed=config["seed"],
            **_options_of_rank(_section(config["collector"]).get("device")),
        ) as collector,
    ):
        _set_learner_threads(config["threads"], collector.policy)
        writes = current_launch().rank == 0
        if writes:
            print(f"Writing to {job.folder}{_note_on_ranks()}", file=sys.stderr)
        if writes and not job.resumes:
            write_hydra_files(job.hydra_files, job.folder)
        try:
            return _train(job, parts, collector)
        except (KeyboardInterrupt, SystemExit):
            if writes:
                print(f"Stopped. To go on: {how_to_resume}", file=sys.stderr)
            raise


def _options_of_rank(device: object) -> dict[str, Any]:
    """Under `torchrun`, a collector is given its share of the envs, and a GPU of its own if it is to use one."""
    import torch

    launch = current_launch()
    if launch.world_size == 1:
        return {}
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.world_size}
    if str(device).startswith("cuda:") and launch.local_world_size > 1:
        raise ValueError(f"collector.device={device} would put every rank on one GPU. Use collector.device=cuda.")
    if device == "cuda" and torch.cuda.is_available():
        num_gpus = torch.cuda.device_count()
        if launch.local_rank >= num_gpus:
            raise ValueError(f"each rank needs a GPU, and this host has {num_gpus}. Lower --nproc-per-node.")
        torch.cuda.set_device(launch.local_rank)
        options["device"] = f"cuda:{launch.local_rank}"
    return options


def _note_on_ranks() -> str:
    world_size = current_launch().world_size
    return "" if world_size == 1 else f", for {world_size} ranks"


def _build_parts(job: Job) -> _Parts:
    config = job.config
    seed = draw_seed() if config["seed"] is None else whole_number("seed", config["seed"], 0)
    # A network that the config nests in one of these three is built now, so its weights must follow from the seed.
    with RngScope(derive_seed(seed, SeedPurpose.FACTORY, 1)):
        make_collector = partial_from_config(config["collector"], "collector", job.objects)
        make_algorithm = partial_from_config(config["algo"], "algo", job.objects)
        policy_factory = partial_from_config(config["policy"], "policy", job.objects)

    callbacks = []
    if config["callbacks"]:
        for name, callback_config in config["callbacks"].items():
            if callback_config:  # An override can turn a callback off with null.
                make_callback = partial_from_config(callback_config, f"callbacks.{name}", job.objects)
                callbacks.append(make_callback())
    logger_factories: list[Callable[..., Any]] = []
    if config["logger"]:
        logger_factories.append(partial_from_config(config["logger"], "logger", job.objects))
    return _Parts(make_collector, make_algorithm, policy_factory, [*callbacks, *job.callbacks], logger_factories)


def _set_learner_threads(threads: int | str, policy: nn.Module) -> None:
    import torch

    num_parameters = sum(parameter.numel() for parameter in policy.parameters())
    if threads != "auto":
        torch.set_num_threads(whole_number("threads", threads, 1))
    elif num_parameters < _SMALL_POLICY:
        torch.set_num_threads(1)
    elif current_launch().local_world_size > 1:
        torch.set_num_threads(cores_per_rank())


def _train(job: Job, parts: _Parts, collector: MultiSyncCollector) -> dict[str, Any]:
    from ...training import train
    from ...training.ranks.ranks import DEFAULT_TIMEOUT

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
        evaluation=_evaluation_of(job),
        replays=reveal(config["replays"]),
        trackers=config["trackers"],
        episode_keys=config["episode_keys"] if config["episode_keys"] else (),
        loggers=parts.logger_factories,
        callbacks=parts.callbacks,
        config={**config, "seed": collector.seed, "resume": None},  # The seed may have been drawn.
        progress=config["progress"],
        rank_timeout=config.get("rank_timeout", DEFAULT_TIMEOUT),
    )
