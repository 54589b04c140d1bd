"""`train`, which checks its arguments, builds the parts of a run, and has a `Trainer` run them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..collectors import MultiSyncCollector, keeping_workers
from ..common.arguments import check_is_list, whole_number
from ..common.callables import name_of
from ..common.global_rng import RngScope, seed_global_rngs
from ..common.launch import current_launch
from ..common.runs import check_unused
from ..common.secrets import same_variables_throughout
from ..common.seeds import SeedPurpose, derive_seed
from ..common.serializable import jsonable
from .algorithms.adapter import adapt
from .callbacks.base import Progress
from .callbacks.episode_replays import EpisodeReplayCallback, EpisodeReplayOptions
from .callbacks.evaluation import EvaluationCallback
from .callbacks.evaluator import EvalOptions, Evaluator
from .callbacks.options import options_from
from .callbacks.tuning import TuningCallback
from .callbacks.user_callbacks import UserCallbacks
from .ranks.ranks import ALONE, DEFAULT_TIMEOUT, Ranks, joined_ranks, learning_with
from .runs.description import RunInputs, sketch_algorithm, sketch_collector
from .runs.folder import Folder, RunFolder
from .runs.rank_states import learner_seed
from .runs.sketches import sketch
from .runs.start import choose_start
from .tracking.loggers import LoggerOrFactory, Loggers
from .tracking.run_log import RunLog
from .tracking.trackers import TrackerOptions, Trackers
from .trainer import Callbacks, CheckpointSchedule, Trainer

_POLICY_PARTS = (
    "Set `policy` to one that has it: actor_critic has .actor and .critic, q_network has .qvalue, and "
    "soft_actor_critic and deterministic_actor_critic have .actor and .qvalues."
)


@same_variables_throughout()
def train(
    collector: MultiSyncCollector,
    algorithm: Callable[..., Any],
    folder: Folder,
    *,
    resume: bool = False,
    init_from: Folder | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    evaluation: Mapping[str, Any] | None = None,
    replays: Mapping[str, Any] | None = None,
    trackers: Mapping[str, TrackerOptions | None] | None = None,
    episode_keys: Sequence[str] = (),
    loggers: Sequence[LoggerOrFactory] = (),
    callbacks: Sequence[Any] = (),
    config: Mapping[str, Any] | None = None,
    progress: bool = True,
    rank_timeout: float = DEFAULT_TIMEOUT,
) -> dict[str, Any]:
    """Train the collector's policy for its `total_frames`, write a run folder, and return the summary.

    Ctrl-C, SIGTERM and SIGUSR1 write a checkpoint after the current batch, and then raise `KeyboardInterrupt` or
    `SystemExit`. The collector is left open. Under `torchrun`, collectors that were given a `rank` and a `world_size`
    train one run, in rank 0's folder.

    Args:
        collector: With a policy or a factory, and an end.
        algorithm: Called with the policy and the specs: `PPO`, or `partial(PPO, lr=1e-3)`. What it returns
            needs `update(batch, done)`, `state_dict()` and `load_state_dict(state)`.
        folder: The run folder.
        resume: Go on from the folder's latest checkpoint.
        init_from: Another run, or one of its checkpoints, whose weights and normalisation this one starts from. A
            collector with no policy gets that run's.
        checkpoint_every: Frames between evaluations and checkpoints. By default a tenth of the run.
        keep_checkpoints: How many to keep besides the best.
        evaluation: `episodes`, `final_episodes`, `key`, `greedy`, `num_envs`, `max_steps`, `env_attrs`, `env`.
        replays: Episode replays for each checkpoint: `count` (5), `seed`, `video`, `opponent`.
        trackers: By name, each with `key`, `statistic`, `window` and `per`.
        episode_keys: Final-info keys to record for each episode.
        loggers: TorchRL loggers, or functions that build one.
        callbacks: Objects with any of the hooks of `Callback`.
        config: JSON data to store in `run.json` and give to the loggers.
        progress: Show a progress bar.
        rank_timeout: Seconds that a rank waits for another, before it raises `ConnectionError`.

    Raises:
        ValueError: An option is wrong, or the folder holds a run and `resume` is False.
    """
    check_is_list("callbacks", callbacks)
    check_is_list("loggers", loggers)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(_ranks_of(collector, rank_timeout))
        run = RunFolder(ranks.broadcast(folder))
        ranks.on_rank_0(lambda: _check_can_train(collector, run, resume, init_from))
        start = choose_start(collector, run, resume, init_from, ranks)

        checkpoints = _checkpoint_schedule(checkpoint_every, keep_checkpoints, collector.total_frames)
        evaluator = Evaluator(collector, options_from(EvalOptions, evaluation, "evaluation"))
        replay_options = options_from(EpisodeReplayOptions, replays, "replays")

        ranks.on_rank_0(lambda: stack.enter_context(run.locked()))
        stack.enter_context(keeping_workers())
        stack.enter_context(RngScope(derive_seed(collector.seed, SeedPurpose.LEARNER)))
        learner = _build_learner(algorithm, collector, ranks)  # The envs may still be starting meanwhile.
        log = RunLog(run, Trackers(trackers, collector.specs.groups), Loggers(loggers), episode_keys)
        collector.wait_for_envs()
        adapted = adapt(learner, ranks)
        adapted.attach_collector(collector)

        sketches = {
            **sketch_collector(collector, start),
            "algo": sketch_algorithm(algorithm, learner, adapted.settings),
            "callbacks": sketch(callbacks),
            "checkpoint": {"every": sketch(checkpoint_every)},
            "trackers": jsonable(trackers) if trackers else {},
        }
        inputs = RunInputs(start, algorithm, evaluator.stored_options(), config, sketches)
        all_callbacks = Callbacks(
            tuning=TuningCallback(adapted, run, log),
            user=UserCallbacks(callbacks, evaluates=evaluator.options.episodes > 0),
            evaluation=EvaluationCallback(evaluator, run.checkpoints, log),
            episode_replays=EpisodeReplayCallback(replay_options, evaluator, run, log),
        )
        first_progress = Progress(run.path, collector, learner, frames=int(collector.stats()["frames"]), ranks=ranks)
        trainer = Trainer(first_progress, adapted, run, log, all_callbacks, checkpoints)
        stack.callback(evaluator.close)
        return trainer.train(inputs, show_progress=progress and ranks.rank == 0)


@contextlib.contextmanager
def _ranks_of(collector: MultiSyncCollector, timeout: float) -> Iterator[Ranks]:
    """Join the processes whose collectors have the other shares of the envs, if there are any."""
    launch = current_launch()
    if collector.world_size == 1:
        if launch.world_size > 1:
            warnings.warn(
                "this rank trains alone. For one run, give the collector rank= and world_size=.", stacklevel=1
            )
        yield ALONE
        return
    if (collector.rank, collector.world_size) != (launch.rank, launch.world_size):
        raise ValueError(
            f"the collector is for rank {collector.rank} of {collector.world_size}, but this process is rank "
            f"{launch.rank} of {launch.world_size}. Start it with torchrun, and give it RANK and WORLD_SIZE."
        )
    with joined_ranks(timeout) as ranks:
        own = {name: getattr(collector, name) for name in ("seed", "num_envs", "frames_per_batch", "total_frames")}
        first = ranks.broadcast(own)
        if own != first:
            raise ValueError(f"every rank's collector needs the same {first}, and rank {ranks.rank}'s has {own}")
        yield ranks


def _check_can_train(collector: MultiSyncCollector, run: RunFolder, resume: bool, init_from: Folder | None) -> None:
    can_get_policy_from_run = resume or bool(init_from)
    if collector.total_frames <= 0 or (collector.policy is None and not can_get_policy_from_run):
        raise ValueError("training needs a collector with a policy or a policy_factory, and positive total_frames")
    if resume:
        return
    check_unused(run.path)
    if collector.stats()["frames"] >= collector.total_frames:
        raise ValueError("the collector has already given all its total_frames")


def _checkpoint_schedule(every: int | None, keep: int, total_frames: int) -> CheckpointSchedule:
    if not every:
        every = max(total_frames // 10, 1)
    return CheckpointSchedule(whole_number("checkpoint_every", every, 1), whole_number("keep_checkpoints", keep, 1))


def _build_learner(algorithm: Callable[..., Any], collector: MultiSyncCollector, ranks: Ranks) -> Any:
    try:
        with learning_with(ranks):
            learner = algorithm(collector.policy, collector.specs)
    except AttributeError as error:
        if error.obj is collector.policy:
            error.add_note(f"{name_of(algorithm)} needs a policy with `.{error.name}`. {_POLICY_PARTS}")
        raise
    if ranks.rank > 0:  # Each rank draws minibatches and noise of its own.
        seed_global_rngs(learner_seed(collector.seed, 0, ranks.rank))
    return learner
