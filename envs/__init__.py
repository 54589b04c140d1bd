"""Adapters that make particular games into ordinary envs, and wrappers that a config can name.

Each game stands alone: `tetris.py`, `bit_flip.py`, `two_player.py` for PettingZoo's games, `lux_game.py`, and
`builders.py` for those that need only a function. Importing this package does not import torch, and a game is imported
only when it is built.
"""

from .bit_flip import BitFlip
from .builders import gymnax, lux, mario, procgen
from .tetris import Tetris
from .two_player import TwoPlayer
from .wrappers import ApproximateFinalObservation, KeepEntries, Silhouettes, without_state

__all__ = [
    "ApproximateFinalObservation",
    "BitFlip",
    "KeepEntries",
    "Silhouettes",
    "Tetris",
    "TwoPlayer",
    "gymnax",
    "lux",
    "mario",
    "procgen",
    "without_state",
]
