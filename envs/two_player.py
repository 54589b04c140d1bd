"""`TwoPlayer`: a two-player PettingZoo game as an ordinary env with one agent.

The rest of rollspec works with it through the attributes that `common/opponents.py` names.
"""

from __future__ import annotations

import copy
import functools
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ..common.imports import require
from ..specs.leaves import MASK_NAME, Array
from ..specs.masks import flatten_mask
from .players import Player, Players, is_player_name
from .two_player_episodes import ParallelEpisode, TurnBasedEpisode, TwoPlayerEpisode

_MAX_RESET_ATTEMPTS = 100


class TwoPlayer(gym.Env[Any, Any]):
    """One side of a turn-based or parallel game, with the other played inside `step`.

    The final info adds `win` and `draw` (by the sides' total rewards), and `side`.

    Args:
        game: The import path of a function or class that builds the PettingZoo env.
        opponents: One is drawn for each game: `"random"`, the path of a checkpoint, or the import path
            of a function `(observation, mask, rng) -> action`. It can be set while collecting.
        side: 0 or 1, in the order of the game's `possible_agents`. None draws one for each game.
        **kwargs: For the game.
    """

    def __init__(
        self, game: str, opponents: Sequence[str] = ("random",), side: int | None = None, **kwargs: Any
    ) -> None:
        pettingzoo = require("pettingzoo", 'pip install "rollspec[pettingzoo]"')
        self.game = pkgutil.resolve_name(game)(**kwargs)
        self._opponents = _checked_opponents(opponents)
        self._side = _checked_side(side)
        self.opponent_actions: list[Any] = []  # What the opponent has played in this episode.
        self.scripted_actions: list[Any] | None = None  # An episode replay sets this, in place of any opponent.

        agents = list(self.game.possible_agents)
        if len(agents) != 2 or not _have_same_spaces(self.game, *agents):
            raise ValueError(f"{game} must have two agents with the same spaces; its agents are {agents}")
        self.observation_space = self.game.observation_space(agents[0])
        self.action_space = self.game.action_space(agents[0])
        self.metadata = dict(self.game.metadata)
        self.render_mode = kwargs.get("render_mode")

        is_parallel = isinstance(self.game, pettingzoo.ParallelEnv)
        self._episode_class = ParallelEpisode if is_parallel else TurnBasedEpisode
        self._players = Players(self.action_space)
        self._episode: TwoPlayerEpisode | None = None
        # The opponent's generator, which each reset replaces. Saved states refer to it by this attribute's name.
        self._rng = np.random.default_rng(0)

    # These two are checked when they are set, so that a mistake in a live edit is refused and does not end the run.
    @property
    def side(self) -> int | None:
        return self._side

    @side.setter
    def side(self, side: int | None) -> None:
        self._side = _checked_side(side)

    @property
    def opponents(self) -> Sequence[str]:
        return self._opponents

    @opponents.setter
    def opponents(self, opponents: Sequence[str]) -> None:
        self._opponents = _checked_opponents(opponents)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.opponent_actions = []
        for _ in range(_MAX_RESET_ATTEMPTS):
            # These draws are the same whoever the opponent is, so that an episode replay meets the same game.
            side_draw, game_seed, opponent_seed = self.np_random.integers(1, 2**31, 3).tolist()
            side = side_draw % 2 if self.side is None else self.side
            self._rng = np.random.default_rng(opponent_seed)
            opponent_move = functools.partial(self._opponent_move, self._draw_opponent())
            self._episode = self._episode_class(self.game, side, opponent_move)
            turn = self._episode.start(game_seed, options)
            if turn is not None:
                return turn.observation, dict(turn.info)
        raise RuntimeError(f"{_MAX_RESET_ATTEMPTS} games in a row ended before our first move")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        return_before = episode.our_return
        turn = episode.play(action)
        reward = episode.our_return - return_before
        info = dict(turn.info)
        if turn.terminated or turn.truncated:
            result = {"win": float(episode.lead > 0), "draw": float(episode.lead == 0), "side": episode.side}
            info = result | info  # A game that names its own winner is believed.
        return turn.observation, reward, turn.terminated, turn.truncated, info

    def native_replay(self) -> dict[str, bytes]:
        """The game's own replay files, if it makes any."""
        game = self.game.unwrapped
        if not hasattr(game, "native_replay"):
            return {}
        return dict(game.native_replay())

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _draw_opponent(self) -> Player:
        if self.scripted_actions is not None:
            return self._play_scripted_action
        index = int(self._rng.integers(len(self.opponents)))
        return self._players.make(self.opponents[index], self._rng)

    def _opponent_move(self, player: Player, observation: Any, info: Mapping[str, Any]) -> Any:
        """Ask the opponent for its action, and keep a copy of that."""
        mask = info.get(MASK_NAME)
        if isinstance(observation, Mapping) and MASK_NAME in observation:
            mask = observation[MASK_NAME]
        if mask is not None:
            mask = flatten_mask(mask, self.action_space)
        action = player(observation, mask, self._rng)
        self.opponent_actions.append(copy.deepcopy(action))
        return action

    def _play_scripted_action(self, observation: Any, mask: Array | None, rng: np.random.Generator) -> Any:
        assert self.scripted_actions is not None
        num_played = len(self.opponent_actions)
        action = np.array(self.scripted_actions[num_played], self.action_space.dtype)
        return action[()]  # An array with no dimensions becomes a scalar.


def _checked_side(side: int | None) -> int | None:
    if side not in (None, 0, 1):
        raise ValueError(f"side must be 0, 1 or None, not {side!r}")
    return side


def _checked_opponents(opponents: Sequence[str]) -> list[str]:
    names = [opponents] if isinstance(opponents, str) else list(opponents)
    if not names or not all(is_player_name(name) for name in names):
        raise ValueError(f'opponents are "random", checkpoint files or import paths, not {opponents!r}')
    return names


def _have_same_spaces(game: Any, first_agent: Any, second_agent: Any) -> bool:
    same_observations = game.observation_space(first_agent) == game.observation_space(second_agent)
    same_actions = game.action_space(first_agent) == game.action_space(second_agent)
    return bool(same_observations and same_actions)
