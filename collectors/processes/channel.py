"""Messages over a socket. An ordinary step, and its reply, are one byte each."""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from typing import Any

import cloudpickle

_EMPTY, _PICKLE = b".", b"p"
_HEADER, _FIRST_READ = 9, 16384
SPIN = 0.001  # seconds to poll before blocking: a polled round trip is several times quicker


class Channel:
    """Raises `EOFError` or `OSError` once the peer has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptor = connection.fileno()
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def send(self, message: Any) -> None:
        if message is None:
            os.write(self.descriptor, _EMPTY)
        else:
            data = cloudpickle.dumps(message)
            self.socket.sendall(_PICKLE + len(data).to_bytes(8) + data)

    def spin(self) -> None:
        deadline = time.perf_counter() + SPIN
        while not self._poll.poll(0) and time.perf_counter() < deadline:
            pass

    def receive(self) -> Any:
        """One message is answered before the next is sent, so a read never takes in two."""
        data = os.read(self.descriptor, _FIRST_READ)
        if data == _EMPTY:
            return None
        if len(data) < _HEADER:
            data = self._filled(data, _HEADER)
        if len(data) < (size := _HEADER + int.from_bytes(data[1:_HEADER])):
            data = self._filled(data, size)
        return pickle.loads(memoryview(data)[_HEADER:])

    def _filled(self, start: bytes, size: int) -> Any:
        data = bytearray(size)
        data[: len(start)] = start
        rest = memoryview(data)[len(start) :]
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
