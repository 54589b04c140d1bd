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
        tag = os.read(self.descriptor, 1)
        if not tag:
            raise EOFError
        return None if tag == _EMPTY else pickle.loads(self._read(int.from_bytes(self._read(8))))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
