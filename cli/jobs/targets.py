"""Turning a part of a config that has a `_target_`, such as `algo` or `policy`, into a function to call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import hydra
from hydra.errors import InstantiationException

from ...common.arguments import closest_name
from ...common.callables import name_of
from ...common.secrets import reveal
from .interpolations import escape_interpolations
from .python_objects import NO_OBJECTS, PythonObjects, as_target, is_placeholder, with_objects

# Rollspec's configs have these keys, and a target of the user's may have been written before they did. So they are
# passed only where they differ from these defaults.
_OMITTED_DEFAULTS: dict[str, object] = {
    "reset_options": {},
    "in_keys": None,
    "encoder": None,
    "normalize_observations": None,
    "compile": "auto",
    "n_steps": 1,
    "target_kl": None,
    "overlap": False,
    "share_weights": True,
    "central_critic": False,
}


def partial_from_config(config: object, where: str, objects: PythonObjects = NO_OBJECTS) -> functools.partial[Any]:
    """Return the `_target_`, with the config's other keys as its arguments. Any `_target_` among those is built now.

    Args:
        config: A part of a resolved config.
        where: Its dotted key, for errors.
        objects: Those that it has placeholders for.

    Raises:
        ValueError: The target cannot be imported, or does not take one of the keys.
    """
    from ...training.callbacks.options import check_flags  # This imports torch.

    if not isinstance(config, Mapping) or "_target_" not in config:
        message = f"{where} needs a `_target_`"
        if isinstance(config, Mapping) and where in config:
            message += f", and has only {where}.{where}. Begin its file with the line: # @package _global_"
        raise ValueError(message)
    passed = {key: value for key, value in config.items() if not _is_omitted_default(key, value)}
    passed = escape_interpolations(reveal(passed))
    if is_placeholder(config["_target_"]):
        target = with_objects(passed.pop("_target_"), objects)
        partial = functools.partial(target, **_instantiate(passed, where, objects))
        target_name = name_of(target)
    else:
        partial = _instantiate({**passed, "_partial_": True}, where, objects)
        target_name = config["_target_"]
    _check_keywords(partial, target_name, where)
    check_flags(partial.func, partial.keywords, where)
    return partial


def _instantiate(config: dict[str, Any], where: str, objects: PythonObjects) -> Any:
    with_targets = with_objects(config, objects, wrap=as_target)
    try:
        return hydra.utils.instantiate(with_targets, _convert_="all")
    except InstantiationException as error:
        first_line, *_ = str(error).splitlines()
        cause = "" if error.__cause__ is None else error.__cause__
        raise ValueError(f"{where}: {first_line} {cause}") from None


def _is_omitted_default(key: str, value: object) -> bool:
    return key in _OMITTED_DEFAULTS and value == _OMITTED_DEFAULTS[key]


def _check_keywords(partial: functools.partial[Any], target_name: str, where: str) -> None:
    """Refuse a key that the target does not take now, since it may be called only after the envs have started."""
    parameters = inspect.signature(partial.func).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any_keyword:
        return
    for key in partial.keywords:
        if key not in parameters:
            closest = closest_name(key, parameters)
            advice = f"Did you mean {closest}?" if closest else f"Its arguments are {', '.join(parameters)}."
            raise ValueError(f"{target_name} takes no {where}.{key}. {advice}")
