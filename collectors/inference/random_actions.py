"""Random legal actions, and the check that a mask allows any."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...specs.leaves import Array, Leaf
from ..batches.layout import Arrays, Layout
from ..batches.masks import find_masked_actions


class RandomActions:
    """Uniform where the space is bounded, and always finite and legal.

    Numbers are drawn for all `total` envs, so that an env's actions do not depend on its worker.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator, rows: slice, total: int) -> None:
        self._leaves, self._rows, self._total = layout.action, rows, total
        self._masks = {
            key: (mask.key, own) for mask in find_masked_actions(layout) for key, own in mask.columns.items()
        }
        self._rng, self._groups = rng, layout.specs.groups

    def __call__(self, arrays: Arrays) -> tuple[Arrays, Array]:
        """Return the actions and their log-probability. `by_group` then has that of each agent's."""
        actions, log_prob = {}, np.zeros(self._rows.stop - self._rows.start)
        self.by_group = {group: np.zeros((len(log_prob), len(agents))) for group, agents in self._groups.items()}
        for leaf in self._leaves:
            size = (self._total, *leaf.shape)
            if leaf.kind == "text":
                values, log = self._text(leaf), np.zeros((1, 1))
            elif leaf.key in self._masks:
                mask, columns = self._masks[leaf.key]
                values, log = self._choose(leaf, arrays[mask][..., columns].reshape(len(log_prob), -1))
            elif leaf.kind == "onehot":
                values, log = self._choose(leaf, None)
            elif leaf.dtype.kind == "f":
                values, log = self._continuous(leaf, size)
            else:
                values = self._rng.integers(leaf.low, leaf.high, size, leaf.dtype, endpoint=True)[self._rows]
                log = -np.log(leaf.high.astype(float) - leaf.low.astype(float) + 1).reshape(1, -1)
            actions[leaf.key] = values
            log_prob += log.sum(1)
            if (own := self.by_group.get(leaf.key[0])) is not None and leaf.kind != "text":
                own += log.reshape(len(log), own.shape[1], -1).sum(2)
        return actions, log_prob

    def _choose(self, leaf: Leaf, legal: Array | None) -> tuple[Array, Any]:
        repeats = leaf.size // sum(leaf.choices) if leaf.kind == "onehot" else 1
        sizes: Sequence[int] = leaf.choices * repeats
        scores = self._rng.random((self._total, sum(sizes)))[self._rows]
        if legal is not None:
            scores[~legal.astype(bool)] = -1
        parts = np.split(scores, np.cumsum(sizes)[:-1], axis=1)
        log = -np.log(np.maximum(np.stack([(part >= 0).sum(1) for part in parts], 1), 1))
        if leaf.kind == "onehot":
            values = np.concatenate([part == part.max(1, keepdims=True) for part in parts], axis=1)
        else:
            values = np.stack([part.argmax(1) for part in parts], axis=1)
        return values.reshape(-1, *leaf.shape).astype(leaf.dtype), log

    def _continuous(self, leaf: Leaf, size: tuple[int, ...]) -> tuple[Array, Any]:
        has_low, has_high = np.isfinite(leaf.low), np.isfinite(leaf.high)
        low, high = (
            np.where(has_low, leaf.low, 0).astype(float),
            np.where(has_high, leaf.high, 0).astype(float),
        )
        values = low + (high - low) * self._rng.random(size)[self._rows]
        log = np.broadcast_to(-np.log(np.where(high > low, high - low, 1)), values.shape)
        if not (bounded := has_low & has_high).all():
            normal = self._rng.standard_normal(size)[self._rows]
            tails = np.where(has_low, low + abs(normal), np.where(has_high, high - abs(normal), normal))
            values = np.where(bounded, values, tails)
            log = np.where(bounded, log, np.log(1 + (has_low | has_high)) - (normal**2 + np.log(2 * np.pi)) / 2)
        return values.astype(leaf.dtype), log.reshape(len(values), -1)

    def _text(self, leaf: Leaf) -> Array:
        if leaf.space is None:
            raise ValueError(f"{leaf.name} is non-tensor data with no space to sample. Give the collector a policy.")
        space, values = copy.copy(leaf.space), []
        for seed in self._rng.integers(2**31, size=self._total)[self._rows]:
            space.seed(int(seed))
            values.append(space.sample())
        return np.array(values, dtype=object)
