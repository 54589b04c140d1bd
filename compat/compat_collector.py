"""What all the collectors of this package share: counting frames, handing out batches, and TorchRL's other methods."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import ReplayBuffer
from torchrl.envs import ExplorationType
from torchrl.envs.transforms import PolicyVersion

from ..common.arguments import whole_number
from ..common.keys import as_key
from ..common.refusals import Fixed, Refused
from .background import BackgroundThread
from .policy_caller import keywords_in
from .policy_lifecycle import GivenWeights, read_weights_update
from .progress import Progress, Stats
from .rollout_options import BatchRequest
from .torchrl_arguments import CollectorArguments, UserPolicy
from .trajectory_tracking import TrajectoryAssembler, pad_and_stack

Hook: TypeAlias = Callable[..., None] | None


class CompatCollector(BaseCollector):
    """Hands out the batches that a subclass collects, or writes them to a replay buffer.

    The public attributes are TorchRL's. A subclass adds `policy`, `requested_frames_per_batch` and the devices.
    """

    requested_frames_per_batch: int
    _num_workers = 1

    reset_when_done = Fixed(True)
    local_init_rb = Fixed(True)
    compact_obs = Fixed(False)
    interruptor = Fixed(None)
    weight_updater = Fixed(None)
    enable_profile = Refused("Use torch.profiler.")
    register_scheme_receiver = Refused("Give the weights to update_policy_weights_.")

    def __init__(self, arguments: CollectorArguments) -> None:
        # `BaseCollector.__init__` is not called. It only makes shared counters, which would leave a process behind.
        self.closed = False
        self.device = arguments.device
        self.reset_at_each_iter = arguments.reset_at_each_iter
        self.total_frames = _frame_limit(arguments.total_frames)
        self.init_random_frames = 0
        if arguments.init_random_frames is not None:
            self.init_random_frames = max(int(arguments.init_random_frames), 0)
        self.exploration_type = arguments.exploration_type
        if self.exploration_type is None:
            self.exploration_type = ExplorationType.RANDOM
        self.policy_version_tracker = _version_tracker(arguments.track_policy_version)

        self._hooks: dict[str, Hook] = {
            "pre_collect_hook": arguments.pre_collect_hook,
            "post_collect_hook": arguments.post_collect_hook,
        }
        self.postproc = arguments.postproc
        self.split_trajs = bool(arguments.split_trajs)
        self.replay_buffer = arguments.replay_buffer
        self.trajs_per_batch = arguments.trajs_per_batch
        if self.trajs_per_batch:
            self.trajs_per_batch = whole_number("trajs_per_batch", self.trajs_per_batch, 1)
        _check_output_arguments(arguments)
        self.traj_format = "cat" if arguments.traj_format == "cat" else "padded"
        self.extend_buffer = arguments.extend_buffer
        self.replay_write_mode = _replay_write_mode(arguments)

        # These only show the arguments. Setting one later has no effect, here or in TorchRL.
        self.max_frames_per_traj = int(arguments.max_frames_per_traj or 0)
        self.set_truncated = arguments.set_truncated
        self.trust_policy = bool(arguments.trust_policy)
        self.compiled_policy = arguments.compile_policy not in (None, False)
        self.compiled_policy_kwargs = keywords_in(arguments.compile_policy)
        self.cudagraphed_policy = arguments.cudagraph_policy not in (None, False)
        self.cudagraphed_policy_kwargs = keywords_in(arguments.cudagraph_policy)
        self.no_cuda_sync = arguments.no_cuda_sync
        self.trajs_per_write = arguments.trajs_per_write
        self.worker_idx = arguments.worker_idx

        # `BaseCollector.stats` reads these two, under these names. `_iter` is the index of the last batch.
        self._frames = 0
        self._iter = -1

        self._arguments = arguments
        self._progress = Progress()
        self._trajectories = TrajectoryAssembler(self._progress)
        self._background = BackgroundThread()
        self._stopping = False
        self._interrupted = False

    # What a subclass provides.

    @abstractmethod
    def reset(self) -> None:
        """Begin new episodes in all envs, and call `_forget_episodes`."""

    @abstractmethod
    def _collect(self) -> list[TensorDictBase]:
        """Return the next batch. There are several only if each worker's is to go into the replay buffer by itself."""

    @abstractmethod
    def _first_policy(self) -> UserPolicy:
        """Return the policy that acts, or with workers the one that the first worker has a copy of."""

    @abstractmethod
    def _update_weights(self, source: GivenWeights | None) -> None:
        """Act with these weights from now on. With None, act with the current weights of the user's policy."""

    @abstractmethod
    def _close(self, close_env: bool) -> None:
        """Release the env or the workers. This is called once."""

    # Handing out batches.

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        if self.closed:
            raise RuntimeError("this collector has been shut down")
        return self.iterator()

    def __len__(self) -> int:
        if self.total_frames == math.inf:
            raise RuntimeError("a collector with no total_frames has no length")
        return math.ceil(self.total_frames / self.requested_frames_per_batch)

    def __bool__(self) -> bool:
        """Python would otherwise ask `__len__`, which may raise."""
        return True

    def iterator(self) -> Iterator[TensorDictBase | None]:
        """Yield batches. With a replay buffer they go there, and None is yielded."""
        while self._frames < self.total_frames and not self._stopping:
            with self._background.turn():
                if self._stopping:
                    return
                try:
                    with self._interruptible():
                        outputs = self._next_outputs()
                except Exception:
                    self._stopping = True
                    self.closed = True
                    self._close(close_env=True)
                    raise
            yield from outputs

    def next(self) -> TensorDictBase | None:
        try:
            return super().next()
        except KeyboardInterrupt:
            # That has ended the generator which `BaseCollector` keeps, and it would answer None from now on.
            self._iterator = None
            raise

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Ctrl-C in this block loses steps that the envs have taken. So the next such block begins new episodes."""
        frames = self._frames
        last_index = self._iter
        try:
            if self._interrupted:
                self.reset()
            yield
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = True
            self._frames = frames
            self._iter = last_index
            raise

    def _forget_episodes(self) -> None:
        self._trajectories.clear()
        self._interrupted = False

    def _next_outputs(self) -> list[TensorDictBase | None]:
        """Collect once, and return what is to be yielded. With `trajs_per_batch`, that is any number of batches."""
        self._iter += 1
        collected = self._collect()
        num_frames = sum(batch.numel() for batch in collected)
        self._frames += num_frames
        self._progress.stepped_frames += num_frames

        batches = [self._postprocess(batch) for batch in collected]
        if self.trajs_per_batch or self.replay_write_mode == "trajectory":
            batches = self._regroup_by_trajectory(batches)
        if self.replay_buffer is None:
            return batches
        for batch in batches:
            _write_to_buffer(self.replay_buffer, batch, self.extend_buffer)
            self._progress.replay_written_frames += batch.numel()
        return [None]

    def _postprocess(self, batch: TensorDictBase) -> TensorDictBase:
        if self.split_trajs:
            batch = split_trajectories(batch, prefix="collector")
        if self.postproc is None:
            return batch
        if isinstance(self.postproc, torch.nn.Module) and batch.device is not None:
            self.postproc.to(batch.device)
        return _without_private_keys(self.postproc(batch))

    def _regroup_by_trajectory(self, batches: list[TensorDictBase]) -> list[TensorDictBase]:
        """Return batches of `trajs_per_batch` whole trajectories, or each trajectory alone for a replay buffer."""
        for batch in batches:
            self._trajectories.add(batch, keep_unfinished=not self.reset_at_each_iter)
        if self.replay_buffer is not None:
            return self._trajectories.take(self._trajectories.num_finished)

        assert self.trajs_per_batch is not None
        join = torch.cat if self.traj_format == "cat" else pad_and_stack
        regrouped = []
        while self._trajectories.num_finished >= self.trajs_per_batch:
            regrouped.append(join(self._trajectories.take(self.trajs_per_batch)))
        return regrouped

    def _request_for(self, num_frames: int, random_actions: bool) -> BatchRequest:
        return BatchRequest(
            num_frames, random_actions, self.exploration_type, self.reset_at_each_iter, self.policy_version
        )

    def _needs_random_actions(self, uncounted_frames: int = 0) -> bool:
        """Whether the next batch is within `init_random_frames`. `uncounted_frames` are about to be handed out."""
        if self.replay_buffer is not None:
            return bool(self.replay_buffer.write_count < self.init_random_frames)
        return self._frames + uncounted_frames < self.init_random_frames

    # The hooks, which a subclass with workers has to send to them.

    @property
    def pre_collect_hook(self) -> Hook:
        return self._hooks["pre_collect_hook"]

    @pre_collect_hook.setter
    def pre_collect_hook(self, hook: Hook) -> None:
        self._set_hook("pre_collect_hook", hook)

    @property
    def post_collect_hook(self) -> Hook:
        return self._hooks["post_collect_hook"]

    @post_collect_hook.setter
    def post_collect_hook(self, hook: Hook) -> None:
        self._set_hook("post_collect_hook", hook)

    def _set_hook(self, name: str, hook: Hook) -> None:
        self._hooks[name] = hook

    # Collecting in the background.

    def start(self) -> None:
        """Collect into the replay buffer from a thread, until `async_shutdown` or `total_frames`."""
        if self.replay_buffer is None:
            raise RuntimeError("start() needs a replay_buffer")
        if not self.is_running():
            self._background.start(iter(self))

    def is_running(self) -> bool:
        return self._background.is_running()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Nothing is added to the replay buffer inside this block."""
        with self._background.turn():
            self._background.raise_any_error()
            yield

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        self._stopping = True
        self._background.join(timeout)
        try:
            if not self.closed:
                self.closed = True
                self._close(close_env)
            self._background.raise_any_error()
        except Exception:
            if raise_on_error:
                raise

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        self.shutdown(timeout, close_env)

    # The policy's weights and version.

    def update_policy_weights_(
        self,
        policy_or_weights: GivenWeights | None = None,
        *,
        weights: GivenWeights | None = None,
        policy: GivenWeights | None = None,
        policy_weights: GivenWeights | None = None,
        weights_dict: Mapping[str, GivenWeights] | None = None,
        model_id: str | None = None,
        worker_ids: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        """Copy in any weights that are given, and count a new policy version."""
        for name, value in kwargs.items():
            if value is not None:
                raise NotImplementedError(f"rollspec.compat does not support update_policy_weights_({name}=...)")
        if worker_ids is not None and not _names_all_workers(worker_ids, self._num_workers):
            raise NotImplementedError(f"rollspec.compat updates all workers at once, not worker_ids={worker_ids!r}")
        self._background.raise_any_error()

        sources = {
            "policy_or_weights": policy_or_weights,
            "weights": weights,
            "policy": policy,
            "policy_weights": policy_weights,
        }
        self._update_weights(read_weights_update(sources, model_id, weights_dict))
        self.increment_version()

    def increment_version(self) -> None:
        if self.policy_version_tracker is not None:
            self.policy_version_tracker.increment_version()

    @property
    def policy_version(self) -> int | str | None:
        if self.policy_version_tracker is None:
            return None
        version: int | str = self.policy_version_tracker.version
        return version

    def get_policy_version(self) -> int | str | None:
        return self.policy_version

    # The rest of TorchRL's interface.

    def getattr_policy(self, attr: str) -> Any:
        return getattr(self._first_policy(), attr)

    def getattr_rb(self, attr: str) -> Any:
        return getattr(self.replay_buffer, attr)

    def get_model(self, model_id: str) -> Any:
        """Return the policy, or what a path such as "env.transform[0]" leads to in this process."""
        model = super().get_distant_attr(model_id)
        if model is None and model_id == "policy":
            raise ValueError("this collector has no policy")
        return model

    def stats(self, workers: str = "aggregate") -> Stats:
        stats: Stats = super().stats(workers)
        if workers == "per_worker":
            return stats
        return dataclasses.asdict(self._progress) | stats

    def _counters_state(self) -> dict[str, Any]:
        """Return the part of `state_dict` that all collectors have."""
        state: dict[str, Any] = {"frames": self._frames, "iter": self._iter}
        state["collector_progress"] = dataclasses.asdict(self._progress)
        if self.policy_version_tracker is not None:
            state["policy_version"] = self.policy_version
        return state

    def _load_counters_state(self, state: Mapping[str, Any]) -> None:
        self._frames = state["frames"]
        self._iter = state["iter"]
        self._progress.load(state.get("collector_progress", {"stepped_frames": self._frames}))
        self._trajectories.clear()
        if self.policy_version_tracker is not None and "policy_version" in state:
            self.policy_version_tracker.version = state["policy_version"]


def _names_all_workers(worker_ids: int | Sequence[int], num_workers: int) -> bool:
    named = worker_ids if isinstance(worker_ids, Sequence) else [worker_ids]
    return set(named) == set(range(num_workers))


def _replay_write_mode(arguments: CollectorArguments) -> str | None:
    if arguments.replay_buffer is None or arguments.replay_write_mode is not None:
        return arguments.replay_write_mode
    return "trajectory" if arguments.trajs_per_batch else "rollout"


def _without_private_keys(batch: TensorDictBase) -> TensorDictBase:
    if not isinstance(batch, TensorDictBase):
        return batch
    private_keys = [key for key in batch.keys(include_nested=True) if as_key(key)[-1].startswith("_")]
    return batch.exclude(*private_keys) if private_keys else batch


def _frame_limit(total_frames: float | None) -> float:
    """Return a whole number, or infinity for any of the ways in which TorchRL's users say that there is no limit."""
    if total_frames is not None and 0 <= total_frames < math.inf:
        return int(total_frames)
    return math.inf


def _version_tracker(track_policy_version: bool | PolicyVersion) -> PolicyVersion | None:
    if track_policy_version is True:
        return PolicyVersion()
    if not track_policy_version:
        return None
    return track_policy_version


def _check_output_arguments(arguments: CollectorArguments) -> None:
    """Raise `ValueError` if the arguments about whole trajectories and the replay buffer do not fit together."""
    _check_choice("traj_format", arguments.traj_format, ("padded", "cat"))
    _check_choice("replay_write_mode", arguments.replay_write_mode, ("rollout", "trajectory"))
    if arguments.replay_write_mode is not None and arguments.replay_buffer is None:
        raise ValueError("replay_write_mode needs a replay_buffer")
    if arguments.traj_format == "cat" and not arguments.trajs_per_batch:
        raise ValueError("traj_format needs trajs_per_batch")


def _check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def _write_to_buffer(replay_buffer: ReplayBuffer, batch: TensorDictBase, extend: bool) -> None:
    if extend:
        replay_buffer.extend(batch)
        return
    for step in batch.unbind(-1):
        replay_buffer.add(step)
