"""The random generators of Python, NumPy and gymnasium's spaces."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from typing import Any

import numpy as np

_MT19937_STATE_BYTES = 4 * 625  # A Mersenne Twister's state is 624 words of 32 bits, and the position among them.

# Python

_PYTHON_GENERATOR = vars(random)["_inst"]  # The functions of `random` are its methods.


class PythonSnapshot:
    """Holds a state of `random`. It copies the generator's memory, in a twentieth of the time of `getstate`."""

    def __init__(self) -> None:
        self._state: Any = None  # A copy of that memory, or else what `getstate` returned.
        self._spare_normal: float | None = None

    def take(self) -> None:
        memory = _memory_of_python_generator()
        self._state = random.getstate() if memory is None else memory.tobytes()
        self._spare_normal = _PYTHON_GENERATOR.gauss_next

    def restore(self) -> None:
        memory = _memory_of_python_generator()
        if memory is None:
            random.setstate(self._state)
        else:
            memory[:] = self._state
            _PYTHON_GENERATOR.gauss_next = self._spare_normal


@functools.cache
def _memory_of_python_generator() -> memoryview | None:
    """Return a writable view of its state, or None unless that is seen to lie straight after the object's header."""
    header_bytes = object.__basicsize__
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < header_bytes + _MT19937_STATE_BYTES:
        return None
    state_type = ctypes.c_char * _MT19937_STATE_BYTES
    memory = memoryview(state_type.from_address(id(_PYTHON_GENERATOR) + header_bytes)).cast("B")
    _, (*words, position), _ = random.getstate()
    return memory if memory.cast("I").tolist() == [position, *words] else None


# NumPy

# NumPy's type stubs leave these two functions out.
_get_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class NumpySnapshot:
    """Holds a state of `np.random`. It copies the generator's memory, in a thirtieth of the time of `get_state`."""

    def __init__(self) -> None:
        self._generator: np.random.BitGenerator | None = None
        # This is the memory of the usual Mersenne Twister, or what `get_state` returned for any other generator.
        self._state: bytes | dict[str, Any] = b""
        # NumPy draws normal numbers in pairs, and keeps the second outside that memory until it is used.
        self._spare_normal: float | None = None

    def take(self) -> None:
        """Copy the present state. This moves the generator on, so the caller must then restore, set or seed it."""
        generator = _get_bit_generator()
        self._generator = generator
        if type(generator) is not np.random.MT19937:
            self._state = np.random.get_state(legacy=False)
            return

        memory = _memory_of(generator)
        self._state = memory.tobytes()
        normal = np.random.standard_normal()
        if memory.tobytes() == self._state:  # Nothing was drawn, so that was the spare one.
            self._spare_normal = normal
        else:
            self._spare_normal = None
            np.random.standard_normal()  # This uses up the spare one of the pair that was just drawn.

    def restore(self) -> None:
        """Set the state. Call this only straight after some snapshot's `take`, which leaves NumPy no spare normal."""
        generator = _get_bit_generator()
        if type(generator) is not type(self._generator):
            # Someone has called `set_bit_generator` since, and this state would overrun the memory of another kind.
            generator = self._generator
            _set_bit_generator(generator)

        if isinstance(self._state, dict):
            np.random.set_state(self._state)
            return
        _memory_of(generator)[:] = self._state
        if self._spare_normal is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state(state | {"has_gauss": 1, "gauss": self._spare_normal})


@functools.lru_cache(maxsize=1)
def _memory_of(generator: np.random.MT19937) -> memoryview:
    """Return a writable view of the generator's state. The cache also keeps the generator, and so the view, alive."""
    state_type = ctypes.c_char * _MT19937_STATE_BYTES
    state = state_type.from_address(generator.ctypes.state_address)
    return memoryview(state).cast("B")


# Gymnasium


def generator_of_space(space: object) -> np.random.Generator | None:
    """Return None if the space has neither been seeded nor sampled. Reading `np_random` would give it a generator."""
    generator: np.random.Generator | None = vars(space).get("_np_random")
    return generator


def set_generator_of_space(space: object, generator: np.random.Generator | None) -> None:
    vars(space)["_np_random"] = generator
