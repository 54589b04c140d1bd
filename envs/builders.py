"""Functions that build a game from its own package. A recipe names one as its id, such as `rollspec.envs.mario`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from ..common.imports import require
from .two_player import TwoPlayer

_INSTALL_ENVPOOL = 'pip install "rollspec[envpool]", and on Debian: apt-get install libqt5gui5'
_INSTALL_GYMNAX = 'pip install "rollspec[gymnax]" && pip install --no-deps gymnax (it pins an older gymnasium)'
_INSTALL_MARIO = "pip install gym-super-mario-bros (it needs Python 3.13, and its ROMs are under a proprietary licence)"


def procgen(num_envs: int, seed: int, game: str = "CoinrunEasy-v0", level: int | None = None, **kwargs: Any) -> Any:
    """A Procgen game from EnvPool, for a batched recipe. `level` is an episode's `level_seed`, to play only that."""
    envpool = require("envpool", _INSTALL_ENVPOOL)
    options = {"num_threads": 1}
    if level is not None:
        options["start_level"] = int(level)
        options["num_levels"] = 1
    options.update(kwargs)
    if options.get("start_level") and not options.get("num_levels"):
        warnings.warn("start_level has no effect without num_levels: all levels are played. Give both.", stacklevel=2)
    return envpool.make_gymnasium(game, num_envs=num_envs, seed=seed, **options)


def gymnax(num_envs: int, game: str = "CartPole-v1", params: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """A gymnax game, for a batched recipe. `params` replace its default ones, and `kwargs` go to `gymnax.make`."""
    env, default_params = require("gymnax", _INSTALL_GYMNAX).make(game, **kwargs)
    from .gymnax_env import GymnaxVectorEnv  # This imports JAX.

    return GymnaxVectorEnv(env, default_params.replace(**(params or {})), num_envs)


def mario(game: str = "SuperMarioBros-1-1-v0", moves: str = "SIMPLE_MOVEMENT", **kwargs: Any) -> Any:
    """Super Mario Bros. `moves` names one of the package's lists of button combinations. The user installs it."""
    button_lists = require("gym_super_mario_bros.actions", _INSTALL_MARIO)
    buttons = getattr(button_lists, moves)
    nes_wrappers = require("nes_py.wrappers", _INSTALL_MARIO)
    env = gym.make(game, disable_env_checker=True, **kwargs)
    return nes_wrappers.JoypadSpace(env, buttons)


def lux(**kwargs: Any) -> TwoPlayer:
    """Lux AI Season 3, as one side of a `TwoPlayer` game with these arguments."""
    return TwoPlayer(f"{__package__}.lux_game:LuxGame", **kwargs)
