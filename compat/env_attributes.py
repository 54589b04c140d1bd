"""What `ParallelEnv` gives for a name that only its envs have, such as `env.unwrapped.max_speed`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import gymnasium as gym
from torchrl.envs import EnvBase

# It calls a function on each env in its worker, and returns the results.
ApplyFn: TypeAlias = Callable[[Callable[[EnvBase], Any]], list[Any]]
Path: TypeAlias = tuple[str, ...]


class RemoteAttribute:
    """Stands for something that stays in the workers, such as a method. As in TorchRL, a call gives a list."""

    def __init__(self, apply: ApplyFn, path: Path) -> None:
        self._apply = apply
        self._path = path

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self._apply(functools.partial(_call_or_read, path=self._path, args=args, kwargs=kwargs))

    def __iter__(self) -> Iterator[Any]:
        return iter(self())

    def __getitem__(self, index: int) -> Any:
        return self()[index]

    def __getattr__(self, name: str) -> Any:
        attribute = None if name.startswith("_") else attribute_of_envs(self._apply, (*self._path, name))
        if attribute is None:
            raise AttributeError(f"an env has no attribute {name!r} there")
        return attribute


class AttributeValues(list[Any], RemoteAttribute):
    """A list of each env's value, which can also be called or followed further, as TorchRL's scripts do."""

    def __init__(self, values: list[Any], apply: ApplyFn, path: Path) -> None:
        list.__init__(self, values)
        RemoteAttribute.__init__(self, apply, path)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (list(self),)


def attribute_of_envs(apply: ApplyFn, path: Path) -> RemoteAttribute | None:
    """Return None unless all envs have this attribute."""
    attributes = apply(functools.partial(_read, path=path))
    if not all(attribute.exists for attribute in attributes):
        return None
    if any(attribute.stays for attribute in attributes):
        return RemoteAttribute(apply, path)
    return AttributeValues([attribute.value for attribute in attributes], apply, path)


# The rest runs in the workers.


class _Attribute(NamedTuple):
    """What an env has under some name. One that stays in the worker has no `value`."""

    exists: bool
    stays: bool = False
    value: Any = None


def _read(env: EnvBase, path: Path) -> _Attribute:
    try:
        value = functools.reduce(getattr, path, env)
    except AttributeError:
        return _Attribute(exists=False)
    if callable(value) or isinstance(value, gym.Env) or not _can_be_pickled(value):
        return _Attribute(exists=True, stays=True)
    return _Attribute(exists=True, value=value)


def _can_be_pickled(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _call_or_read(env: EnvBase, path: Path, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    value = functools.reduce(getattr, path, env)
    if callable(value) or args or kwargs:
        return value(*args, **kwargs)
    return value
