"""The rollout: alternate a policy and some envs, and fill their rows of a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..specs.leaves import MASK, Array
from .acting import Actor, Values, acting, next_state, overrule, state_keys, zero_state
from .actions import RandomActions, action_writer, mask_segments
from .feed import Feed
from .layout import FILLER, IS_INIT, TERMINATED, TRUNCATED, Arrays, Ended, Layout

_NUMPY_DTYPES = {
    torch.float32,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.bool,
}


class Envs(Protocol):
    """One group, or a pool of them."""

    layout: Layout
    arrays: Arrays
    ragged: bool
    first: int

    def step(self, only: Sequence[int] | None = None) -> tuple[list[Ended], list[int]]:
        """Return the episodes that ended, and the envs that were replaced and have yet to step."""


class Request(NamedTuple):
    steps: int
    total_envs: int
    action_seed: np.random.SeedSequence | None  # if the actions are to be random
    state: Values  # the policy's, for these envs
    start: int = 0  # the first row to fill


@dataclass
class Piece:
    """What a rollout gives besides the arrays that it fills. `values` are `[envs, rows, ...]`."""

    rows: int
    values: Values = field(default_factory=dict)
    ended: list[tuple[int, Any]] = field(default_factory=list)  # each with its last row, or -1
    state: Values = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrays and plain tuples pickle several times more quickly, and the caller unpickles while workers idle."""
        values = {k: v.numpy() if getattr(v, "dtype", None) in _NUMPY_DTYPES else v for k, v in self.values.items()}
        return _unpickled_piece, (
            self.rows,
            values,
            [(row, tuple(episode)) for row, episode in self.ended],
            self.state,
        )


def _unpickled_piece(rows: int, values: Values, ended: list[tuple[int, Any]], state: Values) -> Piece:
    tensors = {k: torch.from_numpy(v) for k, v in values.items() if isinstance(v, np.ndarray) and v.dtype != object}
    return Piece(rows, values | tensors, ended, state)


