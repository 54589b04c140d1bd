"""Sending an `EnvSource` to another process: a collector's worker, or the one that `probe.py` starts.

That process does not run the user's script. So what the script has defined or registered must travel with the source.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ..common.captured_tensors import mark_captured
from ..common.pickling import dumps
from .import_paths import paths_in_main, split_import_path
from .source import EnvSource, captured_by

if TYPE_CHECKING:
    import torch


class _Parcel(NamedTuple):
    """A source, and what only the sending process knows."""

    source: EnvSource
    captured_tensors: list[torch.Tensor]
    own_registration: EnvSpec | None  # Gymnasium's entry for the source's id.
    main_objects: dict[str, Any]  # What the recipe and the registrations name in `__main__`.
    other_registrations: list[bytes]  # Each is pickled apart, so that one that fails does not stop the rest.


def pack_source(source: EnvSource) -> bytes:
    """Pickle the source for `unpack_source`.

    Raises:
        TypeError: Its factory has captured something that cannot be pickled.
    """
    parcel = _Parcel(
        source=source,
        captured_tensors=captured_by(source).tensors,
        own_registration=gym.registry.get(source.recipe.id),
        main_objects=_main_objects(source),
        other_registrations=_pickled_registrations(source),
    )
    try:
        return dumps(parcel)
    except Exception as error:
        raise TypeError(
            f"{source.label} cannot be sent to another process: {error}. Create such objects inside the "
            "function that builds the env."
        ) from error


def unpack_source(packed: bytes) -> EnvSource:
    """Undo `pack_source`. This changes `__main__` and gymnasium's registry, so it is for rollspec's own processes."""
    parcel: _Parcel = pickle.loads(packed)
    mark_captured(parcel.captured_tensors)
    vars(sys.modules["__main__"]).update(parcel.main_objects)
    for pickled in parcel.other_registrations:
        with contextlib.suppress(Exception):
            registration = pickle.loads(pickled)
            gym.registry[registration.id] = registration
    if parcel.own_registration is not None:
        gym.registry[parcel.own_registration.id] = parcel.own_registration
    # A module that registers its ids on import will find them there already.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    return parcel.source


def _pickled_registrations(source: EnvSource) -> list[bytes]:
    """Return the entries of gymnasium's registry that the source might use."""
    is_registered_id = source.factory is None and source.recipe.id in gym.registry
    pickled = []
    for registration in gym.registry.values():
        # Unpickling another env's class could import anything, torch included. An import path costs nothing.
        if is_registered_id and not isinstance(registration.entry_point, str):
            continue
        with contextlib.suppress(Exception):  # An unrelated env may be unpicklable.
            pickled.append(cloudpickle.dumps(registration))
    return pickled


def _main_objects(source: EnvSource) -> dict[str, Any]:
    paths = paths_in_main(source.recipe)
    for registration in gym.registry.values():
        entry_point = str(registration.entry_point)
        if entry_point.startswith("__main__:"):
            paths.append(entry_point)
    objects = {}
    for path in paths:
        _, name, *_ = split_import_path(path)
        objects[name] = getattr(sys.modules["__main__"], name, None)
    return objects
