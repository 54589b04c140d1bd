"""`EnvRecipe`: how to build an env, as data that can be compared and stored. `building.py` follows a recipe."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from ..common.callables import shortest_import_path
from ..common.migrations.recipe import upgrade_recipe
from .frozen_data import find_sequences, freeze_mapping, restore_tuples, thaw

_EMPTY: Mapping[str, Any] = MappingProxyType({})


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
        _check_flag("batched", batched)
        _check_flag("isolated", isolated)
        _check_flag("seed_each_episode", seed_each_episode)
        if batched and seed_each_episode:
            raise ValueError("seed_each_episode needs batched=False: a vector env resets its own episodes")
        # A frozen dataclass refuses ordinary assignment, even here.
        vars(self).update(
            id=_as_import_path(id),
            kwargs=freeze_mapping(kwargs, "kwargs"),
            wrappers=tuple(_freeze_wrapper(wrapper) for wrapper in _as_sequence(wrappers, "wrappers")),
            imports=tuple(_as_import_path(module) for module in _as_sequence(imports, "imports")),
            environ=_freeze_environ(environ),
            batched=batched,
            isolated=isolated,
            seed_each_episode=seed_each_episode,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as JSON data.

        JSON has no tuples. So if the arguments hold any sequence, the field `tuples` lists the path of each tuple.
        """
        sequences = list(find_sequences(self.kwargs, ["kwargs"]))
        for index, wrapper in enumerate(self.wrappers):
            sequences += find_sequences(wrapper["kwargs"], ["wrappers", index, "kwargs"])
        data = fields_as_json(self)
        if sequences:
            data["tuples"] = [sequence.path for sequence in sequences if sequence.is_tuple]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EnvRecipe:
        """Build a recipe from `to_dict`'s data, or from the same keys in a config.

        `tuples: true` makes every list in the arguments a tuple.
        """
        given = dict(data)
        tuple_paths = given.pop("tuples", None)
        field_names = [field.name for field in fields(cls)]
        arguments = {}
        for name, value in given.items():
            if name not in field_names:
                raise ValueError(f"a recipe has no field {name!r}; its fields are {', '.join(field_names)}")
            # A config writes null for a default, but the id has none.
            if value is not None or name == "id":
                arguments[name] = value
        recipe = cls(**arguments)
        if not tuple_paths:
            return recipe
        # A wrapper can be given in several forms, and the paths refer to the one that a built recipe has.
        return cls(**restore_tuples(fields_as_json(recipe), tuple_paths, path=[]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvRecipe) and _compared_text(self) == _compared_text(other)

    def __hash__(self) -> int:
        return hash(_compared_text(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvRecipe.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        arguments = [repr(self.id)]
        for name, value in fields_as_json(self).items():
            if value and name != "id":
                arguments.append(f"{name}={value!r}")
        return f"EnvRecipe({', '.join(arguments)})"


def stored_recipe(data: Mapping[str, Any]) -> EnvRecipe:
    """Read a recipe that any release has written to a file."""
    return EnvRecipe.from_dict(upgrade_recipe(data))


def fields_as_json(recipe: EnvRecipe) -> dict[str, Any]:
    """Return the recipe's fields as JSON data, in which a list and a tuple look the same."""
    return {field.name: thaw(getattr(recipe, field.name), list) for field in fields(recipe)}


def extend_recipe(base: EnvRecipe, addition: EnvRecipe) -> EnvRecipe:
    """Return `base` with all that `addition` has besides its id. Where both set one argument, the addition's holds."""
    return EnvRecipe(
        base.id,
        kwargs={**base.kwargs, **addition.kwargs},
        wrappers=base.wrappers + addition.wrappers,
        imports=base.imports + addition.imports,
        environ={**base.environ, **addition.environ},
        batched=base.batched or addition.batched,
        isolated=base.isolated or addition.isolated,
        seed_each_episode=base.seed_each_episode or addition.seed_each_episode,
    )


def _compared_text(recipe: EnvRecipe) -> str:
    return json.dumps(fields_as_json(recipe), sort_keys=True)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}")


def _as_sequence(value: object, where: str) -> Sequence[Any]:
    """One string stands for a list of one."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{where} must be a list, not {value!r}")
    return value


def _freeze_environ(environ: object) -> Mapping[str, Any]:
    variables: dict[str, Any] = {}
    for name, value in freeze_mapping(environ, "environ").items():
        # A mapping stands for a secret, which is read from the environment when the env is built.
        variables[name] = value if isinstance(value, Mapping) else str(value)
    return MappingProxyType(variables)


def _freeze_wrapper(wrapper: object) -> Mapping[str, Any]:
    """Bring a wrapper, in any of the forms that a recipe accepts, to `{"id": import path, "kwargs": {...}}`."""
    target, kwargs = _split_wrapper(wrapper)
    path = _as_import_path(target).replace(":", ".")
    return MappingProxyType({"id": path, "kwargs": freeze_mapping(kwargs, f"{path}'s kwargs")})


def _split_wrapper(wrapper: object) -> tuple[object, object]:
    """Return the wrapper's class or import path, and its keyword arguments. Neither has been checked."""
    if isinstance(wrapper, functools.partial) and not wrapper.args:
        return wrapper.func, wrapper.keywords
    if isinstance(wrapper, Mapping) and "_target_" in wrapper:
        kwargs = {key: value for key, value in wrapper.items() if key not in ("_target_", "_partial_")}
        return wrapper["_target_"], kwargs
    if isinstance(wrapper, Mapping):
        if "id" not in wrapper or not set(wrapper) <= {"id", "kwargs"}:
            raise TypeError(f'a wrapper has the keys "id" and "kwargs", not {list(wrapper)}')
        if not wrapper.get("kwargs"):
            return wrapper["id"], _EMPTY
        return wrapper["id"], wrapper["kwargs"]
    if isinstance(wrapper, Sequence) and not isinstance(wrapper, str) and len(wrapper) == 2:
        target, kwargs = wrapper
        return target, kwargs
    return wrapper, _EMPTY


def _as_import_path(target: object) -> str:
    """Keep text as it is. Name a class or function by its shortest path, which is how a config would spell it."""
    if isinstance(target, str) and target.strip():
        return target.strip()
    import_path = shortest_import_path(target)
    is_top_level = "." not in getattr(target, "__qualname__", "")
    if import_path is not None and is_top_level:
        return import_path
    raise TypeError(
        f"a recipe needs an id, an import path, or a class or function at the top level of a module, "
        f"not {target!r}. A closure can be passed in place of the recipe."
    )
