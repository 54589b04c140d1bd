"""Random legal actions, and the check that a mask allows any."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...specs.leaves import MASK, Array, Leaf
from ..batches.layout import Arrays, Layout


def mask_segments(layout: Layout) -> list[int] | None:
    """Where each categorical choice starts in the action mask, if there is one that fits the actions."""
    sizes = [size for leaf in layout.action for size in leaf.choices]
    fits = any(leaf.key == MASK and leaf.shape == (sum(sizes),) for leaf in layout.observation)
    return np.cumsum([0, *sizes[:-1]]).tolist() if fits and sizes else None


def mask_checker(layout: Layout, arrays: Arrays, first: int) -> Callable[[], None] | None:
    if (segments := mask_segments(layout)) is None:
        return None

    def check() -> None:
        if not (possible := np.logical_or.reduceat(arrays[MASK], segments, axis=1)).all():
            index = first + int(np.argwhere(~possible)[0, 0])
            raise ValueError(f"env {index}: action_mask allows no action, though the episode has not ended")

    return check


class RandomActions:
    """Uniform where the space is bounded, and always finite and legal.

    Numbers are drawn for all `total` envs, so that an env's actions do not depend on its worker.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator, rows: slice, total: int) -> None:
        self._leaves, self._rows, self._total = layout.action, rows, total
        self._masked = mask_segments(layout) is not None
        self._rng = rng

    def __call__(self, arrays: Arrays) -> tuple[Arrays, Array]:
        """Return the actions and their log-probability."""
        actions, log_prob, offset = {}, np.zeros(self._rows.stop - self._rows.start), 0
        for leaf in self._leaves:
            size = (self._total, *leaf.shape)
            if leaf.kind == "text":
                values, log = self._text(leaf), 0.0
            elif leaf.choices and (self._masked or leaf.kind == "onehot"):
                legal = arrays[MASK][:, offset:] if self._masked else None
                values, log = self._choose(leaf, legal)
                offset += sum(leaf.choices)
            elif leaf.dtype.kind == "f":
                values, log = self._continuous(leaf, size)
            else:
                values = self._rng.integers(leaf.low, leaf.high, size, leaf.dtype, endpoint=True)[self._rows]
                log = -np.log(leaf.high.astype(float) - leaf.low.astype(float) + 1).sum()
            actions[leaf.key] = values
            log_prob += log
        return actions, log_prob

    def _choose(self, leaf: Leaf, legal: Array | None) -> tuple[Array, Any]:
        repeats = leaf.size // sum(leaf.choices) if leaf.kind == "onehot" else 1
        sizes: Sequence[int] = leaf.choices * repeats
        scores = self._rng.random((self._total, sum(sizes)))[self._rows]
        if legal is not None:
            scores[~legal[:, : sum(sizes)].astype(bool)] = -1
        parts = np.split(scores, np.cumsum(sizes)[:-1], axis=1)
        log = -sum(np.log(np.maximum((part >= 0).sum(1), 1)) for part in parts)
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
        return values.astype(leaf.dtype), log.reshape(len(values), -1).sum(1)

    def _text(self, leaf: Leaf) -> Array:
        if leaf.space is None:
            raise ValueError(f"{leaf.name} is non-tensor data with no space to sample. Give the collector a policy.")
        space, values = copy.copy(leaf.space), []
        for seed in self._rng.integers(2**31, size=self._total)[self._rows]:
            space.seed(int(seed))
            values.append(space.sample())
        return np.array(values, dtype=object)
