"""Random legal actions, and the check that a mask allows any."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK, Array, Key, Leaf
from ..batches.layout import Arrays, Layout


class Masked(NamedTuple):
    """An action mask that fits its actions: the env's, or a group's."""

    key: Key
    columns: dict[Key, slice]  # of each discrete action
    segments: list[int]  # where each categorical choice starts


def masks_of(layout: Layout) -> list[Masked]:
    masks, specs = [], layout.specs
    for prefix, own in [((), specs), *(((group,), specs.of_agent(group)) for group in specs.groups)]:
        actions = [leaf for leaf in leaves_of(own).action if leaf.choices]
        starts = np.cumsum([0, *(size for leaf in actions for size in leaf.choices)]).tolist()
        if actions and any(leaf.key == MASK and leaf.shape == (starts[-1],) for leaf in leaves_of(own).observation):
            edges = itertools.pairwise(np.cumsum([0, *(sum(leaf.choices) for leaf in actions)]).tolist())
            columns = {prefix + leaf.key: slice(*edge) for leaf, edge in zip(actions, edges, strict=True)}
            masks.append(Masked(prefix + MASK, columns, starts[:-1]))
    return masks


def mask_checker(layout: Layout, arrays: Arrays, first: int) -> Callable[[], None] | None:
    def check() -> None:
        for key, _, segments in masks:
            if not (possible := np.logical_or.reduceat(arrays[key], segments, axis=-1)).all():
                env, place, *_ = np.argwhere(~possible)[0]
                agent = f", agent {layout.specs.groups[key[0]][place]!r}" if key[1:] else ""
                mend = ". For a game of turns, use rollspec.envs.TwoPlayer." * bool(agent)
                raise ValueError(
                    f"env {first + env}{agent}: action_mask allows no action, though the episode has not ended{mend}"
                )

    return check if (masks := masks_of(layout)) else None


class RandomActions:
    """Uniform where the space is bounded, and always finite and legal.

    Numbers are drawn for all `total` envs, so that an env's actions do not depend on its worker.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator, rows: slice, total: int) -> None:
        self._leaves, self._rows, self._total = layout.action, rows, total
        self._masks = {key: (mask.key, own) for mask in masks_of(layout) for key, own in mask.columns.items()}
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
