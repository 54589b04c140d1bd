"""Prioritised experience replay (Schaul et al., 2016), in its proportional form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ....common.files import check_format
from ....common.keys import Array, Key, Values
from ....specs import EnvSpecs
from ..minibatches import split_by_size
from ..settings import check_setting
from .replay_buffer import ReplayBuffer, to_tensors
from .sum_tree import SumTree

WEIGHT: Key = ("priority_weight",)  # TorchRL's losses weigh each transition by this.
_FORMAT = "rollspec-priorities"
_VERSION = 1
_LEAST_ERROR = 1e-6  # It is added to each error, so that every transition can be drawn again.
# Drawing each minibatch alone would add a third to a small DQN's update. More would use priorities that are more stale.
_MAX_PER_DRAW = 4


class _Errors(NamedTuple):
    """The absolute TD errors of some rows."""

    rows: Array
    sizes: Array


class PrioritizedBuffer(ReplayBuffer):
    """Draws a transition in proportion to its priority, `|TD error| ** alpha`. A new one has the highest so far.

    A minibatch has a `priority_weight` for each transition: `priority ** -beta`, scaled so that the largest is 1.

    Args:
        specs, capacity, n_steps: As for `ReplayBuffer`.
        alpha: 0 draws uniformly.
        beta: How much of the draws' bias the weights undo at first. It rises linearly to 1 over the run.
    """

    def __init__(
        self, specs: EnvSpecs, capacity: int, *, n_steps: int = 1, alpha: float = 0.6, beta: float = 0.4
    ) -> None:
        super().__init__(specs, capacity, n_steps=n_steps)
        self._alpha = check_setting("alpha", alpha)
        self._first_beta = check_setting("beta", beta, is_fraction=True)
        self._priorities = SumTree(self._storage.capacity)
        self._highest_priority = 1.0
        self._sampled_rows: Array = np.zeros(0, np.int64)  # Those of the latest minibatch.
        self._new_errors: list[_Errors] = []

    def add(self, batch: TensorDictBase) -> None:
        self._apply_errors()
        super().add(batch)
        self._priorities.set(self._storage.latest_rows(batch.numel()), self._highest_priority)

    def sample(
        self,
        num_minibatches: int,
        minibatch_size: int,
        *,
        gamma: float,
        fraction_done: float = 0.0,
        device: torch.device | str = "cpu",
    ) -> Iterator[Values]:
        """Up to four minibatches are drawn together, with the priorities that those before them have left."""
        beta = self._first_beta + (1 - self._first_beta) * fraction_done
        for count in self._draw_sizes(num_minibatches, minibatch_size, at_most=_MAX_PER_DRAW):
            self._apply_errors()
            rows = self._draw_rows(count, minibatch_size)
            transitions = self._transitions_at(rows.ravel(), gamma)
            priorities = self._priorities.get(rows)
            weights = (priorities.min(axis=1, keepdims=True) / priorities) ** beta
            transitions[WEIGHT] = weights.astype(np.float32).ravel()
            minibatches = split_by_size(to_tensors(transitions, device), minibatch_size)
            for minibatch_rows, minibatch in zip(rows, minibatches, strict=True):
                self._sampled_rows = minibatch_rows
                yield minibatch

    def _draw_rows(self, num_minibatches: int, minibatch_size: int) -> Array:
        """Each minibatch gets one row from each of `minibatch_size` equal parts of the total priority."""
        within_part = torch.rand(num_minibatches, minibatch_size, dtype=torch.float64).numpy()
        fractions = (np.arange(minibatch_size) + within_part) / minibatch_size
        rows = self._priorities.find(fractions.ravel()).reshape(fractions.shape)
        in_use: Array = np.minimum(rows, self._storage.count - 1)
        return in_use

    def update_priorities(self, errors: Tensor) -> None:
        """Give the TD errors of the latest minibatch's transitions, not squared. `OffPolicyAlgorithm` calls this.

        Raises:
            FloatingPointError: One is not finite.
        """
        sizes = np.abs(errors.numpy(force=True).ravel(), dtype=np.float64)
        if len(sizes) != len(self._sampled_rows):
            raise ValueError(
                f"there are {len(sizes)} TD errors for a minibatch of {len(self._sampled_rows)} transitions. "
                "A prioritised buffer needs one for each."
            )
        largest = float(sizes.max())
        if not math.isfinite(largest):
            raise FloatingPointError(f"training has diverged: a TD error is {largest}. Try a lower lr.")
        self._new_errors.append(_Errors(self._sampled_rows, sizes))

    def _apply_errors(self) -> None:
        """Turn the errors that have been given into priorities. This must come before any priority is read."""
        if not self._new_errors:
            return
        rows = np.concatenate([errors.rows for errors in self._new_errors])
        sizes = np.concatenate([errors.sizes for errors in self._new_errors])
        self._new_errors = []
        priorities = (sizes + _LEAST_ERROR) ** self._alpha
        self._priorities.set(rows, priorities)
        self._highest_priority = max(self._highest_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        self._apply_errors()
        priorities = {
            "format": _FORMAT,
            "version": _VERSION,
            "alpha": self._alpha,
            "highest": self._highest_priority,
            "oldest_first": torch.from_numpy(self._priorities.get(self._storage.oldest_first())),
        }
        return super().state_dict() | {"priorities": priorities}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Transitions that were saved with no priorities all get the same."""
        super().load_state_dict(state)
        rows = self._storage.oldest_first()
        self._priorities = SumTree(self._storage.capacity)
        self._priorities.set(rows, 1.0)
        self._highest_priority = 1.0
        self._new_errors = []
        if "priorities" not in state:
            return
        saved = check_format(state["priorities"], "this buffer's priorities", _FORMAT, _VERSION)
        exponent = self._alpha / saved["alpha"] if saved["alpha"] else 1.0  # The config may have changed alpha.
        self._priorities.set(rows, saved["oldest_first"].numpy()[-self._storage.capacity :] ** exponent)
        self._highest_priority = saved["highest"] ** exponent
