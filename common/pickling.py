"""Pickling what is sent to a worker, such as the user's function that builds an env."""

from __future__ import annotations

import io
import threading
from typing import Any

import cloudpickle


class WorkerPickler(cloudpickle.Pickler):
    """Cloudpickle's pickler, which also takes the locks of `multiprocessing`, as TorchRL's `EnvCreator` holds one.

    The worker gets a new lock of its own. That is enough, since it also gets its own copy of what the lock guards.
    """

    def reducer_override(self, value: Any) -> Any:
        if _is_process_lock(value):
            return threading.RLock, ()
        return super().reducer_override(value)


def _is_process_lock(value: object) -> bool:
    # The class is known by its name, since importing its module fails on a system that has no semaphores.
    kind = type(value)
    return kind.__module__ == "multiprocessing.synchronize" and kind.__name__ in ("Lock", "RLock")


def dumps(value: object) -> bytes:
    """Pickle a value for a worker, which reads it with `pickle.loads`."""
    file = io.BytesIO()
    WorkerPickler(file).dump(value)
    return file.getvalue()
