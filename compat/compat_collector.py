"""What the collectors share: counting frames, finishing batches, and collecting in the background."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase, pad
from torchrl.collectors import BaseCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import ExplorationType

from ..common.arguments import whole_number
from .policy_caller import copy_weights
from .tensordict_rollout import TRAJ_IDS

SUPPORTED = {"create_env_fn", "policy", "policy_factory", "frames_per_batch", "total_frames", "create_env_kwargs"}
SUPPORTED |= {"device", "storing_device", "policy_device", "env_device", "max_frames_per_traj", "init_random_frames"}
SUPPORTED |= {"reset_at_each_iter", "postproc", "split_trajs", "exploration_type", "set_truncated", "replay_buffer"}
SUPPORTED |= {"trust_policy", "compile_policy", "cudagraph_policy", "track_policy_version", "trajs_per_batch"}
SUPPORTED |= {
    "traj_format",
    "auto_register_policy_transforms",
    "pre_collect_hook",
    "post_collect_hook",
    "extend_buffer",
}
SUPPORTED |= {"replay_write_mode"}
# Every batch is built anew, and no copy between devices needs a wait.
TRUE = {"use_buffers": [False], "no_cuda_sync": [True]}


class Base(BaseCollector):
    policy: Any
    policy_version_tracker: Any = None
    _source: Any = None  # the caller's policy
    _acting: list[Any]  # it, or its copy on another device, or those from a factory

    def __init__(self, options: Any) -> None:
        # BaseCollector's own constructor only makes shared counters, which would leave a process behind.
        self._options, self.closed = options, False
        for name in ("storing_device", "policy_device", "env_device"):
            setattr(options, name, getattr(options, name) or options.device)
        for name in (
            "device",
            "storing_device",
            "policy_device",
            "env_device",
            "postproc",
            "replay_buffer",
            "split_trajs",
        ):
            setattr(self, name, getattr(options, name))
        self.pre_collect_hook, self.post_collect_hook = options.pre_collect_hook, options.post_collect_hook
        self.exploration_type = options.exploration_type or ExplorationType.RANDOM
        total = options.total_frames
        self.total_frames = math.inf if total is None or not 0 <= total < math.inf else int(total)
        self.init_random_frames = max(int(options.init_random_frames or 0), 0)
        self.trajs_per_batch = options.trajs_per_batch and whole_number("trajs_per_batch", options.trajs_per_batch, 1)
        for name, known in {"traj_format": ("padded", "cat"), "replay_write_mode": ("rollout", "trajectory")}.items():
            if getattr(options, name) not in (None, *known):
                raise ValueError(f"{name} must be one of {known}, not {getattr(options, name)!r}")
        if options.replay_write_mode and self.replay_buffer is None:
            raise ValueError("replay_write_mode needs a replay_buffer")
        if options.traj_format == "cat" and not self.trajs_per_batch:
            raise ValueError("traj_format needs trajs_per_batch")
        self._frames, self._iter, self._iterator = 0, -1, None
        self._open: dict[int, list[TensorDictBase]] = {}  # the pieces of unfinished trajectories
        self._whole: list[TensorDictBase] = []
        self._thread: threading.Thread | None = None
        self._turn, self._queue = threading.RLock(), threading.Lock()
        self._error: BaseException | None = None
        self._stopping = False

    @abstractmethod
    def _next_batches(self) -> list[TensorDictBase]:
        """One, unless several workers' are to go into the replay buffer."""

    @abstractmethod
    def _close(self, close_env: bool) -> None: ...

    def _weights_changed(self) -> None:
        """Called in the caller's thread."""

    def _is_random(self) -> bool:
        return bool(
            (self._frames if self.replay_buffer is None else self.replay_buffer.write_count) < self.init_random_frames
        )

    def iterator(self) -> Iterator[Any]:
        """With a replay buffer, batches go there and None is yielded."""
        while self._frames < self.total_frames and not self._stopping:
            with self._taking_turn():
                if self._stopping:
                    return
                try:
                    ready = self._advance()
                except Exception:
                    self.closed = self._stopping = True
                    self._close(close_env=True)
                    raise
            yield from ready

    def __iter__(self) -> Iterator[Any]:
        if self.closed:
            raise RuntimeError("this collector has been shut down")
        return self.iterator()

    def __len__(self) -> int:
        if self.total_frames == math.inf:
            raise RuntimeError("a collector with no total_frames has no length")
        return int(-(self.total_frames // -self.requested_frames_per_batch))

    def __bool__(self) -> bool:
        return True

    def _advance(self) -> list[Any]:
        self._iter += 1
        batches, options = self._next_batches(), self._options
        self._frames += sum(batch.numel() for batch in batches)
        batches = list(map(self._finished, batches))
        if self.trajs_per_batch or options.replay_write_mode == "trajectory":
            batches = [each for batch in batches for each in self._trajectories(batch)]
        if self.replay_buffer is None:
            return batches
        for batch in batches:
            if options.extend_buffer:
                self.replay_buffer.extend(batch)
            for step in () if options.extend_buffer else batch.unbind(-1):
                self.replay_buffer.add(step)
        return [None]

    def _finished(self, batch: TensorDictBase) -> TensorDictBase:
        batch = split_trajectories(batch, prefix="collector") if self.split_trajs else batch
        return batch if self.postproc is None else self.postproc(batch)

    def _trajectories(self, batch: TensorDictBase) -> list[TensorDictBase]:
        """Groups of whole ones, for a caller; or each alone, for a replay buffer."""
        rows = batch.reshape(-1)
        rows.names = None
        for id in rows[TRAJ_IDS].unique().tolist():
            pieces = [*self._open.pop(id, ()), rows[rows[TRAJ_IDS] == id]]
            if pieces[-1]["next", "done"][-1].any():
                self._whole.append(torch.cat(pieces))
            elif not self._options.reset_at_each_iter:
                self._open[id] = pieces
        size = self.trajs_per_batch if self.replay_buffer is None else 1
        groups = [self._whole[start : start + size] for start in range(0, len(self._whole) - size + 1, size)]
        del self._whole[: size * len(groups)]
        flat = self.replay_buffer is not None or self._options.traj_format == "cat"
        return [torch.cat(group) if flat else _padded(group) for group in groups]

    def start(self) -> None:
        """Collect into the replay buffer from a thread, until `async_shutdown` or `total_frames`."""
        if self.replay_buffer is None:
            raise RuntimeError("start() needs a replay_buffer")
        if not self.is_running():
            self._thread = threading.Thread(target=self._run, args=[iter(self)], name="rollspec collector", daemon=True)
            self._thread.start()

    def _run(self, batches: Iterator[Any]) -> None:
        try:
            for _ in batches:
                pass
        except Exception as error:
            self._error = error
            raise  # so that it is printed even if the script only waits for the buffer to fill

    def _raise_from_background(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """The thread waits behind a caller that is already waiting, which a bare lock does not promise."""
        if threading.current_thread() is self._thread or not self._turn.acquire(blocking=False):
            with self._queue:
                self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Nothing is added to the replay buffer inside this block."""
        with self._taking_turn():
            self._raise_from_background()
            yield

    def update_policy_weights_(
        self, policy_or_weights: Any = None, *, weights: Any = None, policy: Any = None, **kwargs: Any
    ) -> None:
        """Copy in any weights that are given, and count a new policy version."""
        for name in (
            name for name, value in kwargs.items() if value is not None and (name, value) != ("model_id", "policy")
        ):
            raise NotImplementedError(f"rollspec.compat does not support update_policy_weights_({name}=...)")
        self._raise_from_background()
        given = next((item for item in (policy_or_weights, weights, policy) if item is not None), self._source)
        for acting in self._acting:
            copy_weights(acting, given)
        self.increment_version()
        self._weights_changed()

    def increment_version(self) -> None:
        if self.policy_version_tracker is not None:
            self.policy_version_tracker.increment_version()

    @property
    def policy_version(self) -> Any:
        return getattr(self.policy_version_tracker, "version", None)

    def get_policy_version(self) -> Any:
        return self.policy_version

    def getattr_policy(self, attr: str) -> Any:
        return getattr(self._acting[0], attr)

    def getattr_rb(self, attr: str) -> Any:
        return getattr(self.replay_buffer, attr)

    def _policy_state(self, policy: Any) -> dict[str, Any]:
        return {"policy_state_dict": copy.deepcopy(policy.state_dict())} if isinstance(policy, torch.nn.Module) else {}

    def _counters(self) -> dict[str, Any]:
        version = {} if self.policy_version_tracker is None else {"policy_version": self.policy_version}
        return {"frames": self._frames, "iter": self._iter, **version}

    def _load_counters(self, state: Any) -> None:
        self._frames, self._iter, self._open, self._whole = state["frames"], state["iter"], {}, []
        if self.policy_version_tracker is not None and "policy_version" in state:
            self.policy_version_tracker.version = state["policy_version"]

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError("rollspec.compat does not support enable_profile. Use torch.profiler.")

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        self._stopping = True
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        with contextlib.suppress(*[] if raise_on_error else [Exception]):
            if not self.closed:
                self.closed = True
                self._close(close_env)
            self._raise_from_background()

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        self.shutdown(timeout, close_env)


def _padded(trajectories: list[TensorDictBase]) -> Any:
    longest = max(map(len, trajectories))
    marked = (each.set(("collector", "mask"), torch.ones(len(each), dtype=torch.bool)) for each in trajectories)
    return torch.stack([pad(each, [0, longest - len(each)]) for each in marked])
