"""The training loop that every algorithm shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..collectors import MultiSyncCollector, keeping_workers
from ..common.arguments import whole_number
from ..common.global_rng import RngScope
from ..common.runs import check_unused
from ..common.seeds import SeedPurpose, derive_seed
from .algorithms.base import Algorithm
from .callbacks.episode_replays import ReplayOptions, Replays
from .callbacks.evaluation import EvalOptions, Evaluator
from .callbacks.options import options_from
from .runs.folder import Folder, RunFolder
from .runs.stored_policy import describe_factory
from .runs.warm_start import own_origin, pass_on_statistics, resumed_origin, start_from
from .signals import deferred_signals, sole_writer
from .tracking.progress_bar import progress_bar
from .tracking.trackers import Trackers
from .trainer import Progress, Session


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
    trackers: Mapping[str, Mapping[str, Any] | None] | None = None,
    episode_keys: Sequence[str] = (),
    loggers: Sequence[Any] = (),
    callbacks: Sequence[Any] = (),
    config: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train the collector's policy for its `total_frames`, write a run folder, and return the summary.

    Ctrl-C and SIGTERM write a checkpoint after the current batch, and then raise `KeyboardInterrupt` or
    `SystemExit`. The collector is left open.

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
        evaluation: `episodes`, `final_episodes`, `key`, `greedy`, `num_envs`, `max_steps`, `env_attrs`.
        replays: For each checkpoint: `count` (5), `seed`, `video`, `opponent`.
        trackers: By name, each with `key`, `statistic`, `window` and `per`.
        episode_keys: Final-info keys to record for each episode.
        loggers: TorchRL loggers, or functions that build one.
        callbacks: Objects with any of `before_training(progress)`, `after_update(progress, metrics)`,
            `after_checkpoint(progress, path)`, and `state_dict()` with `load_state_dict(state)`.
        config: JSON data to store in `run.json` and give to the loggers.
        progress: Show a progress bar.

    Raises:
        ValueError: An option is wrong, or the folder holds a run and `resume` is False.
    """
    if collector.total_frames <= 0 or (collector.policy is None and not (init_from or resume)):
        raise ValueError("training needs a collector with a policy or a policy_factory, and positive total_frames")
    run = RunFolder(folder)
    if not resume:
        check_unused(run.path)
    if not resume and collector.stats()["frames"] >= collector.total_frames:
        raise ValueError("the collector has already given all its total_frames")
    inherits, inherited = False, None
    if init_from is not None and not (resume and run.checkpoints.numbered()):
        inherits, (origin, inherited) = True, start_from(init_from, collector)
    elif resume:
        origin = resumed_origin(run.description(), collector)
    else:
        origin = own_origin(collector)
        pass_on_statistics(collector)
    every = whole_number("checkpoint_every", checkpoint_every or max(collector.total_frames // 10, 1), 1)
    keep = whole_number("keep_checkpoints", keep_checkpoints, 1)
    evaluator = Evaluator(collector, options_from(EvalOptions, evaluation, "evaluation"))
    with sole_writer(run.path), keeping_workers(), RngScope(derive_seed(collector.seed, SeedPurpose.LEARNER)):
        state = Progress(
            run.path, collector, algorithm(collector.policy, collector.specs), int(collector.stats()["frames"])
        )
        if isinstance(state.algorithm, Algorithm) and isinstance(inherited, Mapping):
            state.algorithm.inherit(inherited)
        tracked = Trackers(trackers or {}, collector.specs.groups)
        session = Session(run, origin, state, evaluator, tracked, episode_keys, callbacks, keep)
        session.callbacks.append(
            Replays(run, evaluator, options_from(ReplayOptions, replays, "replays"), session.log_file)
        )
        source = init_from or (run.description().get("init_from") if resume else None)
        about = {"algorithm": describe_factory(algorithm), "init_from": source and str(source)}
        with session.opened(loggers, config, about), deferred_signals() as stop:
            if inherits:
                session.write_checkpoint()  # from here on, the other run is not needed
            with progress_bar(state.frames, collector.total_frames, progress) as show:
                while state.frames < collector.total_frames and not stop:
                    metrics = session.advance()
                    due = state.frames % every < collector.frames_per_batch or state.frames >= collector.total_frames
                    if due:
                        metrics |= evaluator.during(state.frames)
                    session.record(metrics)
                    if due:
                        session.save()
                    show(metrics)
            if stop and session.unsaved:
                session.save()
            return {} if stop else session.summarize()
