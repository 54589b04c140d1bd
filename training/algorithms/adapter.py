"""Lets the trainer treat a user's own class as it treats an `Algorithm`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from ..ranks.ranks import Ranks
from .base import Algorithm
from .stored_state import to_stored_state

if TYPE_CHECKING:
    from ...collectors import MultiSyncCollector


class AlgorithmAdapter:
    """Gives `Algorithm`'s interface to any object with `update`, `state_dict` and `load_state_dict`.

    If the object also has `settings` and `tune`, it can be tuned while it trains.
    """

    def __init__(self, wrapped: Any) -> None:
        name = type(wrapped).__name__
        for method in ("update", "state_dict"):
            if not hasattr(wrapped, method):
                raise TypeError(f"{name} has no {method} method. Give it one, or subclass rollspec.training.Algorithm.")
        if not hasattr(wrapped, "load_state_dict"):
            warnings.warn(f"{name} has no load_state_dict method, so this run cannot be resumed", stacklevel=1)
        self._wrapped = wrapped

    @property
    def settings(self) -> Mapping[str, float]:
        """Those that can be tuned."""
        settings = getattr(self._wrapped, "settings", None)
        can_tune = isinstance(settings, Mapping) and hasattr(self._wrapped, "tune")
        return self._wrapped.settings if can_tune else {}

    def attach_collector(self, collector: MultiSyncCollector) -> None:
        """Such an object is shown only batches."""

    def update(self, batch: TensorDictBase, fraction_done: float) -> dict[str, float]:
        metrics: dict[str, float] = self._wrapped.update(batch, fraction_done)
        return metrics

    def tune(self, name: str, value: float) -> None:
        self._wrapped.tune(name, value)

    def inherit(self, state: Mapping[str, Any]) -> None:
        if hasattr(self._wrapped, "inherit"):
            warnings.warn(f"{type(self._wrapped).__name__}.inherit is not called, as it is no Algorithm", stacklevel=1)

    def state_dict(self) -> Any:
        return self._wrapped.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._wrapped.load_state_dict(state)


AnyAlgorithm = Algorithm | AlgorithmAdapter


def adapt(algorithm: Any, ranks: Ranks) -> AnyAlgorithm:
    """Raises `TypeError` if the algorithm lacks a method, or has state that its first checkpoint could not hold."""
    if ranks.world_size > 1 and not (isinstance(algorithm, Algorithm) and algorithm.ranks is ranks):
        raise TypeError(
            f"the gradients of {type(algorithm).__name__} cannot be averaged over {ranks.world_size} ranks. That needs "
            "a subclass of rollspec.training.Algorithm, which train() builds."
        )
    adapted = algorithm if isinstance(algorithm, Algorithm) else AlgorithmAdapter(algorithm)
    try:
        state = adapted.state_dict()
    except Exception:
        return adapted  # Some have their state only after the first update. Each checkpoint checks it too.
    to_stored_state(state)
    return adapted
