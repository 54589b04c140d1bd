"""What all the collectors of this package share: counting frames, handing out batches, and TorchRL's other methods."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import ReplayBuffer
from torchrl.envs import ExplorationType
from torchrl.envs.transforms import PolicyVersion

from ..common.arguments import whole_number
from .background import BackgroundThread
from .policy_lifecycle import GivenWeights
from .torchrl_arguments import CollectorArguments, DeviceArgument, UserPolicy
from .trajectory_tracking import TrajectoryAssembler, pad_and_stack


class CompatCollector(BaseCollector):
    """Hands out the batches that a subclass collects, or writes them to a replay buffer.

    The public attributes are TorchRL's. A subclass adds `policy` and `requested_frames_per_batch`.
    """

    requested_frames_per_batch: int

    def __init__(self, arguments: CollectorArguments) -> None:
        # `BaseCollector.__init__` is not called. It only makes shared counters, which would leave a process behind.
        self.closed = False
        self.device = arguments.device
        self.storing_device = _own_or_default(arguments.storing_device, arguments.device)
        self.policy_device = _own_or_default(arguments.policy_device, arguments.device)
        self.env_device = _own_or_default(arguments.env_device, arguments.device)

        self.total_frames = _frame_limit(arguments.total_frames)
        self.init_random_frames = 0
        if arguments.init_random_frames is not None:
            self.init_random_frames = max(int(arguments.init_random_frames), 0)
        self.exploration_type = arguments.exploration_type
        if self.exploration_type is None:
            self.exploration_type = ExplorationType.RANDOM
        self.policy_version_tracker = _version_tracker(arguments.track_policy_version)

        self.pre_collect_hook = arguments.pre_collect_hook
        self.post_collect_hook = arguments.post_collect_hook
        self.postproc = arguments.postproc
        self.split_trajs = arguments.split_trajs
        self.replay_buffer = arguments.replay_buffer
        self.trajs_per_batch = arguments.trajs_per_batch
        if self.trajs_per_batch:
            self.trajs_per_batch = whole_number("trajs_per_batch", self.trajs_per_batch, 1)
        _check_output_arguments(arguments)

        # `BaseCollector.stats` reads these two, under these names. `_iter` is the index of the last batch.
        self._frames = 0
        self._iter = -1

        self._arguments = arguments
        self._trajectories = TrajectoryAssembler(keep_unfinished=not arguments.reset_at_each_iter)
        self._background = BackgroundThread()
        self._stopping = False

    # What a subclass provides.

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
                    outputs = self._next_outputs()
                except Exception:
                    self._stopping = True
                    self.closed = True
                    self._close(close_env=True)
                    raise
            yield from outputs

    def _next_outputs(self) -> list[TensorDictBase | None]:
        """Collect once, and return what is to be yielded. With `trajs_per_batch`, that is any number of batches."""
        self._iter += 1
        collected = self._collect()
        self._frames += sum(batch.numel() for batch in collected)

        batches = [self._postprocess(batch) for batch in collected]
        if self.trajs_per_batch or self._arguments.replay_write_mode == "trajectory":
            batches = self._regroup_by_trajectory(batches)
        if self.replay_buffer is None:
            return batches
        for batch in batches:
            _write_to_buffer(self.replay_buffer, batch, self._arguments.extend_buffer)
        return [None]

    def _postprocess(self, batch: TensorDictBase) -> TensorDictBase:
        if self.split_trajs:
            batch = split_trajectories(batch, prefix="collector")
        if self.postproc is not None:
            batch = self.postproc(batch)
        return batch

    def _regroup_by_trajectory(self, batches: list[TensorDictBase]) -> list[TensorDictBase]:
        """Return batches of `trajs_per_batch` whole trajectories, or each trajectory alone for a replay buffer."""
        for batch in batches:
            self._trajectories.add(batch)
        if self.replay_buffer is not None:
            return self._trajectories.take(self._trajectories.num_finished)

        assert self.trajs_per_batch is not None
        join = torch.cat if self._arguments.traj_format == "cat" else pad_and_stack
        regrouped = []
        while self._trajectories.num_finished >= self.trajs_per_batch:
            regrouped.append(join(self._trajectories.take(self.trajs_per_batch)))
        return regrouped

    def _needs_random_actions(self, uncounted_frames: int = 0) -> bool:
        """Whether the next batch is within `init_random_frames`. `uncounted_frames` are about to be handed out."""
        if self.replay_buffer is not None:
            return bool(self.replay_buffer.write_count < self.init_random_frames)
        return self._frames + uncounted_frames < self.init_random_frames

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
        self, policy_or_weights: Any = None, *, weights: Any = None, policy: Any = None, **kwargs: Any
    ) -> None:
        """Copy in any weights that are given, and count a new policy version."""
        for name, value in kwargs.items():
            names_the_only_model = name == "model_id" and value == "policy"
            if value is not None and not names_the_only_model:
                raise NotImplementedError(f"rollspec.compat does not support update_policy_weights_({name}=...)")
        self._background.raise_any_error()

        given = [source for source in (policy_or_weights, weights, policy) if source is not None]
        self._update_weights(given[0] if given else None)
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

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError("rollspec.compat does not support enable_profile. Use torch.profiler.")

    def _counters_state(self) -> dict[str, Any]:
        """Return the part of `state_dict` that all collectors have."""
        state: dict[str, Any] = {"frames": self._frames, "iter": self._iter}
        if self.policy_version_tracker is not None:
            state["policy_version"] = self.policy_version
        return state

    def _load_counters_state(self, state: Mapping[str, Any]) -> None:
        self._frames = state["frames"]
        self._iter = state["iter"]
        self._trajectories.clear()
        if self.policy_version_tracker is not None and "policy_version" in state:
            self.policy_version_tracker.version = state["policy_version"]


def _own_or_default(own: DeviceArgument, default: DeviceArgument) -> DeviceArgument:
    """Return the device that was given for one purpose, or else the `device` that was given for all."""
    return own if own else default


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
