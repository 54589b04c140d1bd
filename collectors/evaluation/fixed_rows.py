"""Calls the policy so that an episode's actions do not depend on how many envs play at once.

A matrix product rounds differently for another number of rows, or in another row, and a chaotic env would turn that
into another return. So the policy always gets `NUM_ROWS` rows, with episode k in row `k % NUM_ROWS`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from ...common.keys import Values
from ...policies.interface import PolicyFn
from ...specs.leaves import Array
from ..batches.joining import join_envs

NUM_ROWS = 16


class FixedRows:
    """A `PolicyFn` around another. Where two envs' episodes need the same row, it makes several calls."""

    def __init__(self, policy_fn: PolicyFn) -> None:
        self._policy_fn = policy_fn
        self._envs_of_calls: list[Array] = []  # For each call, the env in each of its rows.
        self._positions = np.zeros(0, np.int64)  # Of each env, among the rows of all calls.
        self._is_in_order = False

    def assign(self, episode_numbers: Sequence[int]) -> None:
        """Say which episode each env is playing."""
        envs_of_calls: list[Array] = []
        positions = []
        uses_of_row: Counter[int] = Counter()
        for env_index, number in enumerate(episode_numbers):
            row = number % NUM_ROWS
            call = uses_of_row[row]
            uses_of_row[row] += 1
            if call == len(envs_of_calls):
                envs_of_calls.append(np.zeros(NUM_ROWS, np.int64))  # A spare row repeats the first env.
            envs_of_calls[call][row] = env_index
            positions.append(call * NUM_ROWS + row)
        self._envs_of_calls = envs_of_calls
        self._positions = np.array(positions)
        self._is_in_order = positions == list(range(NUM_ROWS))

    def __call__(self, inputs: Values) -> Values:
        if self._is_in_order:
            return self._policy_fn(inputs)
        parts = [self._policy_fn(_take(inputs, envs)) for envs in self._envs_of_calls]
        outputs = parts[0] if len(parts) == 1 else join_envs(parts)
        return _take(outputs, self._positions)


def _take(values: Values, rows: Array) -> Values:
    taken = {}
    for key, value in values.items():
        if isinstance(value, np.ndarray):
            taken[key] = value.take(rows, 0)
        else:
            taken[key] = value.index_select(0, torch.from_numpy(rows).to(value.device))
    return taken
