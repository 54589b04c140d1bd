"""N-step returns: joining a sampled transition with those that follow it in its episode. `ReplayBuffer` calls this.

They are joined when they are sampled. So the buffer stores nothing more, and a new `gamma` holds for old data too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....common.keys import Array, Key
from .transition_storage import TransitionStorage

REWARD: Key = ("next", "reward")
TERMINATED: Key = ("next", "terminated")
DONE: Key = ("next", "done")
STEPS: Key = ("steps_to_next_obs",)  # TorchRL's losses raise gamma to this power.


class Outcomes(NamedTuple):
    """What one step led to, for each of some rows. The arrays have one dimension."""

    reward: Array
    terminated: Array
    done: Array


def stored_outcomes(storage: TransitionStorage, rows: Array) -> Outcomes:
    return Outcomes(*(storage.read_key(key, rows).ravel() for key in (REWARD, TERMINATED, DONE)))


def join_steps(
    storage: TransitionStorage, rows: Array, n_steps: int, gamma: float, outcomes_of: Callable[[Array], Outcomes]
) -> dict[Key, Array]:
    """Return transitions that begin at these rows and span up to `n_steps`, with the discounted sum of their rewards.

    One spans fewer where its episode ends, was interrupted, or has not yet gone further.

    Args:
        outcomes_of: It is given one row for each of `rows`, from the same episode.
    """
    last_rows = rows
    last = outcomes_of(rows)
    reward = last.reward
    num_steps = np.ones(len(rows), np.int64)
    for step in range(1, n_steps):
        following_rows = storage.following(last_rows)
        goes_on = (following_rows >= 0) & ~last.done
        last_rows = np.where(goes_on, following_rows, last_rows)
        last = outcomes_of(last_rows)
        reward = np.where(goes_on, reward + gamma**step * last.reward, reward)
        num_steps += goes_on

    transitions = storage.read(rows, last_rows)
    for key, values in [(REWARD, reward), (TERMINATED, last.terminated), (DONE, last.done)]:
        transitions[key] = values.reshape(transitions[key].shape)
    if n_steps > 1:
        transitions[STEPS] = num_steps.reshape(transitions[REWARD].shape)
    return transitions
