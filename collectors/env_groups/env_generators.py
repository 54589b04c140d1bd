"""The random generators that an env holds. Their state at a reset is what lets that episode be played again."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from ...specs.live_envs import layers


class EnvGenerators:
    """Those that the env and its wrappers have as attributes when this object is made."""

    def __init__(self, env: Any) -> None:
        # A seeded reset replaces a generator, so each is looked up again whenever it is needed. The keys are stored.
        self._attributes: dict[str, tuple[dict[str, Any], str]] = {}
        for depth, layer in enumerate(layers(env)):
            for name, value in getattr(layer, "__dict__", {}).items():
                if isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random:
                    self._attributes[f"{depth} {name}"] = (vars(layer), name)

    def get_state(self) -> dict[str, Any]:
        states = {}
        for key, (attributes, name) in self._attributes.items():
            states[key] = _get_state(attributes[name])
        return states

    def set_state(self, states: dict[str, Any]) -> None:
        for key, state in states.items():
            attributes, name = self._attributes[key]
            _set_state(attributes[name], state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
