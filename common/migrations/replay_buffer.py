"""The `state_dict` of a replay buffer, as the first release wrote it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ..keys import Key


def is_version_1(state: Mapping[str, Any]) -> bool:
    return "count" in state


class Version1Transitions:
    """The ring of rows in such a state, which today's storage can be refilled from.

    The first release kept every key of the batch for every row, in nested dicts.

    Args:
        state: The buffer's.
        batch_keys: Maps each key that today's storage needs to its key in a batch.
        to_array: Gives a tensor the type that today's storage has for it.
    """

    def __init__(
        self, state: Mapping[str, Any], batch_keys: Mapping[Key, Key], to_array: Callable[[Tensor], NDArray[Any]]
    ) -> None:
        self.count: int = state["count"]
        self.cursor = 0
        self._columns: dict[Key, NDArray[Any]] = {}
        if not self.count:
            return
        self.cursor = state["frames"] % self.count
        for key, batch_key in batch_keys.items():
            column = state["transitions"]
            for name in batch_key:
                column = column[name]
            self._columns[key] = to_array(column)

    def read(self, rows: NDArray[Any]) -> dict[Key, NDArray[Any]]:
        return {key: column[rows] for key, column in self._columns.items()}
