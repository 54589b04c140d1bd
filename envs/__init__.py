"""Wrappers and adapters for particular games. Imports no torch."""

from .wrappers import KeepEntries

__all__ = ["KeepEntries"]
