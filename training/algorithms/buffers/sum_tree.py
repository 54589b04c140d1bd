"""A tree of sums, with which `PrioritizedBuffer` draws rows in proportion to their priorities.

TorchRL's tree needs a C++ extension that does not load with every torch. This one is wide and shallow, since in NumPy
the time goes by the number of calls: a million leaves take three levels.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from ....common.keys import Array

_NUM_CHILDREN = 32
_MAX_TOP_NODES = 1024


class SumTree:
    """Leaves that begin as zeros. A node is always summed afresh, so the whole tree follows from them to the bit."""

    def __init__(self, num_leaves: int) -> None:
        self._levels: list[Array] = []  # From the leaves up.
        num_nodes = num_leaves
        while num_nodes > _MAX_TOP_NODES:
            num_nodes = math.ceil(num_nodes / _NUM_CHILDREN)
            self._levels.append(np.zeros(num_nodes * _NUM_CHILDREN))
        self._levels.append(np.zeros(num_nodes))

    def get(self, leaves: Array) -> Array:
        return self._levels[0].take(leaves)

    def set(self, leaves: Array, values: Array | float) -> None:
        self._levels[0][leaves] = values
        nodes = leaves
        for level, level_above in itertools.pairwise(self._levels):
            nodes = nodes // _NUM_CHILDREN
            if len(nodes) > len(level_above):
                nodes = np.unique(nodes)
            level_above[nodes] = _children_of(nodes, level).sum(axis=1)

    def find(self, fractions: Array) -> Array:
        """Lay the leaves end to end, and return those that lie at these fractions of their total length.

        Rounding can carry a fraction near 1 past the last leaf that is not zero.
        """
        *lower_levels, top = self._levels
        ends = top.cumsum()
        offsets = fractions * ends[-1]
        nodes: Array = ends[:-1].searchsorted(offsets, side="right")
        offsets -= ends[nodes] - top[nodes]

        each = np.arange(len(nodes))
        for level in reversed(lower_levels):
            lengths = _children_of(nodes, level)
            ends = lengths.cumsum(axis=1)
            ends_after = ends > offsets[:, None]
            ends_after[:, -1] = True
            child = ends_after.argmax(axis=1)
            offsets -= ends[each, child] - lengths[each, child]
            nodes = nodes * _NUM_CHILDREN + child
        return nodes


def _children_of(nodes: Array, level_below: Array) -> Array:
    """Return a row of values for each node. A node that only pads its level gets the last node's."""
    return level_below.reshape(-1, _NUM_CHILDREN).take(nodes, axis=0, mode="clip")
