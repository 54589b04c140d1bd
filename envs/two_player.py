"""A two-player PettingZoo game as an ordinary env."""

from __future__ import annotations

import copy
import pkgutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..common.imports import require
from ..common.opponents import copy_of
from ..specs.masks import flatten_mask

Player = Callable[[Any, Any, np.random.Generator], Any]
# Named and not imported: it brings torch, and only a checkpoint needs it.
_CHECKPOINT_PLAYER = "rollspec.training.callbacks.self_play:checkpoint_player"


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
        zoo = require("pettingzoo", 'pip install "rollspec[pettingzoo]"')
        self.game = pkgutil.resolve_name(game)(**kwargs)
        self.opponents, self.side = opponents, side
        self.opponent_actions: list[Any] = []  # this game's, for replays
        self.scripted_actions: list[Any] | None = None  # a replay's, in place of any opponent
        self._parallel = isinstance(self.game, zoo.ParallelEnv)
        self._agents = list(self.game.possible_agents)
        spaces = [(self.game.observation_space(agent), self.game.action_space(agent)) for agent in self._agents]
        if len(spaces) != 2 or spaces[0] != spaces[1]:
            raise ValueError(f"{game} must have two agents with the same spaces; its agents are {self._agents}")
        self.observation_space, self.action_space = spaces[0]
        self._sampler = copy.deepcopy(self.action_space)
        self.metadata, self.render_mode = dict(self.game.metadata), kwargs.get("render_mode")

    # Checked when they are set, so that a mistake in a live edit is refused and does not end the run.
    @property
    def side(self) -> int | None:
        return self._chosen_side

    @side.setter
    def side(self, side: int | None) -> None:
        if side not in (None, 0, 1):
            raise ValueError(f"side must be 0, 1 or None, not {side!r}")
        self._chosen_side = side

    @property
    def opponents(self) -> Sequence[str]:
        return self._opponents

    @opponents.setter
    def opponents(self, opponents: Sequence[str]) -> None:
        names = [opponents] if isinstance(opponents, str) else list(opponents)
        if not names or not all(name == "random" or "." in name or ":" in name for name in names):
            raise ValueError(f'opponents are "random", checkpoint files or import paths, not {opponents!r}')
        self._opponents = names

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.opponent_actions = []
        for _ in range(100):
            # The same draws whoever the opponent is, so that a replay meets the same game.
            side, game_seed, own_seed = self.np_random.integers(1, 2**31, 3).tolist()
            self._side = side % 2 if self.side is None else self.side
            self._us, self._them = self._agents[self._side], self._agents[1 - self._side]
            self._rng, self._totals = np.random.default_rng(own_seed), dict.fromkeys(self._agents, 0.0)
            self._player = self._draw_opponent()
            result = self.game.reset(seed=game_seed, options=options)
            if self._parallel:
                self._observations, self._infos = result
                return self._observations[self._us], dict(self._infos[self._us])
            self._play_opponent()
            if not self._is_over():
                return self.game.observe(self._us), dict(self.game.infos[self._us])
        raise RuntimeError("100 games in a row ended before our first move")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        us, before = self._us, self._totals[self._us]
        if self._parallel:
            actions = {us: action}
            if self._them in self.game.agents:
                actions[self._them] = self._opponent_move(self._observations[self._them], self._infos[self._them])
            self._observations, rewards, terminations, truncations, self._infos = self.game.step(actions)
            self._add(rewards)
            observation, info = self._observations[us], self._infos[us]
        else:
            self.game.step(action)
            self._add(self.game.rewards)
            self._play_opponent()
            observation, info = self.game.observe(us), self.game.infos[us]
            terminations, truncations = self.game.terminations, self.game.truncations
        if terminations[us] or truncations[us]:
            lead = self._totals[us] - self._totals[self._them]
            info = {"win": float(lead > 0), "draw": float(lead == 0), "side": self._side, **info}
        return (
            observation,
            self._totals[us] - before,
            bool(terminations[us]),
            bool(truncations[us]),
            dict(info),
        )

    def _is_over(self) -> bool:
        return bool(self.game.terminations[self._us] or self.game.truncations[self._us])

    def _add(self, rewards: Mapping[str, Any]) -> None:
        for agent, reward in rewards.items():
            self._totals[agent] += float(reward)

    def _play_opponent(self) -> None:
        while self.game.agent_selection == self._them and not self._is_over():
            observation, _, terminated, truncated, info = self.game.last()
            self.game.step(None if terminated or truncated else self._opponent_move(observation, info))
            self._add(self.game.rewards)

    def _opponent_move(self, observation: Any, info: Mapping[str, Any]) -> Any:
        mask = (observation if isinstance(observation, Mapping) else {}).get("action_mask", info.get("action_mask"))
        action = self._player(observation, None if mask is None else flatten_mask(mask, self.action_space), self._rng)
        self.opponent_actions.append(copy.deepcopy(action))
        return action

    def _draw_opponent(self) -> Player:
        if self.scripted_actions is not None:
            return self._scripted
        name = self.opponents[int(self._rng.integers(len(self.opponents)))]
        if name.endswith(".pt") and copy_of(name).is_file():
            name = str(copy_of(name))
        elif name.endswith(".pt") and not Path(name).is_file():
            # A resumed run that has moved replays its games before it can name the new paths.
            warnings.warn(f"the opponent {name} does not exist, so a random player takes its place", stacklevel=1)
            name = "random"
        if name == "random":
            self._sampler.seed(int(self._rng.integers(2**31)))
            return self._random
        player: Player = (
            pkgutil.resolve_name(_CHECKPOINT_PLAYER)(name) if name.endswith(".pt") else pkgutil.resolve_name(name)
        )
        return player

    def _scripted(self, *_: Any) -> Any:
        assert self.scripted_actions is not None
        return np.array(self.scripted_actions[len(self.opponent_actions)], self.action_space.dtype)[()]

    def _random(self, observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        if mask is None:
            return self._sampler.sample()
        mask = mask.astype(np.int8)
        if isinstance(self._sampler, gym.spaces.MultiDiscrete):
            mask = tuple(np.split(mask, np.cumsum(self._sampler.nvec)[:-1]))
        return self._sampler.sample(mask)

    def native_replay(self) -> dict[str, bytes]:
        """The game's own replay files, if it makes any."""
        return dict(getattr(self.game.unwrapped, "native_replay", dict)())

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
