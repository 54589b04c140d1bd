"""Sending an `EnvSource` to another process."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import warnings
from typing import Any

import cloudpickle
import gymnasium as gym

from ..common.captured_tensors import mark_captured
from ..common.pickling import dumps
from .source import EnvSource, captured_by, paths_in_main


def pack_source(source: EnvSource) -> bytes:
    """Pickle this source with what only this process knows: `__main__`, and run-time registrations."""
    known = source.factory is None and source.recipe.id in gym.registry
    registrations = []
    for spec in gym.registry.values():
        # Unpickling another env's class could import anything, torch included.
        if not known or isinstance(spec.entry_point, str):
            with contextlib.suppress(Exception):  # an unrelated env may be unpicklable
                registrations.append(cloudpickle.dumps(spec))
    own = gym.registry.get(source.recipe.id)
    paths = paths_in_main(source)
    paths += [p for s in gym.registry.values() if (p := str(s.entry_point)).startswith("__main__:")]
    main = {name: getattr(sys.modules["__main__"], name, None) for name in map(_top_name, paths)}
    tensors = captured_by(source).tensors
    try:
        return dumps((source, tensors, own, main, registrations))
    except Exception as error:
        raise TypeError(
            f"{source.label} cannot be sent to another process: {error}. Create such objects inside the "
            "function that builds the env."
        ) from error


def unpack_source(packed: bytes) -> EnvSource:
    """Undo `pack_source`, in a process of our own."""
    source, tensors, own, main, registrations = pickle.loads(packed)
    mark_captured(tensors)
    vars(sys.modules["__main__"]).update(main)
    for registration in registrations:
        with contextlib.suppress(Exception):
            spec = pickle.loads(registration)
            gym.registry[spec.id] = spec
    if own is not None:
        gym.registry[own.id] = own
    # A module that registers its ids on import will find them there already.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    assert isinstance(source, EnvSource)
    return source


def _top_name(main_path: Any) -> str:
    return re.split("[.:]", main_path)[1]
