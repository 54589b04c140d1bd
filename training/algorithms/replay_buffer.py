"""What DQN and SAC share: a replay buffer, and so many updates for each frame."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import NonTensor

from ...common.arguments import whole_number
from ...common.files import check_format
from ...common.keys import Values, as_key
from ...common.machine import usable_memory
from ...specs import EnvSpecs
from .base import check_setting
from .transition_storage import FORMAT, Array, Transitions

_DRAW_BYTES = 4 * 2**20  # of minibatches that are drawn at once


class Experience:
    """Transitions stay in main memory, and minibatches are moved to the device."""

    def __init__(
        self, specs: EnvSpecs, buffer_size: int, minibatch_size: int, learning_starts: int, updates_per_frame: float
    ) -> None:
        if specs.groups:
            raise ValueError("this env has several agents. Use PPO.")
        if (reward := specs.full_reward_spec[specs.reward_key]).shape.numel() != 1:
            raise ValueError("this env's reward is a vector. Use PPO, or add a wrapper that sums it.")
        observed, action = (
            {as_key(key): spec for key, spec in part.items(True, True) if not isinstance(spec, NonTensor)}
            for part in (specs.observation_spec, specs.full_action_spec)
        )
        row = sum(spec.shape.numel() * spec.dtype.itemsize for spec in (*observed.values(), *action.values(), reward))
        self._capacity = whole_number("buffer_size", buffer_size, 1)
        if (needed := self._capacity * row) > usable_memory():
            raise MemoryError(
                f"a replay buffer of {self._capacity:,} frames takes {needed / 1e9:,.1f} GB. Lower buffer_size."
            )
        self._observed, following = list(observed), [*observed, ("done",), ("terminated",)]
        self._sources = {key: key for key in (*observed, *action, *(("next", *key) for key in following))}
        self._sources["next", "reward"] = ("next", *specs.reward_key)
        self._buffer = Transitions(self._observed, self._capacity)
        self._size = whole_number("minibatch_size", minibatch_size, 1)
        self._at_once = max(1, _DRAW_BYTES // (2 * row * self._size))
        self._starts = whole_number("learning_starts", learning_starts, 0)
        self._rate = check_setting("updates_per_frame", updates_per_frame)
        self._frames = 0

    def minibatches(self, batch: TensorDictBase, device: torch.device) -> Iterator[Values]:
        """Store the batch, and yield as many samples as it has earned."""
        values = {key: _array(batch[source].flatten(0, batch.ndim - 1)) for key, source in self._sources.items()}
        if (mask := values.get(("next", "action_mask"))) is not None:  # a last step's may allow nothing
            values["next", "action_mask"] = mask | ~mask.any(-1, keepdims=True) if mask.dtype == bool else mask
        self._buffer.extend(values, len(batch) if batch.ndim > 1 else 1)
        before, self._frames = self._frames, self._frames + batch.numel()
        updates = int(self._frames * self._rate) - int(before * self._rate) if self._frames >= self._starts else 0
        for done in range(0, updates, self._at_once):
            drawn = self._buffer[
                torch.randint(self._buffer.count, [min(self._at_once, updates - done) * self._size]).numpy()
            ]
            for parts in zip(*(torch.from_numpy(v).to(device).split(self._size) for v in drawn.values()), strict=True):
                yield dict(zip(drawn, parts, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self._frames, **self._buffer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._frames, self._buffer = state["frames"], Transitions(self._observed, self._capacity)
        if "format" in state:
            self._buffer.load_state_dict(check_format(state, "this replay buffer", FORMAT, 2))
        elif "count" not in state:
            warnings.warn("best.pt has no replay buffer, so training goes on with an empty one", stacklevel=1)
        elif count := state["count"]:
            stored = _Version1(TensorDict(state["transitions"], [count]), self._sources)
            self._buffer.refill(stored, count, self._frames % count)


class _Version1:
    """A ring that has every key of every row."""

    def __init__(self, rows: TensorDictBase, sources: Mapping[Any, Any]) -> None:
        self._columns = {key: _array(rows[source]) for key, source in sources.items()}

    def __getitem__(self, rows: Array) -> Values:
        return {key: column[rows] for key, column in self._columns.items()}


def _array(value: torch.Tensor) -> Array:
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
