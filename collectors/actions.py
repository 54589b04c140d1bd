"""Actions: checking a policy's on their way to the envs, and drawing random ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ..specs.leaves import MASK, Array, Leaf
from .layout import Arrays, Layout


def action_writer(leaf: Leaf, target: Array, first: int) -> Callable[[Array], None]:
    """Return a function that checks actions and writes them to `target` in the env's own terms."""
    shape, name = target.shape, leaf.name
    low, high = (leaf.space.low, leaf.space.high) if isinstance(leaf.space, spaces.Box) else (leaf.low, leaf.high)
    rounded = leaf.env_dtype.kind != "f"
    shifted, unsigned_high = (
        bool(np.any(leaf.start)),
        np.asarray(leaf.high if leaf.kind == "index" else 0, np.uint64),
    )

    def refuse(values: Array, bad: Array, expected: str) -> ValueError:
        env = first + int(np.argwhere(bad)[0, 0])
        return ValueError(f"the policy's {name} for env {env} holds {values[bad][0]}, but {expected}")

    def write(values: Array) -> None:
        if values.shape != shape:
            one_hot = leaf.kind == "index" and values.shape[1:] == (sum(leaf.choices),)
            raise ValueError(
                f"the policy's {name} has shape {values.shape}, but for {len(target)} envs the action spec says "
                f"{shape}." + (" It looks one-hot: give an index, as Categorical does." if one_hot else "")
            )
        if leaf.kind == "box":
            if np.count_nonzero(finite := np.isfinite(values)) != finite.size:
                raise refuse(values, ~finite, "an action should be finite, never NaN")
            if rounded and values.dtype.kind == "f":
                values = np.rint(values.astype(np.float64))
            target[...] = np.minimum(np.maximum(values, low), high)
        elif leaf.kind == "index":
            if values.dtype.kind not in "iub":
                if (nan := np.isnan(values)).any():
                    raise refuse(values, nan, "an index should be an integer, never NaN")
                raise ValueError(f"the policy's {name} has dtype {values.dtype}, but an index should be an integer")
            # Read as unsigned, a negative index is too large as well.
            if np.count_nonzero(outside := values.astype(np.uint64) > unsigned_high):
                raise refuse(values, outside, f"the action spec has indices from 0 to {leaf.high}")
            target[...] = values + leaf.start if shifted else values
        else:
            if leaf.kind != "text" and (other := (values != 0) & (values != 1)).any():
                raise refuse(values, other, "the action spec holds only 0 and 1")
            if leaf.kind == "onehot":
                edges = np.cumsum([0, *leaf.segments[:-1]])
                counts = np.add.reduceat(values.astype(np.int64), edges, axis=-1)
                if (counts != 1).any():
                    raise refuse(counts, counts != 1, "a one-hot action holds exactly one 1")
            target[...] = values

    return write


def mask_segments(layout: Layout) -> list[int] | None:
    """Where each categorical choice starts in the action mask, if there is one that fits the actions."""
    sizes = [size for leaf in layout.action for size in leaf.choices]
    fits = any(leaf.key == MASK and leaf.shape == (sum(sizes),) for leaf in layout.observation)
    return np.cumsum([0, *sizes[:-1]]).tolist() if fits and sizes else None


class RandomActions:
    """Uniform where the space is bounded, and always finite and legal.

    Numbers are drawn for all `total` envs, so that an env's actions do not depend on its worker.
    """

    def __init__(self, layout: Layout, seed: np.random.SeedSequence, rows: slice, total: int) -> None:
        self._leaves, self._rows, self._total = layout.action, rows, total
        self._masked = mask_segments(layout) is not None
        self._rng = np.random.default_rng(seed)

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
        log = -sum(np.log((part >= 0).sum(1)) for part in parts)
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
