"""The opponents that `TwoPlayer` can play against: a random player, a checkpoint, or a function of the user's."""

from __future__ import annotations

import copy
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..common.opponents import find_checkpoint, is_checkpoint
from ..specs.leaves import Array

# Given an observation, a flat action mask or None, and a random generator, a player returns its action.
Player = Callable[[Any, Array | None, np.random.Generator], Any]

RANDOM = "random"
# This is named and not imported, since it imports torch and only a checkpoint needs it.
_CHECKPOINT_PLAYER = "rollspec.training.callbacks.self_play:checkpoint_player"


def is_player_name(name: str) -> bool:
    """Whether the text has the form of `"random"`, a file's name, or an import path."""
    return name == RANDOM or "." in name or ":" in name


class Players:
    """Makes a player for one episode from its name."""

    def __init__(self, action_space: Space[Any]) -> None:
        # The random player seeds and samples its own copy, so that the env's action space is left alone.
        self._action_space = copy.deepcopy(action_space)

    def make(self, name: str, rng: np.random.Generator) -> Player:
        """A random player takes its seed from `rng`."""
        if name == RANDOM:
            self._action_space.seed(int(rng.integers(2**31)))
            return self._play_randomly
        if is_checkpoint(name):
            return self._from_checkpoint(name, rng)
        function: Player = pkgutil.resolve_name(name)
        return function

    def _from_checkpoint(self, name: str, rng: np.random.Generator) -> Player:
        path = find_checkpoint(name)
        if path is None:
            # A run that has been moved and resumed plays its episodes again before it can name the new paths.
            warnings.warn(f"the opponent {name} does not exist, so a random player takes its place", stacklevel=1)
            return self.make(RANDOM, rng)
        checkpoint_player: Callable[[str], Player] = pkgutil.resolve_name(_CHECKPOINT_PLAYER)
        return checkpoint_player(path)

    def _play_randomly(self, observation: Any, mask: Array | None, rng: np.random.Generator) -> Any:
        space = self._action_space
        if mask is None:
            return space.sample()
        mask = mask.astype(np.int8)
        if isinstance(space, spaces.MultiDiscrete):
            boundaries = np.cumsum(space.nvec)[:-1]
            return space.sample(tuple(np.split(mask, boundaries)))
        return space.sample(mask)
