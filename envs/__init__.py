"""Wrappers and adapters for particular games. Imports no torch, and a game only when it is built."""

from .builders import lux, mario, procgen
from .tetris import Tetris
from .two_player import TwoPlayer
from .wrappers import KeepEntries, Silhouettes, without_state

__all__ = ["KeepEntries", "Silhouettes", "Tetris", "TwoPlayer", "lux", "mario", "procgen", "without_state"]
