"""Reading and setting an env's attributes, and calling its methods, through its wrappers."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

from ...common.arguments import suggestion
from ...common.transform_statistics import STATISTICS, read_statistics, write_statistics
from ...specs.errors import BadDataError
from ...specs.live_envs import layers


class EnvCommand(NamedTuple):
    """A method call; or, if `kwargs` is None, a change of an attribute to `args[0]`, or with no `args` a read."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None

    @property
    def sets(self) -> bool:
        return self.kwargs is None and bool(self.args)

    def copy(self) -> EnvCommand:
        """Raises if it could not be sent to a worker."""
        return EnvCommand(*pickle.loads(cloudpickle.dumps(tuple(self))))


def method_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EnvCommand:
    if name in ("reset", "step", "close"):
        raise ValueError(f"only the collector or vector env that holds them may call the envs' {name}()")
    return EnvCommand(name, args, kwargs)


def owner_of(env: Any, name: str) -> Any:
    if name == STATISTICS:
        return env
    # Looked up statically first: a wrapper that forwards reads would not forward the write.
    owners = [layer for layer in layers(env) if name in dir(layer)]
    owners = owners or [layer for layer in layers(env) if hasattr(layer, name)][-1:]
    return owners[0] if owners else None


def lacks(subject: str, env: Any, name: str) -> str:
    known = {known for layer in layers(env) for known in dir(layer)}
    return f"{subject} and its wrappers have no attribute {name!r}.{suggestion(name, known)}"


def perform(env: Any, operation: EnvCommand) -> tuple[Any, bool]:
    """Return the result, and whether the env may have changed. A new attribute goes on the outermost wrapper."""
    name, args, kwargs = operation.copy()  # each env gets its own, as it would in a process of its own
    if name == STATISTICS:
        return (write_statistics(env, *args), True) if args else (read_statistics(env), False)  # type: ignore[func-returns-value]
    owner = owner_of(env, name)
    if operation.sets:
        setattr(env if owner is None else owner, name, args[0])
        return None, True
    if owner is None:
        raise BadDataError(lacks("it", env, name))
    member = getattr(owner, name)
    if kwargs is not None and (callable(member) or args or kwargs):
        return member(*args, **kwargs), True
    return member, False


def set_attrs(env: Any, attrs: Mapping[str, Any]) -> None:
    if hasattr(type(core := [*layers(env)][-1]), "set_vector_attrs"):  # a vector env that is played as one env
        core.set_vector_attrs(attrs)
        return
    if any(owner_of(env, name) is None for name in attrs):
        env.reset()  # which is where some envs first make an attribute
    for name, value in attrs.items():
        if owner_of(env, name) is None:
            raise BadDataError(lacks("it", env, name))
        perform(env, EnvCommand(name, (value,)))
