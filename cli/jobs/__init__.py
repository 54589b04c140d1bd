"""One job of `rollspec train`."""

from .surroundings import SweepCheck as SweepCheck
