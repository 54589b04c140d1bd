"""Messages between the caller and one worker process, over a socket.

The message None is a single byte. It stands for the commonest request, a step, and for that step's usual reply.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from collections.abc import Callable
from typing import Any

import cloudpickle

# A process with a core to itself polls for this long before it blocks, which makes a round trip several times quicker.
# It has to outlast a small policy's turn. A process that has blocked is often woken on a core that another needs.
SPIN_SECONDS = 0.002

_NONE = b"."
_PICKLE = b"p"
_LENGTH_BYTES = 8
_HEADER_BYTES = len(_PICKLE) + _LENGTH_BYTES
_FIRST_READ_BYTES = 16384


class Channel:
    """One end of the socket. Its methods raise `EOFError` or `OSError` once the other end has gone."""

    def __init__(self, connection: socket.socket, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> None:
        self._socket = connection
        self._dumps = dumps
        self.descriptor = connection.fileno()
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        if message is None:
            os.write(self.descriptor, _NONE)
            return
        pickled = self._dumps(message)
        self._socket.sendall(_PICKLE + len(pickled).to_bytes(_LENGTH_BYTES) + pickled)

    def receive(self) -> Any:
        # Each message is answered before the next is sent, so one read never takes in parts of two.
        data: bytes | bytearray = os.read(self.descriptor, _FIRST_READ_BYTES)
        if data == _NONE:
            return None
        data = self._read_up_to(_HEADER_BYTES, data)
        length = int.from_bytes(data[len(_PICKLE) : _HEADER_BYTES])
        data = self._read_up_to(_HEADER_BYTES + length, data)
        return pickle.loads(memoryview(data)[_HEADER_BYTES:])

    def _read_up_to(self, size: int, start: bytes | bytearray) -> bytes | bytearray:
        """Return `start`, followed by as many more bytes as it takes to have `size`."""
        if len(start) >= size:
            return start
        data = bytearray(size)
        data[: len(start)] = start
        unfilled = memoryview(data)[len(start) :]
        while unfilled:
            count = self._socket.recv_into(unfilled)
            if count == 0:
                raise EOFError
            unfilled = unfilled[count:]
        return data

    def spin(self) -> None:
        """Poll until a message has arrived, or for `SPIN_SECONDS`."""
        deadline = time.perf_counter() + SPIN_SECONDS
        while not self._poll.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()  # The process that we wait for may need this very core.

    def close(self) -> None:
        self._socket.close()
