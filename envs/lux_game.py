"""Lux AI Season 3 as a parallel PettingZoo game, for `TwoPlayer`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from ..common.imports import require
from ..specs.leaves import Array
from .lux_views import MOVES, SIDE, UNITS, Moves, Units

_INSTALL = 'pip install "rollspec[lux]"'
_ParallelEnv = require("pettingzoo", _INSTALL).ParallelEnv
_VIEWS = {"units": Units, "moves": Moves}
_GROUND = np.array([[20, 20, 40], [80, 50, 110], [110, 110, 110]], np.uint8)  # space, nebula, asteroid
_RELIC, _TEAMS = (255, 215, 0), [(240, 70, 70), (70, 160, 255)]


class LuxGame(_ParallelEnv):  # type: ignore[valid-type, misc]
    """Each unit stays or moves; none saps. A side is paid 1 for a match won, and 0.01 for a point.

    Args:
        view: The observation: `"units"` is one vector, and `"moves"` has a row for each move of each unit.
        sight_reward: Paid for each tile that a side sees for the first time in a match.
        render_mode: `"rgb_array"` draws the whole map.
    """

    metadata = {"name": "lux_s3", "render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    possible_agents = ("player_0", "player_1")

    def __init__(self, view: str = "units", sight_reward: float = 0.0, render_mode: str | None = None) -> None:
        if view not in _VIEWS:
            raise ValueError(f"view must be one of {list(_VIEWS)}, not {view!r}")
        self._view, self._sight_reward, self.render_mode = _VIEWS[view], sight_reward, render_mode
        self._wrappers = require("luxai_s3.wrappers", _INSTALL)
        self._game = self._wrappers.LuxAIS3GymEnv(numpy_output=True)

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, self._view.shape)

    def action_space(self, agent: str) -> spaces.MultiDiscrete:
        return spaces.MultiDiscrete([5] * UNITS)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._recorder = self._wrappers.RecordEpisode(self._game, save_on_close=False, save_on_reset=False)
        raw, _ = self._recorder.reset(seed=seed)
        self.agents = list(self.possible_agents)
        self._views = {agent: self._view(team) for team, agent in enumerate(self.agents)}
        self._points, self._wins = np.zeros(2), np.zeros(2)
        self._seen = np.zeros((2, SIDE, SIDE), bool)
        return self._observe(raw), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        orders = {agent: np.zeros((UNITS, 3), np.int16) for agent in self.agents}
        for team, agent in enumerate(self.agents):
            orders[agent][:, 0] = MOVES[team][actions[agent]]
        raw, _, _, truncated, _ = self._recorder.step(orders)
        points, wins = (np.array(raw["player_0"][key], float) for key in ("team_points", "team_wins"))
        rewards = wins - self._wins + 0.01 * np.maximum(points - self._points, 0)  # points start again each match
        in_sight = np.stack([raw[agent]["sensor_mask"] for agent in self.agents])
        rewards += self._sight_reward * (in_sight & ~self._seen).sum((1, 2))
        self._seen = (self._seen | in_sight) & (raw["player_0"]["match_steps"] > 0)
        self._points, self._wins, over = points, wins, bool(truncated["player_0"])
        agents, observations = self.agents, self._observe(raw)
        self.agents = [] if over else agents
        infos = {
            a: {"win": float(wins[team] > wins[1 - team]), "draw": 0.0} if over else {} for team, a in enumerate(agents)
        }
        # The game calls the end of its last match a truncation, but nothing follows it.
        return (
            observations,
            dict(zip(agents, rewards, strict=True)),
            dict.fromkeys(agents, over),
            dict.fromkeys(agents, False),
            infos,
        )

    def _observe(self, raw: dict[str, Any]) -> dict[str, Array]:
        return {agent: view(raw[agent]).astype(np.float32) for agent, view in self._views.items()}

    def native_replay(self) -> dict[str, bytes]:
        """In the JSON that the game's own visualiser opens."""
        return {".lux.json": json.dumps(self._recorder.serialize_episode_data()).encode()}

    def render(self) -> Array | None:
        """The game's own renderer only opens a window."""
        if self.render_mode is None:
            return None
        state = self._game.state
        picture: Array = _GROUND[np.asarray(state.map_features.tile_type)]
        relics = np.asarray(state.relic_nodes)[np.asarray(state.relic_nodes_mask)]
        for colour, places, present in zip(_TEAMS, state.units.position, state.units_mask, strict=True):
            picture[tuple(np.asarray(places)[np.asarray(present)].T)] = colour
        picture[tuple(relics.T)] = _RELIC
        return picture.swapaxes(0, 1).repeat(10, 0).repeat(10, 1)
