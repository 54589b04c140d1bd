"""Taking the installed TorchRL's arguments, and refusing by name any that would have no effect here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def signature_of(namesake: type) -> Callable[[F], F]:
    """Show an `__init__(self, *args, **kwargs)` with the namesake's parameters."""

    def decorate(method: F) -> F:
        method.__signature__ = inspect.signature(namesake.__init__)  # type: ignore[attr-defined, misc]
        return method

    return decorate


def bind(
    namesake: type, args: Sequence[Any], kwargs: Mapping[str, Any], supported: Collection[str], true: Mapping[str, Any]
) -> SimpleNamespace:
    """Every argument by name. One that is not `supported` must be at its default, or say what is `true` here anyway."""
    signature = inspect.signature(namesake.__init__)  # type: ignore[misc]
    bound = signature.bind(None, *args, **kwargs)
    for name in bound.arguments.pop("kwargs", ()):
        raise TypeError(f"{namesake.__name__} got an unexpected keyword argument {name!r}")
    bound.apply_defaults()
    given = {name: value for name, value in bound.arguments.items() if name not in ("self", "kwargs")}
    for name in given.keys() - {*supported}:
        if not (
            given[name] is (default := signature.parameters[name].default)
            or given[name] in (default, *true.get(name, ()))
        ):
            raise NotImplementedError(
                f"rollspec.compat does not support {name}={given[name]!r}. Leave it at {default!r}."
            )
    return SimpleNamespace(**given)


def each(value: Any, count: int, name: str) -> list[Any]:
    """A value for each worker, from one for all or a list."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but there are {count} workers")
    return list(value)
