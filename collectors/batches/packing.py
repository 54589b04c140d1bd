"""Sending each observation once: `next` mostly holds what the following row does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...common.keys import Values
from ...specs.leaves import Array
from .layout import IS_INIT, Arrays, Layout


class Finals(NamedTuple):
    """Of an observation under `next`, the rows that no following row repeats."""

    where: Array
    values: Array


def pack(values: Values, layout: Layout) -> Values:
    where = np.ones(values[IS_INIT].shape[:2], bool)
    where[:, :-1] = values[IS_INIT][:, 1:, 0]
    keys = [("next", *leaf.key) for leaf in layout.observation if leaf.kind == "box"]
    return values | {key: Finals(where, values[key][where]) for key in keys}


def unpack(values: Values, out: Arrays) -> None:
    """Move into `out` each value that fits there, and leave None in its place."""
    given = dict(values)
    for key in given.keys() & out.keys():
        if type(value := given[key]) is Finals:
            out[key][:, :-1] = given[key[1:]][:, 1:]
            out[key][value.where] = value.values
        elif value is None or (value.shape, value.dtype) != (out[key].shape, out[key].dtype):
            continue
        elif not np.may_share_memory(value, out[key]):
            out[key][...] = value
        values[key] = None
