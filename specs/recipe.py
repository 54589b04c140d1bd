"""How to build an env, as plain data."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ..common.serializable import ARRAY, jsonable

MAX_DEPTH = 32
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class _List(tuple[Any, ...]):
    """A frozen list."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class EnvRecipe:
    """Frozen plain data that says how to build an env, and round-trips through JSON.

    Args:
        id: A gymnasium id, or the import path of a class or function that returns an env.
        kwargs: Its keyword arguments. JSON data, tuples and numeric arrays reach the env as they are, except that
            a list becomes a tuple where the env needs one.
        wrappers: Applied in order. Each is an import path or a class, alone or paired with its
            keyword arguments: `(path, kwargs)`, or `{"id": path, "kwargs": {...}}`.
        imports: Modules to import, or functions to call, first: whatever registers `id`.
        environ: Environment variables to set first, such as `MUJOCO_GL`.
        batched: `id` builds a vector env, and is given its share of `num_envs` and a seed.
        isolated: Give each env a process of its own.
        seed_each_episode: Reset every episode with a recorded seed of its own.

    Raises:
        TypeError: A value is not plain data.
    """

    id: str
    kwargs: Mapping[str, Any]
    wrappers: tuple[Mapping[str, Any], ...]
    imports: tuple[str, ...]
    environ: Mapping[str, Any]
    batched: bool
    isolated: bool
    seed_each_episode: bool

    def __init__(
        self,
        id: str | Callable[..., Any],
        *,
        kwargs: Mapping[str, Any] = _EMPTY,
        wrappers: Sequence[Any] = (),
        imports: Sequence[str] = (),
        environ: Mapping[str, str] = _EMPTY,
        batched: bool = False,
        isolated: bool = False,
        seed_each_episode: bool = False,
    ) -> None:
        flags = {"batched": batched, "isolated": isolated, "seed_each_episode": seed_each_episode}
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be true or false, not {flag!r}")
        if batched and seed_each_episode:
            raise ValueError("seed_each_episode needs batched=False: a vector env resets its own episodes")
        self.__dict__.update(
            id=_import_path(id),
            kwargs=_freeze_mapping(kwargs, "kwargs"),
            wrappers=tuple(_wrapper(wrapper) for wrapper in _several(wrappers, "wrappers")),
            imports=tuple(_import_path(module) for module in _several(imports, "imports")),
            environ=MappingProxyType(
                {k: v if isinstance(v, Mapping) else str(v) for k, v in _freeze_mapping(environ, "environ").items()}
            ),
            **flags,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as JSON data. If its arguments hold sequences, `tuples` has the path of each tuple."""
        found = dict(_sequences(self.kwargs, ("kwargs",)))
        for index, wrapper in enumerate(self.wrappers):
            found.update(_sequences(wrapper["kwargs"], ("wrappers", index, "kwargs")))
        tuples = [list(path) for path, is_tuple in found.items() if is_tuple]
        return self._fields() | ({"tuples": tuples} if found else {})

    def _fields(self) -> dict[str, Any]:
        return {field.name: thaw(getattr(self, field.name), list) for field in fields(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EnvRecipe:
        """Build a recipe from `to_dict`'s data, or from the same keys in a config.

        `tuples: true` makes every list in the arguments a tuple.
        """
        known, data = [field.name for field in fields(cls)], dict(data)
        if tuples := data.pop("tuples", None):
            data = _with_tuples(cls.from_dict(data)._fields(), tuples)
        if unknown := [key for key in data if key not in known]:
            raise ValueError(f"a recipe has no field {unknown[0]!r}; its fields are {', '.join(known)}")
        return cls(**{key: value for key, value in data.items() if value is not None or key == "id"})

    def _canonical(self) -> str:
        return json.dumps(self._fields(), sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvRecipe) and self._canonical() == other._canonical()

    def __hash__(self) -> int:
        return hash(self._canonical())

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvRecipe.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        given = [f"{key}={value!r}" for key, value in self._fields().items() if value and key != "id"]
        return f"EnvRecipe({', '.join([repr(self.id), *given])})"


def stored_recipe(data: Mapping[str, Any]) -> EnvRecipe:
    """One that does not say which are its tuples is from the first release, which gave envs nothing else."""
    return EnvRecipe.from_dict({"tuples": True, **data})


def thaw(value: Any, sequence: Callable[[Any], Any] | None = None) -> Any:
    """Copy frozen data into ordinary dicts, and lists and tuples as they were unless `sequence` is given."""
    if isinstance(value, Mapping):
        return {key: thaw(item, list if ARRAY in value else sequence) for key, item in value.items()}
    if isinstance(value, tuple):
        return (sequence or (list if type(value) is _List else tuple))(thaw(item, sequence) for item in value)
    return value


def _sequences(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], bool]]:
    if isinstance(value, tuple):
        yield path, type(value) is not _List
        value = dict(enumerate(value))
    for key, item in value.items() if isinstance(value, Mapping) and ARRAY not in value else ():
        yield from _sequences(item, (*path, key))


def _with_tuples(value: Any, paths: Any, path: tuple[Any, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item, paths, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        items = [_with_tuples(item, paths, (*path, index)) for index, item in enumerate(value)]
        return tuple(items) if paths is True or list(path) in paths else items
    return value


def _several(value: Any, where: str) -> Sequence[Any]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{where} must be a list, not {value!r}")
    return value


def _freeze_mapping(value: Any, where: str) -> Any:
    if not isinstance(value, Mapping):
        raise TypeError(f"{where} must be a mapping, not {value!r}")
    return _freeze(value, where, 0)


def _freeze(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is past a recipe's nesting limit of {MAX_DEPTH} levels")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = jsonable(value, keep_arrays=True)
    if isinstance(value, AutoresetMode):
        return value.value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return MappingProxyType({k: _freeze(v, f"{where}.{k}", depth + 1) for k, v in value.items()})
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        kind = tuple if isinstance(value, tuple) and type(value) is not _List else _List
        return kind(_freeze(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value))
    raise TypeError(
        f"{where} is {value!r}, but a recipe holds only plain data (numbers, strings, lists, tuples, numeric "
        "arrays, and dicts with string keys). Pass a function that builds the env in place of the recipe."
    )


def _wrapper(wrapper: Any) -> Mapping[str, Any]:
    target, kwargs = wrapper, _EMPTY
    if isinstance(wrapper, functools.partial) and not wrapper.args:
        target, kwargs = wrapper.func, wrapper.keywords
    elif isinstance(wrapper, Mapping) and "_target_" in wrapper:
        target = wrapper["_target_"]
        kwargs = {key: value for key, value in wrapper.items() if key not in ("_target_", "_partial_")}
    elif isinstance(wrapper, Mapping):
        if "id" not in wrapper or not set(wrapper) <= {"id", "kwargs"}:
            raise TypeError(f'a wrapper has the keys "id" and "kwargs", not {list(wrapper)}')
        target, kwargs = wrapper["id"], wrapper.get("kwargs") or _EMPTY
    elif isinstance(wrapper, Sequence) and not isinstance(wrapper, str) and len(wrapper) == 2:
        target, kwargs = wrapper
    path = _import_path(target).replace(":", ".")
    return MappingProxyType({"id": path, "kwargs": _freeze_mapping(kwargs, f"{path}'s kwargs")})


def _import_path(target: Any) -> str:
    """Name a class or function by its shortest path, which is how a config would spell it."""
    if isinstance(target, str) and target.strip():
        return target.strip()
    parts = (getattr(target, "__module__", None) or "").split(".")
    name = getattr(target, "__qualname__", "")
    for end in range(1, len(parts) + 1):
        module = ".".join(parts[:end])
        if name and getattr(sys.modules.get(module), name, None) is target:
            return f"{module}.{name}"
    raise TypeError(
        f"a recipe needs an id, an import path, or a class or function at the top level of a module, "
        f"not {target!r}. A closure can be passed in place of the recipe."
    )
