"""The ways to drop a Tetris piece, and the board that each would leave. `Tetris` makes its observation from these.

A board is an array of booleans, and its row 0 is the top.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..specs.leaves import Array

HEIGHT = 20
WIDTH = 10
NUM_ROTATIONS = 4
NUM_FEATURES = 6


class Placement(NamedTuple):
    """One way to drop a piece."""

    action: int
    piece: Any  # The game's own object for the rotated piece.
    x: int  # The game's own column for it, which counts the board's padding.
    rows: Array  # The rows of its four cells, while it is at the top of the board.
    columns: Array


class Outcomes(NamedTuple):
    """What would come of a piece's placements on one board. Each array has an entry for each placement."""

    drop_distances: Array  # It is negative if the piece does not fit.
    new_holes: Array
    features: Array


class PiecePlacements:
    """All distinct ways to drop one kind of piece."""

    def __init__(self, game: Any, piece: Any) -> None:
        self.placements = _distinct_placements(game, piece)
        self.actions = np.array([placement.action for placement in self.placements])
        self._rows = np.array([placement.rows for placement in self.placements])
        self._columns = np.array([placement.columns for placement in self.placements])

    def simulate(self, board: Array) -> Outcomes:
        """Drop the piece in every way at once, each on its own copy of the board."""
        heights = _column_heights(board)
        free_rows_below_cells = HEIGHT - 1 - heights[self._columns] - self._rows
        drop_distances = free_rows_below_cells.min(axis=1)
        landed_rows = self._rows + np.maximum(drop_distances, 0)[:, None]

        num_placements = len(self.placements)
        boards = np.repeat(board[None], num_placements, axis=0)
        board_indices = np.arange(num_placements)[:, None]
        boards[board_indices, landed_rows, self._columns] = True
        lines_cleared = _clear_full_rows(boards)

        new_heights = _column_heights(boards)
        # A hole is an empty cell below the top of its column.
        holes_before = heights.sum() - board.sum()
        holes_after = new_heights.sum(axis=1) - boards.sum(axis=(1, 2))
        new_holes = holes_after - holes_before
        landing_height = HEIGHT - landed_rows.mean(axis=1)
        bumpiness = np.abs(np.diff(new_heights)).sum(axis=1)
        features = [
            lines_cleared,
            new_holes,
            landing_height / 4,
            bumpiness / 4,
            new_heights.mean(axis=1) / 10,
            new_heights.max(axis=1) / 10,
        ]
        return Outcomes(drop_distances, new_holes, np.stack(features, axis=1))


def _distinct_placements(game: Any, piece: Any) -> list[Placement]:
    """A rotation that looks the same as an earlier one is left out."""
    placements = []
    seen_shapes = set()
    for rotation in range(NUM_ROTATIONS):
        rows, columns = piece.matrix.nonzero()
        # The piece's matrix may have empty columns on its left.
        left_margin = columns.min()
        columns = columns - left_margin
        shape = (*(rows - rows.min()), *columns)
        if shape not in seen_shapes:
            seen_shapes.add(shape)
            for column in range(WIDTH - columns.max()):
                action = rotation * WIDTH + column
                x = column - left_margin + game.padding
                placements.append(Placement(action, piece, x, rows, columns + column))
        piece = game.rotate(piece)
    return placements


def _clear_full_rows(boards: Array) -> Array:
    """Remove each board's full rows in place, and return how many each had."""
    is_full: Any = boards.all(axis=2)
    counts: Array = is_full.sum(axis=1)
    for index in np.flatnonzero(counts):
        empty_rows = np.zeros((counts[index], WIDTH), bool)
        kept_rows = boards[index][~is_full[index]]
        boards[index] = np.concatenate([empty_rows, kept_rows])
    return counts


def _column_heights(boards: Array) -> Array:
    """Return the height of each column, for one board or a stack of them."""
    top_rows = boards.argmax(axis=-2)
    return np.where(boards.any(axis=-2), HEIGHT - top_rows, 0)
