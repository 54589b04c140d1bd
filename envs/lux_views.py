"""What a side of Lux AI Season 3 observes. `LuxGame` makes a view for each side of a game, and shows it every turn.

A turn is the game's own observation for one side. A position is `(x, y)`, and a map is indexed in that order.

The second team starts in the opposite corner, and the map is its own mirror image about the diagonal between the two.
That team is shown the mirror image, so that one policy can play both sides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..specs.leaves import Array

NUM_UNITS = 16
NUM_MOVES = 5  # Stay, up, right, down and left.
MAP_SIZE = 24
_MAX_RELICS = 6
_STEPS_PER_MATCH = 100
_ASTEROID = 2  # The type of tile that blocks a move.
_RELIC_RANGE = 2  # Only a tile within this many columns and rows of a relic can pay points.
_PRIOR_PAY_CHANCE = 0.2

# For each team, the game's move for each of the policy's. The mirror swaps up with right, and down with left.
GAME_MOVES = np.array([[0, 1, 2, 3, 4], [0, 2, 1, 4, 3]])
_MOVE_OFFSETS = np.array([[0, 0], [0, -1], [1, 0], [0, 1], [-1, 0]])
_ALL_POSITIONS = np.indices((MAP_SIZE, MAP_SIZE)).reshape(2, -1).T.astype(np.int16)

LuxTurn = Mapping[str, Any]


class UnitsView:
    """One vector, with seven entries for each unit and then two for the game. An absent unit's entries are zeros.

    A unit's entries are 1, its position, its energy, whether a relic has been seen, and its offset to the nearest one.
    The game's are the time in this match, and the lead in points.
    """

    shape = (7 * NUM_UNITS + 2,)

    def __init__(self, team: int) -> None:
        self._team = team
        self._relics = _SeenRelics()

    def observe(self, turn: LuxTurn) -> Array:
        team = self._team
        self._relics.update(turn)
        relics = self._relics.positions()
        positions = turn["units"]["position"][team]
        if team == 1:
            relics = _mirrored(relics)
            positions = _mirrored(positions)

        units = np.zeros((NUM_UNITS, 7))
        units[:, 0] = 1
        units[:, 1:3] = positions / MAP_SIZE
        units[:, 3] = turn["units"]["energy"][team].ravel() / 100
        if len(relics) > 0:
            units[:, 4] = 1
            units[:, 5:7] = np.tanh(_offsets_to_nearest(positions, relics) / 4)
        is_present = turn["units_mask"][team]
        units = _zero_unless(is_present[:, None], units)

        match_progress = turn["match_steps"] / _STEPS_PER_MATCH
        lead = turn["team_points"][team] - turn["team_points"][1 - team]
        return np.append(units, [match_progress, np.tanh(lead / 50)])


class MovesView:
    """A row for each move of each unit, for a policy with `score_rows`. An absent unit's rows are zeros.

    A row's entries are whether the unit stays; whether the move is blocked; how much nearer it gets to a relic, and
    to a tile not yet seen in this match; and the tile's energy, whether another unit holds it, and how likely it is to
    pay points.
    """

    shape = (NUM_UNITS * NUM_MOVES, 7)

    def __init__(self, team: int) -> None:
        self._team = team
        self._relics = _SeenRelics()
        self._match = _MatchKnowledge()

    def observe(self, turn: LuxTurn) -> Array:
        is_present = turn["units_mask"][self._team]
        positions = turn["units"]["position"][self._team].astype(int)
        units_on_tile = _count_on_tiles(positions[is_present])

        self._relics.update(turn)
        if turn["match_steps"] == 0:
            self._match = _MatchKnowledge()  # A new match may have more relics, so any tile may pay again.
        points = int(turn["team_points"][self._team])
        self._match.update(points, is_held=units_on_tile > 0, is_in_sight=turn["sensor_mask"])

        rows = self._describe_moves(positions, units_on_tile, turn["map_features"])
        return _zero_unless(is_present[:, None, None], rows).reshape(self.shape)

    def _describe_moves(self, positions: Array, units_on_tile: Array, tiles: Mapping[str, Array]) -> Array:
        """Every array here has a dimension for the units, and then one for their moves."""
        offsets = _MOVE_OFFSETS[GAME_MOVES[self._team]]
        wanted = positions[:, None] + offsets
        targets = wanted.clip(0, MAP_SIZE - 1).astype(np.int16)
        x = targets[..., 0]
        y = targets[..., 1]

        stays = np.zeros((NUM_UNITS, NUM_MOVES), int)
        stays[:, 0] = 1
        goes_off_map = (wanted != targets).any(axis=2)
        is_blocked = goes_off_map | (tiles["tile_type"][x, y] == _ASTEROID)
        other_units = units_on_tile[x, y] - stays  # A unit that stays is itself one of those on its tile.

        seen_relics = self._relics.positions()
        relics = np.concatenate([seen_relics, _mirrored(seen_relics)])
        is_near_relic = _is_within_range(targets, relics)
        is_already_near_relic = is_near_relic[:, :1]
        features = [
            stays,
            is_blocked,
            _zero_unless(~is_already_near_relic, _steps_nearer(targets, relics)),
            _steps_nearer(targets, self._match.unseen_positions()),
            tiles["energy"][x, y] / 10,
            other_units > 0,
            _zero_unless(is_near_relic, self._match.pay_chance[x, y]),
        ]
        return np.stack(features, axis=2)


class _SeenRelics:
    """The relics that a side has seen in this game. A turn shows only those that are in sight."""

    def __init__(self) -> None:
        self._positions = np.full((_MAX_RELICS, 2), -1)

    def update(self, turn: LuxTurn) -> None:
        in_sight = turn["relic_nodes_mask"]
        self._positions[in_sight] = turn["relic_nodes"][in_sight]

    def positions(self) -> Array:
        was_seen = self._positions[:, 0] >= 0
        return self._positions[was_seen]


class _MatchKnowledge:
    """What a side has found out about the map in one match: which tiles it has seen, and which may pay points."""

    def __init__(self) -> None:
        self.pay_chance = np.full((MAP_SIZE, MAP_SIZE), _PRIOR_PAY_CHANCE)
        self._is_unseen = np.ones((MAP_SIZE, MAP_SIZE), bool)
        self._points = 0

    def update(self, points: int, is_held: Array, is_in_sight: Array) -> None:
        """The game hides which tiles pay, so a turn's points are shared among the held tiles that still may."""
        may_have_paid = is_held & (self.pay_chance > 0)
        if may_have_paid.any():
            points_gained = points - self._points
            self.pay_chance[may_have_paid] = min(1, points_gained / may_have_paid.sum())
        self._points = points
        self._is_unseen &= ~is_in_sight

    def unseen_positions(self) -> Array:
        return _ALL_POSITIONS[self._is_unseen.ravel()]


