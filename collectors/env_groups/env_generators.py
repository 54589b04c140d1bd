"""An env's random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from ...specs.live_envs import layers


class Generators:
    """The random generators that an env and its wrappers hold as attributes after their first reset."""

    def __init__(self, env: Any) -> None:
        self._places = {
            f"{depth} {name}": (vars(layer), name)
            for depth, layer in enumerate(layers(env))
            for name, value in getattr(layer, "__dict__", {}).items()
            if isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random
        }

    def state(self) -> dict[str, Any]:
        return {key: _state_of(owner[name]) for key, (owner, name) in self._places.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for key in states:
            owner, name = self._places[key]
            if isinstance(generator := owner[name], np.random.Generator):
                generator.bit_generator.state = states[key]
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(states[key])


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)
