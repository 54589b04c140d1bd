"""Lux AI Season 3 as a parallel PettingZoo game. `rollspec.envs.lux` gives it to `TwoPlayer`.

A game, which is one episode, consists of several matches. The points start from 0 in each, and the map stays.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ..common.imports import require
from ..specs.leaves import Array
from .lux_views import GAME_MOVES, MAP_SIZE, NUM_MOVES, NUM_UNITS, LuxTurn, MovesView, UnitsView

_INSTALL = 'pip install "rollspec[lux]"'
_ParallelEnv: Any = require("pettingzoo", _INSTALL).ParallelEnv

_AGENTS = ("player_0", "player_1")  # In the order of their teams.
_VIEW_CLASSES: dict[str, type[UnitsView | MovesView]] = {"units": UnitsView, "moves": MovesView}
_POINT_REWARD = 0.01

_TILE_COLOURS = np.array([[20, 20, 40], [80, 50, 110], [110, 110, 110]], np.uint8)  # Space, nebula and asteroid.
_TEAM_COLOURS = [(240, 70, 70), (70, 160, 255)]
_RELIC_COLOUR = (255, 215, 0)
_PIXELS_PER_TILE = 10


class LuxGame(_ParallelEnv):
    """Each unit stays or moves; none saps. A side is paid 1 for a match won, and 0.01 for a point.

    Args:
        view: The observation: `"units"` is one vector, and `"moves"` has a row for each move of each unit.
        sight_reward: Paid for each tile that a side sees for the first time in a match.
        render_mode: `"rgb_array"` draws the whole map.
    """

    metadata = {"name": "lux_s3", "render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    possible_agents = _AGENTS

    def __init__(self, view: str = "units", sight_reward: float = 0.0, render_mode: str | None = None) -> None:
        if view not in _VIEW_CLASSES:
            raise ValueError(f"view must be one of {list(_VIEW_CLASSES)}, not {view!r}")
        self.render_mode = render_mode
        self._view_class = _VIEW_CLASSES[view]
        self._sight_reward = sight_reward
        self._lux_wrappers = require("luxai_s3.wrappers", _INSTALL)
        self._game = self._lux_wrappers.LuxAIS3GymEnv(numpy_output=True)

        # Each reset replaces these.
        self.agents: list[str] = []
        self._recorded_game: Any = None
        self._views: dict[str, UnitsView | MovesView] = {}
        self._scoreboard = _Scoreboard()

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, self._view_class.shape)

    def action_space(self, agent: str) -> spaces.MultiDiscrete:
        return spaces.MultiDiscrete([NUM_MOVES] * NUM_UNITS)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._recorded_game = self._lux_wrappers.RecordEpisode(self._game, save_on_close=False, save_on_reset=False)
        turns, _ = self._recorded_game.reset(seed=seed)
        self.agents = list(_AGENTS)
        self._views = {agent: self._view_class(team) for team, agent in enumerate(_AGENTS)}
        self._scoreboard = _Scoreboard()
        return self._observe(turns), {agent: {} for agent in _AGENTS}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        orders = {agent: _orders(team, actions[agent]) for team, agent in enumerate(self.agents)}
        turns, _, _, game_truncations, _ = self._recorded_game.step(orders)
        team_rewards = self._scoreboard.update(turns, self._sight_reward)
        rewards = dict(zip(_AGENTS, team_rewards, strict=True))

        # The game calls the end of its last match a truncation, but nothing follows it.
        is_over = bool(game_truncations["player_0"])
        terminations = dict.fromkeys(_AGENTS, is_over)
        truncations = dict.fromkeys(_AGENTS, False)
        infos: dict[str, dict[str, float]] = {agent: {} for agent in _AGENTS}
        if is_over:
            self.agents = []
            for team, agent in enumerate(_AGENTS):
                infos[agent] = {"win": float(self._scoreboard.is_ahead(team)), "draw": 0.0}
        return self._observe(turns), rewards, terminations, truncations, infos

    def native_replay(self) -> dict[str, bytes]:
        """Return the episode as the JSON file that the game's own visualiser opens, under that file's suffix."""
        episode = self._recorded_game.serialize_episode_data()
        return {".lux.json": json.dumps(episode).encode()}

    def render(self) -> Array | None:
        """Draw the map here, since the game's own renderer only opens a window."""
        if self.render_mode is None:
            return None
        state = self._game.state
        picture: Array = _TILE_COLOURS[np.asarray(state.map_features.tile_type)]
        for team, colour in enumerate(_TEAM_COLOURS):
            _paint(picture, state.units.position[team], state.units_mask[team], colour)
        _paint(picture, state.relic_nodes, state.relic_nodes_mask, _RELIC_COLOUR)
        picture = picture.swapaxes(0, 1)  # The game's maps have x first, and a picture has y first.
        return picture.repeat(_PIXELS_PER_TILE, axis=0).repeat(_PIXELS_PER_TILE, axis=1)

    def _observe(self, turns: Mapping[str, LuxTurn]) -> dict[str, Array]:
        return {agent: view.observe(turns[agent]).astype(np.float32) for agent, view in self._views.items()}


class _Scoreboard:
    """What each team has achieved so far in one game. A team's reward is for what a step adds to that."""

    def __init__(self) -> None:
        self._wins = np.zeros(2)
        self._points = np.zeros(2)
        self._was_seen = np.zeros((2, MAP_SIZE, MAP_SIZE), bool)

    def update(self, turns: Mapping[str, LuxTurn], sight_reward: float) -> Array:
        """Take in the turns that follow a step, and return each team's reward."""
        either_turn = turns["player_0"]  # Both sides are shown the score and the time.
        wins = np.array(either_turn["team_wins"], float)
        points = np.array(either_turn["team_points"], float)
        in_sight = np.stack([turns[agent]["sensor_mask"] for agent in _AGENTS])

        new_wins = wins - self._wins
        new_points = np.maximum(points - self._points, 0)  # The points fall to 0 when a match ends.
        new_tiles = (in_sight & ~self._was_seen).sum(axis=(1, 2))

        self._wins = wins
        self._points = points
        self._was_seen |= in_sight
        if either_turn["match_steps"] <= 0:
            self._was_seen[:] = False
        rewards: Array = new_wins + _POINT_REWARD * new_points + sight_reward * new_tiles
        return rewards

    def is_ahead(self, team: int) -> bool:
        return bool(self._wins[team] > self._wins[1 - team])


def _orders(team: int, moves: Array) -> Array:
    """The game takes three numbers for each unit: its move, and two that aim a sap."""
    orders = np.zeros((NUM_UNITS, 3), np.int16)
    orders[:, 0] = GAME_MOVES[team][moves]
    return orders


def _paint(picture: Array, positions: Any, exists: Any, colour: tuple[int, int, int]) -> None:
    """Colour the tile at each position that exists. The game's arrays have room for more than do."""
    x, y = np.asarray(positions)[np.asarray(exists)].T
    picture[x, y] = colour
