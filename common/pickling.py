"""Pickling what is sent to a worker, such as the function that builds its envs."""

from __future__ import annotations

import io
import threading
from typing import Any

import cloudpickle


class WorkerPickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if type(item).__module__ == "multiprocessing.synchronize" and type(item).__name__ in ("Lock", "RLock"):
            return threading.RLock, ()  # as in an `EnvCreator`: what it guards is copied too
        return super().reducer_override(item)


def dumps(value: Any) -> bytes:
    WorkerPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
