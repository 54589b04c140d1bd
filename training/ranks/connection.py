"""The link between the ranks of a run, on `torch.distributed`. `Ranks` is what the rest of rollspec uses.

Its process groups are its own, so the user's code may have a default group, or none.
"""

from __future__ import annotations

import contextlib
import pickle
import secrets
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from ...common.launch import Launch

dist: Any = torch.distributed  # Its annotations leave out most of its classes.

_MAIN = 0
_STILL_BUSY = -1  # Rank 0 sends this in place of a message's length.
_SIGNS_OF_LIFE_PER_TIMEOUT = 5
_POLL_SECONDS = 0.02


class Connection:
    """Every rank must make the same calls, in the same order. The constructor waits for all of them.

    Raises:
        ConnectionError: From any method, if a rank has ended, or has been waited for longer than `timeout` seconds.
    """

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch = launch
        self.timeout = timeout
        self._is_closed = False
        self._nccl: Any = None
        with self._explaining_failure():
            store, _, _ = next(dist.rendezvous("env://", timeout=self._duration))
            self._store = dist.PrefixStore(_agree_on_prefix(store, launch, timeout), store)
            self._gloo: Any = dist.ProcessGroupGloo(self._store, launch.rank, launch.world_size, self._duration)

    @property
    def _duration(self) -> timedelta:
        return timedelta(seconds=self.timeout)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        for group in (self._gloo, self._nccl):
            if group is not None:
                group.set_timeout(self._duration)

    def close(self) -> None:
        """Any rank that is waiting for this one then fails at once."""
        if self._nccl is not None:
            self._nccl.abort()
        self._nccl = None
        self._gloo = None
        self._is_closed = True

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        if self._is_closed:
            raise ConnectionError("an earlier error has ended the connection between the ranks")
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            cause, _, _ = str(error).partition("\n")
            raise ConnectionError(
                f"rank {self.launch.rank} has lost the other ranks: one has failed, or has not answered within "
                f"rank_timeout={self.timeout:g} seconds. The run can be resumed from its last checkpoint. ({cause})"
            ) from None

    # Tensors

    def sum_in_place(self, tensor: Tensor) -> None:
        with self._explaining_failure():
            self._group_for(tensor).allreduce([tensor]).wait()

    def broadcast_in_place(self, tensor: Tensor) -> None:
        with self._explaining_failure():
            self._group_for(tensor).broadcast([tensor]).wait()

    def _group_for(self, tensor: Tensor) -> Any:
        if not tensor.is_cuda or not dist.is_nccl_available():
            return self._gloo
        if self._nccl is None:
            store = dist.PrefixStore("nccl", self._store)
            options = dist.ProcessGroupNCCL.Options()
            self._nccl = dist.ProcessGroupNCCL(store, self.launch.rank, self.launch.world_size, options)
            self._nccl.set_timeout(self._duration)
        return self._nccl

    # Other values, each as its length and then its pickle

    def send(self, value: object, rank: int) -> None:
        data = _to_bytes(value)
        with self._explaining_failure():
            for tensor in (torch.tensor([len(data)]), data):
                self._gloo.send([tensor], rank, 0).wait(self._duration)

    def receive(self, rank: int) -> Any:
        length = torch.tensor([0])
        with self._explaining_failure():
            self._gloo.recv([length], rank, 0).wait(self._duration)
            data = torch.empty(int(length), dtype=torch.uint8)
            self._gloo.recv([data], rank, 0).wait(self._duration)
        return _from_bytes(data)

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value. The others wait for as long as that rank says that it is busy."""
        if self.launch.rank == _MAIN:
            data = _to_bytes(value)
            self.broadcast_in_place(torch.tensor([len(data)]))
            self.broadcast_in_place(data)
            return value
        length = torch.tensor([_STILL_BUSY])
        while length == _STILL_BUSY:
            self.broadcast_in_place(length)
        data = torch.empty(int(length), dtype=torch.uint8)
        self.broadcast_in_place(data)
        return _from_bytes(data)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """For rank 0, while the others wait in `broadcast`. However long the block takes, they do not give up."""
        is_done = threading.Event()

        def give_signs_of_life() -> None:
            with contextlib.suppress(ConnectionError):  # The next call fails too, and reports it.
                while not is_done.wait(self.timeout / _SIGNS_OF_LIFE_PER_TIMEOUT):
                    self.broadcast_in_place(torch.tensor([_STILL_BUSY]))

        thread = threading.Thread(target=give_signs_of_life, name="rollspec-ranks", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def _to_bytes(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _from_bytes(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _agree_on_prefix(store: Any, launch: Launch, timeout: float) -> str:
    """Return a name that all ranks have, and no earlier connection had.

    Torchrun's store outlives a restart, and still holds the addresses of the ranks that died. So rank 0 draws a new
    name, and each other rank asks for it with a question that nobody has asked before.
    """
    if launch.rank != _MAIN:
        question = secrets.token_hex(8)
        store.set(f"rollspec/question/{launch.rank}", question)
        prefix: str = store.get(f"rollspec/answer/{question}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix

    prefix = f"rollspec/{secrets.token_hex(8)}"
    deadline = time.monotonic() + timeout
    while store.add(f"{prefix}/joined", 0) < launch.world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("not all ranks have started")
        for rank in range(1, launch.world_size):
            question = store.get(f"rollspec/question/{rank}").decode()
            store.set(f"rollspec/answer/{question}", prefix)
        time.sleep(_POLL_SECONDS)
    return prefix
