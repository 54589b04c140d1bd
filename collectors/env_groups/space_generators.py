"""Carries the seeds that an env has given its spaces to the `VectorEnv`, whose spaces then sample as the env's do."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from ...common.internals.generators import generator_of_space, set_generator_of_space

SpacePath: TypeAlias = tuple[str | int, ...]  # The env's attribute, and then the keys that lead to a part of that.
SpaceGenerators: TypeAlias = Mapping[SpacePath, np.random.Generator | None]


def space_generators_of(env: object) -> SpaceGenerators:
    """Return copies of the generators of a gymnasium env's two spaces, and of their parts."""
    if not isinstance(env, gym.Env):
        return {}
    generators = {}
    for name in ("observation_space", "action_space"):
        for path, part in _parts_of(getattr(env, name, None), (name,)):
            generators[path] = generator_of_space(part)
    return copy.deepcopy(generators)


def with_generators(space: Space[Any], name: str, generators: SpaceGenerators) -> Space[Any]:
    """Return a copy of the space that samples as the env's attribute `name` did, and shares no stream with `space`."""
    space = copy.deepcopy(space)
    for path, part in _parts_of(space, (name,)):
        set_generator_of_space(part, copy.deepcopy(generators.get(path)))
    return space


def _parts_of(space: object, path: SpacePath) -> Iterator[tuple[SpacePath, Space[Any]]]:
    if isinstance(space, Space):
        yield path, space
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _parts_of(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from _parts_of(part, (*path, index))
