"""Lux AI Season 3 as a parallel PettingZoo game, for `TwoPlayer`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from ..common.imports import require
from ..specs.leaves import Array

_INSTALL = 'pip install "rollspec[lux]"'
_ParallelEnv = require("pettingzoo", _INSTALL).ParallelEnv
UNITS, SIDE, RELICS, _MATCH_STEPS = 16, 24, 6, 100
# The second player starts in the opposite corner of a map that mirrors about that diagonal. It is shown the
# mirror image, so that one policy can play both sides: up and right trade places, as do down and left.
_MIRRORED_MOVES = np.array([0, 2, 1, 4, 3])


class LuxGame(_ParallelEnv):  # type: ignore[valid-type, misc]
    """Each unit stays or moves; none saps. A side is paid 1 for a match won, and 0.01 for a point.

    The observation is a vector: for each own unit its presence, place, energy and offset to the nearest relic
    seen so far; then the time in the match and the lead in points.
    """

    metadata = {"name": "lux_s3", "render_modes": []}  # noqa: RUF012
    possible_agents = ("player_0", "player_1")

    def __init__(self) -> None:
        self._wrappers = require("luxai_s3.wrappers", _INSTALL)
        self._game = self._wrappers.LuxAIS3GymEnv(numpy_output=True)

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (7 * UNITS + 2,))

    def action_space(self, agent: str) -> spaces.MultiDiscrete:
        return spaces.MultiDiscrete([5] * UNITS)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._recorder = self._wrappers.RecordEpisode(self._game, save_on_close=False, save_on_reset=False)
        raw, _ = self._recorder.reset(seed=seed)
        self.agents = list(self.possible_agents)
        self._relics = np.full((2, RELICS, 2), -1)
        self._points, self._wins = np.zeros(2), np.zeros(2)
        return self._observe(raw), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        orders = {agent: np.zeros((UNITS, 3), np.int16) for agent in self.agents}
        for team, agent in enumerate(self.agents):
            orders[agent][:, 0] = _MIRRORED_MOVES[actions[agent]] if team else actions[agent]
        raw, _, _, truncated, _ = self._recorder.step(orders)
        points, wins = (np.array(raw["player_0"][key], float) for key in ("team_points", "team_wins"))
        rewards = wins - self._wins + 0.01 * np.maximum(points - self._points, 0)  # points start again each match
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
        observations = {}
        for team, agent in enumerate(self.possible_agents):
            own = raw[agent]
            self._relics[team][own["relic_nodes_mask"]] = own["relic_nodes"][own["relic_nodes_mask"]]
            relics, places = self._relics[team][self._relics[team][:, 0] >= 0], own["units"]["position"][team]
            if team:
                relics, places = SIDE - 1 - relics[:, ::-1], SIDE - 1 - places[:, ::-1]
            units = np.zeros((UNITS, 7))
            units[:, 0], units[:, 1:3], units[:, 3] = (
                1,
                places / SIDE,
                own["units"]["energy"][team].ravel() / 100,
            )
            if len(relics):
                offsets = relics[None] - places[:, None]
                units[:, 4], units[:, 5:] = (
                    1,
                    np.tanh(offsets[range(UNITS), abs(offsets).sum(2).argmin(1)] / 4),
                )
            lead = np.tanh((own["team_points"][team] - own["team_points"][1 - team]) / 50)
            present = own["units_mask"][team][:, None]
            observations[agent] = np.append(units * present, [own["match_steps"] / _MATCH_STEPS, lead]).astype(
                np.float32
            )
        return observations

    def native_replay(self) -> dict[str, bytes]:
        """In the JSON that the game's own visualiser opens."""
        return {".lux.json": json.dumps(self._recorder.serialize_episode_data()).encode()}

    def render(self) -> None:
        """The game has no frames to give: open a `.lux.json` replay in its visualiser."""
