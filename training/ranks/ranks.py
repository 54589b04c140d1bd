"""`Ranks`, the processes of one run. A run of one process has it too, and then none of its methods does anything."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar, cast

from torch import Tensor

from ...common.launch import Launch, current_launch, share_of
from .connection import Connection

Value = TypeVar("Value")

DEFAULT_TIMEOUT = 600.0


class Ranks:
    """The processes that train one run together, as one of them sees them. `Ranks()` is a process on its own.

    Every rank must make the same calls in the same order, apart from `share`. A call raises `ConnectionError` if
    another rank has failed, or keeps this one waiting for longer than `rank_timeout`.

    Attributes:
        rank: This process's number. Rank 0 alone writes and evaluates.
        world_size: How many there are.
    """

    def __init__(self, connection: Connection | None = None) -> None:
        launch = Launch() if connection is None else connection.launch
        self.rank = launch.rank
        self.world_size = launch.world_size
        self._connection = connection

    def share(self, name: str, total: int) -> int:
        """Return this rank's part of a size. Raises `ValueError`, with the name, if the total does not divide."""
        return share_of(name, total, self.world_size)

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor."""
        if self._connection is None:
            return tensor
        total = tensor.detach().flatten().clone()
        self._connection.sum_in_place(total)
        return total.view(tensor.shape)

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value."""
        if self._connection is None:
            return value
        return cast(Value, self._connection.broadcast(value))

    def on_rank_0(self, function: Callable[[], Value]) -> Value | None:
        """Call the function on rank 0. The others wait, for however long that takes, and return None."""
        if self._connection is None:
            return function()
        result = None
        if self.rank == 0:
            with self._connection.busy():
                result = function()
        self._connection.broadcast(None)
        return result

    def from_rank_0(self, function: Callable[[], Value]) -> Value:
        """As `on_rank_0`, but every rank returns the result."""
        return cast(Value, self.broadcast(self.on_rank_0(function)))

    def gather(self, value: Value) -> list[Value]:
        """On rank 0, return every rank's value, in order. On the others, return an empty list."""
        if self._connection is None:
            return [value]
        if self.rank != 0:
            self._connection.send(value, 0)
            return []
        return [value, *(self._connection.receive(rank) for rank in range(1, self.world_size))]

    def scatter(self, values: Sequence[Value]) -> Value:
        """Rank 0 gives a value for each rank, and each returns its own."""
        if self._connection is None:
            return values[0]
        if self.rank != 0:
            return cast(Value, self._connection.receive(0))
        for rank in range(1, self.world_size):
            self._connection.send(values[rank], rank)
        return values[0]


ALONE = Ranks()
_open_connection: ContextVar[Connection | None] = ContextVar("open_connection", default=None)
_learning_ranks: ContextVar[Ranks] = ContextVar("learning_ranks", default=ALONE)


@contextlib.contextmanager
def joined_ranks(timeout: float = DEFAULT_TIMEOUT) -> Iterator[Ranks]:
    """Join the other processes that `torchrun` has started, if any. An inner block shares an outer one's connection."""
    _check_timeout(timeout)
    launch = current_launch()
    if launch.world_size == 1:
        yield ALONE
        return
    with contextlib.ExitStack() as stack:
        connection = _open_connection.get()
        if connection is None:
            connection = Connection(launch, max(timeout, DEFAULT_TIMEOUT))  # Hosts may be slow to start.
            stack.callback(connection.close)
            stack.callback(_open_connection.reset, _open_connection.set(connection))
        stack.callback(connection.set_timeout, connection.timeout)
        ranks = Ranks(connection)
        try:
            ranks.broadcast(ranks.gather(None))  # The timeout counts from when all are here.
            connection.set_timeout(timeout)
            yield ranks
        except BaseException:
            connection.close()  # The ranks are out of step now, even if the caller goes on.
            raise


def _check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"rank_timeout must be a positive number of seconds, not {timeout!r}")


@contextlib.contextmanager
def learning_with(ranks: Ranks) -> Iterator[None]:
    """Each algorithm and `LossStep` that is built in this block learns together with its like on the other ranks."""
    token = _learning_ranks.set(ranks)
    try:
        yield
    finally:
        _learning_ranks.reset(token)


def learning_ranks() -> Ranks:
    """Those of the `learning_with` block that this is called in."""
    return _learning_ranks.get()
