"""Functions that build games which need no more than that."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from ..common.imports import require
from .two_player import TwoPlayer


def procgen(num_envs: int, seed: int, game: str = "CoinrunEasy-v0", level: int | None = None, **kwargs: Any) -> Any:
    """A Procgen game from EnvPool, for a batched recipe. `level` is an episode's `level_seed`, to play only that."""
    envpool = require("envpool", 'pip install "rollspec[envpool]", and on Debian: apt-get install libqt5gui5')
    levels = {} if level is None else {"start_level": int(level), "num_levels": 1}
    return envpool.make_gymnasium(game, **{"num_threads": 1, **levels, **kwargs}, num_envs=num_envs, seed=seed)


def mario(game: str = "SuperMarioBros-1-1-v0", moves: str = "SIMPLE_MOVEMENT", **kwargs: Any) -> Any:
    """Super Mario Bros. with one of the package's lists of button combinations. The user installs it."""
    command = "pip install gym-super-mario-bros (it needs Python 3.13, and its ROMs are under a proprietary licence)"
    buttons = getattr(require("gym_super_mario_bros.actions", command), moves)
    return require("nes_py.wrappers", command).JoypadSpace(gym.make(game, disable_env_checker=True, **kwargs), buttons)


def lux(**kwargs: Any) -> TwoPlayer:
    """Lux AI Season 3, as one side of a `TwoPlayer` game with these arguments."""
    return TwoPlayer(f"{__package__}.lux_game:LuxGame", **kwargs)
