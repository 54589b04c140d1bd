"""Moves a worker's rows into the batch's memory, and halves the observations that have to cross a network for that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...common.keys import Values
from ...specs.leaves import Array
from .layout import IS_INIT, Arrays, Layout


class FinalObservations(NamedTuple):
    """Stands for an observation under `next`, which mostly holds what the following step's root does.

    Attributes:
        where: `[envs, steps]`: the steps for which that is not so, at the end of an episode or of the batch.
        values: Their observations.
    """

    where: Array
    values: Array


def pack_observations(values: Values, layout: Layout) -> Values:
    is_init = values[IS_INIT][..., 0]
    is_final = np.ones(is_init.shape, bool)
    is_final[:, :-1] = is_init[:, 1:]
    packed = dict(values)
    for leaf in layout.observation:
        if leaf.kind == "box":
            packed["next", *leaf.key] = FinalObservations(is_final, values["next", *leaf.key][is_final])
    return packed


def move_into(out: Arrays, values: Values) -> Values:
    """Write each value that fits its array in `out`, unpacking it if need be. Return the other values."""
    others = {}
    for key, value in values.items():
        target = out.get(key)
        if target is None:
            others[key] = value
        elif type(value) is FinalObservations:
            target[:, :-1] = values[key[1:]][:, 1:]
            target[value.where] = value.values
        elif value.shape != target.shape or value.dtype != target.dtype:
            others[key] = value
        elif not np.may_share_memory(value, target):
            target[...] = value
    return others
