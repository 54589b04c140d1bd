"""Lets the trainer treat a user's own class as it treats an `Algorithm`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase

from .base import Algorithm


class AlgorithmAdapter:
    """Gives `Algorithm`'s interface to any object with `update`, `state_dict` and `load_state_dict`.

    If the object also has `settings` and `tune`, it can be tuned while it trains.
    """

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    @property
    def settings(self) -> Mapping[str, float]:
        return getattr(self._wrapped, "settings", {})

    def update(self, batch: TensorDictBase, fraction_done: float) -> dict[str, float]:
        metrics: dict[str, float] = self._wrapped.update(batch, fraction_done)
        return metrics

    def tune(self, name: str, value: float) -> None:
        self._wrapped.tune(name, value)

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Such an object takes nothing from another run's algorithm."""

    def state_dict(self) -> Any:
        return self._wrapped.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._wrapped.load_state_dict(state)


AnyAlgorithm = Algorithm | AlgorithmAdapter


def adapt(algorithm: Any) -> AnyAlgorithm:
    if isinstance(algorithm, Algorithm):
        return algorithm
    return AlgorithmAdapter(algorithm)
