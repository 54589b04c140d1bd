"""Pickling what is sent to a worker, such as the user's function that builds an env."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from typing import Any, TypeVar

import cloudpickle

from .global_rng import global_generator, name_of_global_generator

FoundT = TypeVar("FoundT")


class WorkerPickler(cloudpickle.Pickler):
    """Cloudpickle's pickler, which also takes the locks of `multiprocessing`, as TorchRL's `EnvCreator` holds one.

    The worker gets a new lock of its own. That is enough, since it also gets its own copy of what the lock guards.
    A global random generator, as `from numpy.random import rand` holds one, stands for the worker's own.
    """

    def reducer_override(self, value: Any) -> Any:
        if _is_process_lock(value):
            return threading.RLock, ()
        generator_name = name_of_global_generator(value)
        if generator_name is not None:
            return global_generator, (generator_name,)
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


def find_reachable(value: object, kinds: tuple[type[FoundT], ...], skip: tuple[type, ...] = ()) -> list[FoundT]:
    """Return the objects of these kinds that a worker would get copies of. Those of `skip` are not looked into."""
    finder = _Finder(kinds, skip)
    # A value that cannot be pickled raises later, and with a better message, if it is ever sent to a worker.
    with contextlib.suppress(Exception):
        finder.dump(value)
    return finder.found


class _Finder(WorkerPickler):
    """A pickler that is run only to see each object. What it writes is thrown away."""

    def __init__(self, kinds: tuple[type, ...], skip: tuple[type, ...]) -> None:
        super().__init__(io.BytesIO())
        self._kinds = kinds
        torch = sys.modules.get("torch")
        self._skip = skip if torch is None else (*skip, torch.Tensor)
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._kinds) and name_of_global_generator(value) is None:
            self.found.append(value)
            return tuple, ()
        if isinstance(value, self._skip):
            return tuple, ()
        return super().reducer_override(value)