def _mirrored(positions: Array) -> Array:
    return MAP_SIZE - 1 - positions[:, ::-1]


def _zero_unless(condition: Array, values: Array) -> Array:
    # A product turns a negative value into -0.0, and `np.where` would not. Stored episode replays hold digests of that.
    zeroed: Array = values * condition.astype(values.dtype)
    return zeroed


def _count_on_tiles(positions: Array) -> Array:
    """Return a map of how many of these positions are on each tile."""
    counts = np.zeros((MAP_SIZE, MAP_SIZE), int)
    np.add.at(counts, (positions[:, 0], positions[:, 1]), 1)
    return counts


def _offsets_to_nearest(positions: Array, goals: Array) -> Array:
    """For each position, return the offset to the goal that is the fewest steps away."""
    offsets = goals[None] - positions[:, None]
    nearest = np.abs(offsets).sum(axis=2).argmin(axis=1)
    nearest_offsets: Array = offsets[np.arange(len(positions)), nearest]
    return nearest_offsets


def _steps_nearer(targets: Array, goals: Array) -> Array:
    """For each move of each unit, return how many steps nearer to a goal it gets than by staying, which is move 0."""
    across = np.abs(targets[..., 0, None] - goals[:, 0])
    down = np.abs(targets[..., 1, None] - goals[:, 1])
    # With no goals, every move is equally far from one.
    distances = (across + down).min(axis=2, initial=2 * MAP_SIZE)
    gains: Array = distances[:, :1] - distances
    return gains


def _is_within_range(targets: Array, relics: Array) -> Array:
    """For each move of each unit, return whether it ends on a tile that some relic could make pay."""
    distances = np.abs(targets[:, :, None] - relics).max(axis=3)
    return np.asarray((distances <= _RELIC_RANGE).any(axis=2))