class Rollout:
    """Keys that `out` lacks (the policy's, text, and observations on a GPU) are returned as values."""

    def __init__(
        self, envs: Envs, actor: Actor | None, request: Request, out: Arrays, feed: Feed | None = None
    ) -> None:
        self._envs, self._actor, self._request, self._out = envs, actor, request, out
        layout, arrays = envs.layout, envs.arrays
        self._size = len(arrays[IS_INIT])
        self._feed = feed or Feed(arrays)
        self._state = request.state
        self._rows: list[Values] = []
        self._ended: list[tuple[int, Ended]] = []
        if envs.ragged:  # at worst, every other step is spent on a reset
            out = {key: np.empty((self._size, 2 * request.steps, *a.shape[2:]), a.dtype) for key, a in out.items()}
            out[FILLER] = np.empty((self._size, 2 * request.steps), bool)
        self._record = out
        self._before = [(out[key].swapaxes(0, 1), arrays[key]) for key in (*layout.before, FILLER) if key in out]
        self._after = [(out[key].swapaxes(0, 1), arrays[key]) for key in layout.after if key in out]
        self._inputs = list(layout.before)
        self._kept_before = [key for key in layout.before if key not in out]
        self._kept_after = [key for key in layout.after if key not in out]
        self._writers = [(leaf.key, action_writer(leaf, arrays[leaf.key], envs.first)) for leaf in layout.action]
        self._segments = mask_segments(layout)
        self._random = None
        if request.action_seed is not None:
            rows = slice(envs.first, envs.first + self._size)
            self._random = RandomActions(layout, request.action_seed, rows, request.total_envs)

    def run(self) -> Piece:
        actor, request = self._actor, self._request
        with contextlib.nullcontext() if actor is None else acting(actor, self._envs.layout, self._size) as act:
            for row in range(request.start, request.steps):
                self._advance(act, row)
            if self._envs.ragged:
                missing = self._record[FILLER][:, : request.steps].sum(1)
                while missing.max() > 0:
                    self._advance(act, row := len(self._rows))
                    missing -= ~self._record[FILLER][:, row]
        piece = self._piece()
        return self._drop_surplus(piece) if self._envs.ragged else piece

    def so_far(self) -> Piece:
        """The rows that were complete when an env failed."""
        return Piece(0) if self._envs.ragged or not self._rows else self._piece()

    def _advance(self, act: Callable[[Values], Values] | None, row: int) -> None:
        for target, array in self._before:
            target[row] = array
        values = self._decide(act)
        ended, lost = self._envs.step()
        while lost:  # their worker was replaced: begin this row again, for them alone
            if row:
                interrupt(self._record, lost, row - 1)
            for target, array in self._before:
                target[row, lost] = array[lost]
            for key, value in self._decide(act).items():
                values[key] = _patched(values[key], value, lost)
            more, lost = self._envs.step(lost)
            ended += more
        for target, array in self._after:
            target[row] = array
        for key in self._kept_after:
            values.setdefault(key, self._feed.read(key))
        self._carry_state(values)
        self._rows.append(values)
        if ended:
            self._ended += [(row, episode) for episode in ended]

    def _decide(self, act: Callable[[Values], Values] | None) -> Values:
        """Write the actions for the envs, and return the row's values."""
        arrays, feed = self._envs.arrays, self._feed
        inputs = {key: feed.read(key) for key in self._inputs}
        values = {key: inputs[key] for key in self._kept_before}
        if self._segments is not None:
            self._check_masks(arrays[MASK])
        if self._state:
            state = zero_state(self._state, inputs[IS_INIT]) if arrays[IS_INIT].any() else self._state
            inputs |= state
            values |= state
        if act is not None:
            values |= (outputs := act(inputs))
            if not self._rows:
                self._check_keys(outputs)
        if self._random is not None:
            self._randomize(values, inputs[IS_INIT].device)
        for key, write in self._writers:
            if key not in values:
                wrote = [".".join(name) for name in values if name not in inputs]
                raise ValueError(f"the policy did not write {'.'.join(key)!r}, which the env needs; it wrote {wrote}")
            write(feed.fetch(values[key]))
        return values

    def _check_keys(self, outputs: Values) -> None:
        ours = {*self._envs.layout.after, ("next", "done"), ("next", "is_init"), ("collector", "traj_ids")}
        # A TorchRL env may list the policy's declared state among its observations.
        if taken := (outputs.keys() & ours) - {("next", *key) for key in self._state}:
            raise ValueError(f"the policy wrote {sorted(taken)}, where the batch has the env's data. Use other keys.")

    def _check_masks(self, masks: Array) -> None:
        assert self._segments is not None
        if not (possible := np.logical_or.reduceat(masks, self._segments, axis=1)).all():
            index = self._envs.first + int(np.argwhere(~possible)[0, 0])
            raise ValueError(f"env {index}: action_mask allows no action, though the episode has not ended")

    def _randomize(self, values: Values, device: torch.device) -> None:
        """The policy, if any, has still run: its state stays true, and every batch has the same keys."""
        assert self._random is not None
        for key, write in self._writers if not self._rows else ():
            if key in values:  # so that an action which does not fit is an error now, and not after the warm-up
                write(self._feed.fetch(values[key]))
        actions, log_prob = self._random(self._envs.arrays)
        for key, action in actions.items():
            if action.dtype != object:
                action = torch.from_numpy(action).to(torch.as_tensor(values[key]) if key in values else device)  # type: ignore[assignment]
            values[key] = action
        if self._actor is not None:
            overrule(self._actor, values, torch.from_numpy(log_prob).to(device))

    def _carry_state(self, values: Values) -> None:
        if not self._rows:
            env_keys = {*self._kept_after} - {("next", *key) for key in self._state}
            self._state_keys = state_keys(values.keys() - env_keys)
            for key, source in self._state_keys.items():
                values.setdefault(key, torch.zeros_like(values[source]))  # at its very first step there is none
        if self._state or self._state_keys:
            self._state = next_state(self._state, self._state_keys, values)

    def _piece(self) -> Piece:
        keys = self._rows[0].keys()
        if odd := next((keys ^ row.keys() for row in self._rows if row.keys() != keys), None):
            raise ValueError(f"the policy wrote {sorted('.'.join(key) for key in odd)} on some steps but not on all")
        values = {key: join([row[key] for row in self._rows], "stack", 1) for key in keys}
        if self._actor is not None and self._actor.plain:
            self._actor.module.finish(values)
        return Piece(len(self._rows), values, self._ended, {key: value.clone() for key, value in self._state.items()})

    def _drop_surplus(self, piece: Piece) -> Piece:
        """Keep each env's first real rows. Where it had more, its episode is interrupted."""
        steps, real = self._request.steps, ~self._record[FILLER][:, : piece.rows]
        rows = np.argsort(~real, axis=1, kind="stable")[:, :steps]
        for key, target in self._out.items():
            target[...] = _take(self._record[key], rows)
        counts = real.cumsum(1)
        was_over = self._out[TERMINATED][:, -1, 0] | self._out[TRUNCATED][:, -1, 0]
        ended = []
        for row, episode in piece.ended:
            index = episode.env - self._envs.first
            if (row := counts.item(index, row) - 1) >= steps:
                row, was_over[index] = -1 if was_over[index] else steps - 1, True
            ended.append((row, episode))
        cut = np.flatnonzero(counts[:, -1] > steps).tolist()
        interrupt(self._out, cut, steps - 1)
        self._envs.arrays[IS_INIT][cut] = True
        return Piece(steps, {key: _take(value, rows) for key, value in piece.values.items()}, ended, piece.state)


def interrupt(out: Arrays, envs: Sequence[int], row: int) -> None:
    out[TRUNCATED][envs, row] |= ~out[TERMINATED][envs, row]


def join(parts: Sequence[Any], how: str, axis: int) -> Any:
    """Stack or concatenate tensors, or arrays."""
    return getattr(np if isinstance(parts[0], np.ndarray) else torch, how)(list(parts), axis)


def _patched(values: Any, others: Any, rows: list[int]) -> Any:
    values = values.copy() if isinstance(values, np.ndarray) else values.clone()
    values[rows] = others[rows]
    return values


def _take(values: Any, rows: Array) -> Any:
    """Each env's own rows. One flat index is several times quicker than two."""
    places = (rows + np.arange(len(rows))[:, None] * values.shape[1]).ravel()
    flat = values.reshape(len(rows) * values.shape[1], *values.shape[2:])
    if isinstance(flat, np.ndarray):
        return flat.take(places, 0).reshape(*rows.shape, *flat.shape[1:])
    return flat.index_select(0, torch.from_numpy(places).to(flat.device)).unflatten(0, rows.shape)
