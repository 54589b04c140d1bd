"""What a side of Lux AI Season 3 observes. A view is made for each game, and is shown each of the side's turns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.leaves import Array

UNITS, SIDE, _RELICS, _MATCH_STEPS, ASTEROID = 16, 24, 6, 100, 2
# The second player starts in the opposite corner of a map that mirrors about that diagonal. It is shown the
# mirror image, so that one policy can play both sides: up and right trade places, as do down and left.
MOVES = np.array([[0, 1, 2, 3, 4], [0, 2, 1, 4, 3]])
_STEPS = np.array([[0, 0], [0, -1], [1, 0], [0, 1], [-1, 0]])
_TILES = np.indices((SIDE, SIDE)).reshape(2, -1).T.astype(np.int16)


def _mirrored(places: Array) -> Array:
    return SIDE - 1 - places[:, ::-1]


class Units:
    """For each unit its presence, place, energy and offset to the nearest relic seen; then the time and the lead."""

    shape: tuple[int, ...] = (7 * UNITS + 2,)

    def __init__(self, team: int) -> None:
        self._team, self._seen = team, np.full((_RELICS, 2), -1)

    def _relics(self, turn: dict[str, Any]) -> Array:
        self._seen[turn["relic_nodes_mask"]] = turn["relic_nodes"][turn["relic_nodes_mask"]]
        return self._seen[self._seen[:, 0] >= 0]

    def __call__(self, turn: dict[str, Any]) -> Array:
        team = self._team
        relics, places = self._relics(turn), turn["units"]["position"][team]
        if team:
            relics, places = _mirrored(relics), _mirrored(places)
        units = np.zeros((UNITS, 7))
        units[:, 0], units[:, 1:3], units[:, 3] = 1, places / SIDE, turn["units"]["energy"][team].ravel() / 100
        if len(relics):
            offsets = relics[None] - places[:, None]
            units[:, 4], units[:, 5:] = 1, np.tanh(offsets[range(UNITS), abs(offsets).sum(2).argmin(1)] / 4)
        lead = np.tanh((turn["team_points"][team] - turn["team_points"][1 - team]) / 50)
        return np.append(units * turn["units_mask"][team][:, None], [turn["match_steps"] / _MATCH_STEPS, lead])


class Moves(Units):
    """A row for each move of each unit, for `score_rows`. An absent unit's are zeros.

    Its entries: whether the unit stays; whether it is blocked; whether it gets nearer to a relic, and to a tile not
    yet seen in this match; and the tile's energy, whether another unit holds it, and how likely it is to pay.
    """

    shape = (5 * UNITS, 7)

    def __call__(self, turn: dict[str, Any]) -> Array:
        present, places = turn["units_mask"][self._team], turn["units"]["position"][self._team].astype(int)
        relics = np.concatenate([seen := self._relics(turn), _mirrored(seen)])
        held = np.zeros((SIDE, SIDE))
        np.add.at(held, tuple(places[present].T), 1)
        self._learn(turn, held > 0)
        wanted = places[:, None] + _STEPS[MOVES[self._team]]
        targets, stays = wanted.clip(0, SIDE - 1).astype(np.int16), np.broadcast_to(np.arange(5) == 0, (UNITS, 5))
        tile, tiles = (targets[..., 0], targets[..., 1]), turn["map_features"]

        def approach(goals: Array) -> Array:
            across, down = (abs(targets[..., axis, None] - goals[:, axis]) for axis in (0, 1))
            distances = (across + down).min(2, initial=2 * SIDE)
            return distances[:, :1] - distances  # type: ignore[no-any-return]

        near_relic = (abs(targets[:, :, None] - relics).max(3) <= 2).any(2)
        columns = [
            stays,
            (wanted != targets).any(2) | (tiles["tile_type"][tile] == ASTEROID),
            approach(relics) * ~near_relic[:, :1],
            approach(_TILES[self._unseen.ravel()]),
            tiles["energy"][tile] / 10,
            held[tile] > stays,
            self._pays[tile] * near_relic,
        ]
        return (np.stack(columns, 2) * present[:, None, None]).reshape(self.shape)  # type: ignore[no-any-return]

    def _learn(self, turn: dict[str, Any], held: Array) -> None:
        """The game hides which tiles pay, so a turn's points are shared among the held tiles that still may."""
        points = int(turn["team_points"][self._team])
        if turn["match_steps"] == 0:  # relics may have been added
            self._pays, self._unseen, self._points = np.full((SIDE, SIDE), 0.2), np.ones((SIDE, SIDE), bool), 0
        if (suspects := held & (self._pays > 0)).any():
            self._pays[suspects] = min(1, (points - self._points) / suspects.sum())
        self._points = points
        self._unseen &= ~turn["sensor_mask"]
