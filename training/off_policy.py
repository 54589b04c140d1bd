"""What DQN and SAC share: a replay buffer, and so many updates for each frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl import logger
from torchrl.data import LazyTensorStorage, NonTensor, ReplayBuffer

from ..common.arguments import whole_number
from ..common.keys import as_key
from ..common.machine import usable_memory
from ..specs import EnvSpecs
from .algorithm import check_setting


class Transitions:
    """Transitions stay in main memory, and each minibatch is moved to the device."""

    def __init__(
        self,
        specs: EnvSpecs,
        buffer_size: int,
        minibatch_size: int,
        learning_starts: int,
        updates_per_frame: float,
    ) -> None:
        observation, reward = specs.observation_spec, specs.full_reward_spec
        if sum(spec.shape.numel() for spec in reward.values(True, True)) != 1:
            raise ValueError("this env's reward is a vector. Use PPO, or add a wrapper that sums it.")
        buffer_size = whole_number("buffer_size", buffer_size, 1)
        row = {("next", *as_key(k)): spec for part in (observation, reward) for k, spec in part.items(True, True)}
        row |= {as_key(k): spec for part in (observation, specs.full_action_spec) for k, spec in part.items(True, True)}
        row = {key: spec for key, spec in row.items() if not isinstance(spec, NonTensor)}
        if (needed := buffer_size * sum(s.shape.numel() * s.dtype.itemsize for s in row.values())) > usable_memory():
            raise MemoryError(
                f"a replay buffer of {buffer_size:,} frames takes {needed / 1e9:,.1f} GB. Lower buffer_size."
            )
        self._keys = [*row, ("next", "done"), ("next", "terminated")]
        size = whole_number("minibatch_size", minibatch_size, 1)
        self._buffer = ReplayBuffer(storage=LazyTensorStorage(buffer_size), batch_size=size)
        self._starts = whole_number("learning_starts", learning_starts, 0)
        self._rate = check_setting("updates_per_frame", updates_per_frame)
        self._frames = 0

    def minibatches(self, batch: TensorDictBase, device: torch.device) -> Iterator[TensorDictBase]:
        """Store the batch, and yield as many samples as it has earned."""
        self._extend(batch.select(*self._keys).reshape(-1).cpu())
        before, self._frames = self._frames, self._frames + batch.numel()
        if self._frames >= self._starts:
            for _ in range(int(before * self._rate), int(self._frames * self._rate)):
                yield self._buffer.sample() if device.type == "cpu" else self._buffer.sample().to(device)

    def _extend(self, transitions: TensorDictBase) -> None:
        # The storage announces itself on stdout, in the middle of the progress bar.
        disabled, logger.disabled = logger.disabled, True
        try:
            self._buffer.extend(transitions)
        finally:
            logger.disabled = disabled

    def state_dict(self) -> dict[str, Any]:
        stored = self._buffer[:] if len(self._buffer) else TensorDict()
        # Cloned, or torch.save would write the buffer's unused part too.
        return {"frames": self._frames, "transitions": stored.clone().to_dict(), "count": len(self._buffer)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._frames, count, capacity = state["frames"], state["count"], self._buffer.storage.max_size
        if count:
            stored = TensorDict(state["transitions"], [count])
            if count == capacity:  # the oldest row is the next to be written over
                self._extend(stored)
                stored = stored[: self._frames % capacity]
            else:
                stored = stored[torch.arange(count).roll(-(self._frames % count))][-capacity:]
            if len(stored):
                self._extend(stored)
