"""Reads and sets an env's attributes, and calls its methods, through its wrappers."""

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
    """Something to do to one env between steps. Make one with `read_command`, `set_command` or `call_command`.

    Attributes:
        args: For a call, its arguments. For a set, the value alone.
        kwargs: None unless it is a call.
        nbytes: The size of the arguments when they are pickled.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    nbytes: int

    @property
    def is_read(self) -> bool:
        return self.kwargs is None and not self.args

    @property
    def is_set(self) -> bool:
        return self.kwargs is None and len(self.args) == 1

    @property
    def value(self) -> Any:
        """That of a set."""
        (value,) = self.args
        return value


def make_command(name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> EnvCommand:
    """The command gets a copy of the arguments. This raises if they could not be sent to a worker."""
    pickled = cloudpickle.dumps((args, kwargs))
    args, kwargs = pickle.loads(pickled)
    return EnvCommand(name, args, kwargs, len(pickled))


def read_command(name: str) -> EnvCommand:
    return make_command(name, (), None)


def set_command(name: str, value: Any) -> EnvCommand:
    return make_command(name, (value,), None)


def call_command(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EnvCommand:
    """With no arguments, the name of a plain attribute reads that, as in gymnasium's vector envs."""
    if name in ("reset", "step", "close"):
        raise ValueError(f"only the collector or vector env that holds them may call the envs' {name}()")
    return make_command(name, args, kwargs)


class CommandResult(NamedTuple):
    value: Any
    may_have_changed_env: bool


def apply_command(env: Any, command: EnvCommand) -> CommandResult:
    """An attribute that is new goes on the outermost wrapper."""
    # Each env gets arguments of its own, as it would in a process of its own.
    command = make_command(command.name, command.args, command.kwargs)
    if command.name == STATISTICS:
        return _apply_to_statistics(env, command)

    owner = owner_of(env, command.name)
    if command.is_set:
        setattr(env if owner is None else owner, command.name, command.value)
        return CommandResult(None, may_have_changed_env=True)
    if owner is None:
        raise BadDataError(missing_attribute_message("it", env, command.name))
    member = getattr(owner, command.name)
    if command.kwargs is not None and (callable(member) or command.args or command.kwargs):
        return CommandResult(member(*command.args, **command.kwargs), may_have_changed_env=True)
    return CommandResult(member, may_have_changed_env=False)


def _apply_to_statistics(env: Any, command: EnvCommand) -> CommandResult:
    """The statistics in an env's transforms act as one attribute, so they are saved and restored as the others are."""
    if command.is_set:
        write_statistics(env, command.value)
        return CommandResult(None, may_have_changed_env=True)
    return CommandResult(read_statistics(env), may_have_changed_env=False)


def owner_of(env: Any, name: str) -> Any:
    """The outermost of the env and its wrappers that has the attribute, or None."""
    if name == STATISTICS:
        return env
    # `dir` comes first, since a wrapper that forwards reads to the env inside would not forward a write.
    for layer in layers(env):
        if name in dir(layer):
            return layer
    for layer in reversed(list(layers(env))):
        if hasattr(layer, name):
            return layer
    return None


def missing_attribute_message(subject: str, env: Any, name: str) -> str:
    known_names = {known for layer in layers(env) for known in dir(layer)}
    return f"{subject} and its wrappers have no attribute {name!r}.{suggestion(name, known_names)}"


def set_attrs(env: Any, attrs: Mapping[str, Any]) -> None:
    """Set attributes on an env that has just been built. Raises `BadDataError` if it lacks one."""
    *_, core = layers(env)
    if hasattr(type(core), "set_member_attrs"):  # See `SingleMember`.
        core.set_member_attrs(attrs)
        return
    if any(owner_of(env, name) is None for name in attrs):
        env.reset()  # Some envs first make an attribute there.
    for name, value in attrs.items():
        if owner_of(env, name) is None:
            raise BadDataError(missing_attribute_message("it", env, name))
        apply_command(env, set_command(name, value))
