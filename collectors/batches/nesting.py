"""Between a space's nested values, made of dicts and tuples, and its flat list of leaves."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium import Space, spaces

from ...common.keys import nest
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError
from ...specs.leaves import Leaf

_FLAT_SPACES = frozenset([spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary])


def pick_leaf(value: Any, leaf: Leaf, path: Sequence[Any] | None = None) -> Any:
    """Return the leaf's part of a nested value. It is found by the leaf's own path, unless another is given."""
    if path is None:
        path = leaf.path
    try:
        for part in path:
            value = value[part]
    except (LookupError, TypeError):
        raise BadDataError(f"{leaf.name} is missing: got {reprlib.repr(value)} where its space has more") from None
    return value


def join_leaves(space: Space[Any] | None, leaves: Sequence[Leaf], values: Iterable[Any]) -> Any:
    """Nest a value for each leaf as the space does. With no space, dicts follow the leaves' paths."""
    remaining = iter(values)
    # The usual space is not nested. That is tested first, since `isinstance` is slow for the nested ones.
    if type(space) in _FLAT_SPACES:
        return next(remaining)
    if space is None:
        return nest({leaf.path: next(remaining) for leaf in leaves})
    if isinstance(space, spaces.Dict):
        return {key: join_leaves(item, leaves, remaining) for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(join_leaves(item, leaves, remaining) for item in space)
    return next(remaining)


def observation_space_of(specs: EnvSpecs) -> Space[Any]:
    """A TorchRL or PettingZoo env has no single gymnasium space, so it gets a `Dict` of its keys."""
    if specs.observation_space is not None:
        return specs.observation_space
    return _dict_space(leaves_of(specs).observation)


def action_space_of(specs: EnvSpecs) -> Space[Any]:
    """As `observation_space_of`."""
    if specs.action_space is not None:
        return specs.action_space
    return _dict_space(leaves_of(specs).action)


def _dict_space(leaves: Sequence[Leaf]) -> Space[Any]:
    return _space_of(nest({leaf.key: leaf for leaf in leaves}))


def _space_of(node: Leaf | dict[str, Any]) -> Space[Any]:
    if isinstance(node, dict):
        # Given as pairs, the keys keep their order.
        return spaces.Dict([(name, _space_of(item)) for name, item in node.items()])
    if node.kind == "text":
        return spaces.Text(4096)
    if node.kind != "index":
        return spaces.Box(node.low, node.high, node.shape, node.dtype.type)
    if node.shape:
        return spaces.MultiDiscrete(node.high + 1, node.dtype)
    return spaces.Discrete(node.choices[0])
