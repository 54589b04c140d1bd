"""Tetris, from the package tetris-gymnasium, played one placement at a time."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from ..common.imports import require
from ..specs.leaves import MASK_NAME, Array
from .tetris_placements import HEIGHT, NUM_FEATURES, NUM_ROTATIONS, WIDTH, Outcomes, PiecePlacements

_INSTALL = "pip install --no-deps tetris-gymnasium opencv-python-headless"
_NUM_ACTIONS = NUM_ROTATIONS * WIDTH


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
        self.hole_penalty = hole_penalty
        self.max_pieces = max_pieces
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (_NUM_ACTIONS, NUM_FEATURES))
        self.action_space = gym.spaces.Discrete(_NUM_ACTIONS)
        self.reward_space = gym.spaces.Box(-np.inf, np.inf, (3,))

        game_class = require("tetris_gymnasium.envs", _INSTALL).Tetris
        renderer_class = require("tetris_gymnasium.wrappers.observation", _INSTALL).RgbObservation
        self._game = game_class(render_mode=render_mode, width=WIDTH, height=HEIGHT, gravity=False, render_upscale=10)
        self._renderer = renderer_class(self._game)
        self._placements_by_piece = {piece.id: PiecePlacements(self._game, piece) for piece in self._game.tetrominoes}

        self._outcomes: Outcomes | None = None  # Those of the piece that is to be dropped next.
        self._num_pieces = 0
        self._num_lines = 0
        self._score = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = int(self.np_random.integers(1, 2**31))  # The game takes 0 for no seed.
        self._game.reset(seed=game_seed)
        self._num_pieces = 0
        self._num_lines = 0
        self._score = 0
        return self._look_at_next_piece()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._outcomes is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        candidates = self._current_placements()
        (index,) = np.flatnonzero(candidates.actions == action)
        placement = candidates.placements[index]
        new_holes = self._outcomes.new_holes[index]

        self._game.active_tetromino = placement.piece
        self._game.x = placement.x
        self._game.y = max(int(self._outcomes.drop_distances[index]), 0)
        _, game_over, lines = self._game.commit_active_tetromino()
        self._num_pieces += 1
        self._num_lines += int(lines)
        self._score += int(self._game.score(lines))

        observation, info = self._look_at_next_piece()
        lost = bool(game_over) or not info[MASK_NAME].any()
        truncated = not lost and self._num_pieces >= self.max_pieces
        loss_reward = -1 if lost else 0
        reward = np.array([lines, -self.hole_penalty * new_holes, loss_reward], np.float32)
        return observation, reward, lost, truncated, info

    def render(self) -> Any:
        return self._renderer.render()

    def _current_placements(self) -> PiecePlacements:
        return self._placements_by_piece[self._game.active_tetromino.id]

    def _look_at_next_piece(self) -> tuple[Array, dict[str, Any]]:
        """Work out the outcome of each placement, keep that for `step`, and return the observation and the info."""
        board = self._game.crop_padding(self._game.board) > 0
        candidates = self._current_placements()
        self._outcomes = candidates.simulate(board)

        observation = np.zeros((_NUM_ACTIONS, NUM_FEATURES), np.float32)
        observation[candidates.actions] = self._outcomes.features
        mask = np.zeros(_NUM_ACTIONS, bool)
        mask[candidates.actions] = self._outcomes.drop_distances >= 0
        return observation, {MASK_NAME: mask, "lines": self._num_lines, "score": self._score}
