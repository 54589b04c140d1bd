"""Tetris, from tetris-gymnasium, played one placement at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..common.imports import require
from ..specs.leaves import Array

_INSTALL = "pip install --no-deps tetris-gymnasium opencv-python-headless"
HEIGHT, WIDTH = 20, 10
_ACTIONS, _FEATURES = 4 * WIDTH, 6


class _Placements(NamedTuple):
    """The distinct ways to drop one piece."""

    actions: Array
    rows: Array  # of its four cells, while it is at the top
    columns: Array
    moves: list[tuple[Any, int]]  # the game's rotated piece, and its x


class Tetris(gym.Env[Any, Any]):
    """Action `10 * rotation + column` drops the piece there; `info["action_mask"]` says which exist.

    The observation has a row for each action, about the board that it would leave: lines cleared, holes
    made, the piece's height, bumpiness, and the mean and highest column. The package's own grouping of
    actions simulates each placement in turn, and is many times slower than this.

    The reward has three components: lines cleared, `-hole_penalty` for each hole made, and -1 for
    losing. The info has `lines` and the game's own `score`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, hole_penalty: float = 0.5, max_pieces: int = 500, render_mode: str | None = None) -> None:
        game = require("tetris_gymnasium.envs", _INSTALL).Tetris
        self._game = game(render_mode=render_mode, width=WIDTH, height=HEIGHT, gravity=False, render_upscale=10)
        self._view = require("tetris_gymnasium.wrappers.observation", _INSTALL).RgbObservation(self._game)
        self.hole_penalty, self.max_pieces, self.render_mode = hole_penalty, max_pieces, render_mode
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (_ACTIONS, _FEATURES))
        self.action_space = gym.spaces.Discrete(_ACTIONS)
        self.reward_space = gym.spaces.Box(-np.inf, np.inf, (3,))
        self._placements = {piece.id: self._ways_to_drop(piece) for piece in self._game.tetrominoes}

    def _ways_to_drop(self, piece: Any) -> _Placements:
        found, seen = [], set()
        for rotation in range(4):
            rows, columns = piece.matrix.nonzero()
            left = columns.min()
            if (shape := (*(rows - rows.min()), *(columns - left))) not in seen:
                seen.add(shape)
                for column in range(WIDTH - (columns.max() - left)):
                    move = (piece, column - left + self._game.padding)
                    found.append((rotation * WIDTH + column, rows, columns - left + column, move))
            piece = self._game.rotate(piece)
        actions, rows, columns, moves = zip(*found, strict=True)
        return _Placements(np.array(actions), np.array(rows), np.array(columns), list(moves))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._game.reset(seed=int(self.np_random.integers(1, 2**31)))  # to the game, 0 is no seed
        self._pieces = self._lines = self._score = 0
        return self._look()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        game = self._game
        (chosen,) = np.flatnonzero(self._current.actions == action)
        (game.active_tetromino, game.x), game.y = (
            self._current.moves[chosen],
            max(int(self._falls[chosen]), 0),
        )
        holes = self._new_holes[chosen]
        _, lost, lines = game.commit_active_tetromino()
        self._pieces, self._lines, self._score = (
            self._pieces + 1,
            self._lines + int(lines),
            self._score + int(game.score(lines)),
        )
        observation, info = self._look()
        lost = bool(lost or not info["action_mask"].any())
        reward = np.array([lines, -self.hole_penalty * holes, -lost], np.float32)
        return observation, reward, lost, not lost and self._pieces >= self.max_pieces, info

    def _look(self) -> tuple[Array, dict[str, Any]]:
        """Drop the piece in every way at once."""
        board = self._game.crop_padding(self._game.board) > 0
        ways = self._current = self._placements[self._game.active_tetromino.id]
        heights = _heights(board)
        self._falls = (HEIGHT - 1 - heights[ways.columns] - ways.rows).min(1)
        rows = ways.rows + np.maximum(self._falls, 0)[:, None]
        boards = np.repeat(board[None], len(rows), 0)
        boards[np.arange(len(rows))[:, None], rows, ways.columns] = True
        full: Any = boards.all(2)
        for way in np.flatnonzero(full.any(1)):
            boards[way] = np.concatenate([np.zeros((full[way].sum(), WIDTH), bool), boards[way][~full[way]]])
        after = _heights(boards)
        self._new_holes = after.sum(1) - boards.sum((1, 2)) - (heights.sum() - board.sum())
        features = [
            full.sum(1),
            self._new_holes,
            (HEIGHT - rows.mean(1)) / 4,
            abs(np.diff(after)).sum(1) / 4,
            after.mean(1) / 10,
            after.max(1) / 10,
        ]
        observation, mask = np.zeros((_ACTIONS, _FEATURES), np.float32), np.zeros(_ACTIONS, bool)
        observation[ways.actions], mask[ways.actions] = np.stack(features, 1), self._falls >= 0
        return observation, {"action_mask": mask, "lines": self._lines, "score": self._score}

    def render(self) -> Any:
        return self._view.render()


def _heights(boards: Array) -> Array:
    return np.where(boards.any(-2), HEIGHT - boards.argmax(-2), 0)
