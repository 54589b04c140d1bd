"""Random legal actions, for a collector with no policy and for `init_random_frames`."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from ...specs.leaves import Array, Leaf
from ..batches.layout import Arrays, Layout
from ..batches.masks import find_masked_actions


class RandomDraw(NamedTuple):
    """One step's actions.

    Attributes:
        log_prob: Of each env's whole action.
        agent_log_probs: For each group, `[envs, agents]`.
    """

    actions: Arrays
    log_prob: Array
    agent_log_probs: dict[str, Array]


class _LeafDraw(NamedTuple):
    values: Array
    log_probs: Array  # `[envs, parts]`, or `[1, parts]` if they are the same for all envs.


class RandomActions:
    """Uniform where the space is bounded, and always finite and legal.

    Numbers are drawn for all `total_envs` of a batch, and only those of `rows` are used. So an env's actions do not
    depend on which worker has it.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator, rows: slice, total_envs: int) -> None:
        self._layout = layout
        self._rng = rng
        self._rows = rows
        self._num_envs = rows.stop - rows.start
        self._total_envs = total_envs
        self._masks = {key: masked for masked in find_masked_actions(layout) for key in masked.columns}

    def draw(self, arrays: Arrays) -> RandomDraw:
        """`arrays` holds the action masks, if there are any."""
        actions = {}
        log_prob = np.zeros(self._num_envs)
        groups = self._layout.groups
        agent_log_probs = {group: np.zeros((self._num_envs, len(agents))) for group, agents in groups.items()}
        for leaf in self._layout.action:
            if leaf.kind == "text":
                actions[leaf.key] = self._draw_text(leaf)
                continue
            actions[leaf.key], log_probs = self._draw_numbers(leaf, arrays)
            log_prob += log_probs.sum(1)
            group = leaf.key[0]
            if group in groups:
                agent_log_probs[group] += log_probs.reshape(len(log_probs), len(groups[group]), -1).sum(2)
        return RandomDraw(actions, log_prob, agent_log_probs)

    def _draw_numbers(self, leaf: Leaf, arrays: Arrays) -> _LeafDraw:
        masked = self._masks.get(leaf.key)
        if masked is not None:
            legal = arrays[masked.key][..., masked.columns[leaf.key]]
            return self._draw_choices(leaf, legal.reshape(self._num_envs, -1))
        if leaf.kind == "onehot":
            return self._draw_choices(leaf, legal=None)
        if leaf.dtype.kind == "f":
            return self._draw_floats(leaf)
        return self._draw_integers(leaf)

    def _draw_integers(self, leaf: Leaf) -> _LeafDraw:
        shape = (self._total_envs, *leaf.shape)
        values = self._rng.integers(leaf.low, leaf.high, shape, leaf.dtype, endpoint=True)[self._rows]
        num_options = leaf.high.astype(float) - leaf.low.astype(float) + 1
        return _LeafDraw(values, -np.log(num_options).reshape(1, -1))

    def _draw_choices(self, leaf: Leaf, legal: Array | None) -> _LeafDraw:
        """Give every option a random score, and take the best legal one of each choice."""
        sizes = leaf.choices
        if leaf.kind == "onehot":
            sizes *= leaf.size // sum(sizes)  # Its choices are those of the last dimension alone.
        scores = self._rng.random((self._total_envs, sum(sizes)))[self._rows]
        if legal is not None:
            scores[~legal.astype(bool)] = -1
        choices = np.split(scores, np.cumsum(sizes)[:-1], axis=1)

        if leaf.kind == "onehot":
            values = np.concatenate([choice == choice.max(1, keepdims=True) for choice in choices], axis=1)
        else:
            values = np.stack([choice.argmax(1) for choice in choices], axis=1)
        num_legal = np.stack([(choice >= 0).sum(1) for choice in choices], axis=1)
        return _LeafDraw(values.reshape(-1, *leaf.shape).astype(leaf.dtype), -np.log(np.maximum(num_legal, 1)))

    def _draw_floats(self, leaf: Leaf) -> _LeafDraw:
        """Uniform between two bounds, half-normal beyond one, and normal with none."""
        shape = (self._total_envs, *leaf.shape)
        has_low = np.isfinite(leaf.low)
        has_high = np.isfinite(leaf.high)
        low = np.where(has_low, leaf.low, 0).astype(float)
        high = np.where(has_high, leaf.high, 0).astype(float)

        values = low + (high - low) * self._rng.random(shape)[self._rows]
        width = np.where(high > low, high - low, 1)
        log_probs = np.broadcast_to(-np.log(width), values.shape)

        bounded = has_low & has_high
        if not bounded.all():
            normal = self._rng.standard_normal(shape)[self._rows]
            unbounded_values = np.where(has_high, high - abs(normal), normal)
            unbounded_values = np.where(has_low, low + abs(normal), unbounded_values)
            folds = np.where(has_low | has_high, 2, 1)
            unbounded_log_probs = np.log(folds) - (normal**2 + np.log(2 * np.pi)) / 2
            values = np.where(bounded, values, unbounded_values)
            log_probs = np.where(bounded, log_probs, unbounded_log_probs)
        return _LeafDraw(values.astype(leaf.dtype), log_probs.reshape(self._num_envs, -1))

    def _draw_text(self, leaf: Leaf) -> Array:
        if leaf.space is None:
            raise ValueError(f"{leaf.name} is non-tensor data with no space to sample. Give the collector a policy.")
        space = copy.copy(leaf.space)
        texts = []
        for seed in self._rng.integers(2**31, size=self._total_envs)[self._rows]:
            space.seed(int(seed))
            texts.append(space.sample())
        return np.array(texts, dtype=object)
