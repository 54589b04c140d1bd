"""Turning the arguments of `rollspec.train` into what a command line would give: choices, and values for keys."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from ..cli.env_argument import env_from_argument
from ..cli.jobs.interpolations import escape_interpolations
from ..cli.jobs.python_objects import import_path_of, placeholder_for
from ..specs import EnvRecipe, SpecRegistry

_TARGET = "_target_"
_GIVEN_TO_ENVS = ("env.", "eval.env.", "eval.env_attrs.", "collector.reset_options.")
_SECTIONS_WITH_TARGETS = ("collector", "policy", "logger")


class Settings:
    """What one call has asked for.

    Attributes:
        choices: For some of Hydra's config groups, the name of a config.
        objects: The values that are not plain data, by key. The config gets a placeholder for each.
    """

    def __init__(self) -> None:
        self.choices: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self._replacements: dict[str, Any] = {}  # Each takes the place of all that the config has under its key.
        self._values: dict[str, Any] = {}  # A dict among these is merged with the config's, as on the command line.
        self._algorithm_class: Callable[..., Any] | None = None

    @property
    def keys(self) -> list[str]:
        """All that have been set."""
        return [*self.choices, *self._replacements, *self._values]

    def set(self, key: str, value: Any) -> None:
        """Raises `ValueError` for a key that has been set already, or that is Hydra's own."""
        if key.startswith(("hydra.", "+", "~")):
            raise ValueError(f"overrides takes plain config keys, such as algo.lr, and not {key!r}")
        if OmegaConf.is_config(value):  # It comes from the user's own Hydra app.
            value = OmegaConf.to_container(value, resolve=True)
        is_nested_overrides = "." not in key and isinstance(value, Mapping) and _TARGET not in value
        if is_nested_overrides:
            for name, item in value.items():
                self.set(f"{key}.{name}", item)
        elif key in self.keys:
            raise ValueError(f"{key} is given twice. Drop it from the overrides.")
        else:
            self._add(key, value)

    def _add(self, key: str, value: Any) -> None:
        if isinstance(value, Mapping) and _TARGET in value:
            self._replacements[key] = self._as_plain(key, value)
        elif key == "env":
            self._set_env(value)
        elif key == "eval.env" and not isinstance(value, str | Mapping | os.PathLike | None):
            self._replacements[key] = self._envs_section(key, value)
        elif key == "algo":
            self._set_algorithm(value)
        elif isinstance(value, str) and config_names(key):
            self._choose(key, value)
        elif key == "buffer":  # That group's configs go under `algo`.
            self.set("algo.buffer", value)
        elif key in _SECTIONS_WITH_TARGETS and callable(value):
            self._replacements[key] = self._section_for(key, value)
        else:
            self._values[key] = self._as_plain(key, value)

    def _choose(self, group: str, name: str) -> None:
        names = config_names(group)
        if name not in names:
            raise ValueError(f"there is no {group} {name!r}. Choose one of {', '.join(names)}.")
        self.choices[group] = name

    def _set_env(self, env: Any) -> None:
        if isinstance(env, str):
            env = env_from_argument(env)
        if isinstance(env, str) and env in config_names("env"):
            self.choices["env"] = env
        elif isinstance(env, str):
            self.set("env.id", env)  # As on the command line, an experiment's wrappers then stay.
        else:
            self._replacements["env"] = self._envs_section("env", env)

    def _envs_section(self, key: str, env: Any) -> Any:
        if isinstance(env, list | tuple):
            return [self._env_section(f"{key}.{index}", item) for index, item in enumerate(env)]
        return self._env_section(key, env)

    def _env_section(self, key: str, env: Any) -> Any:
        """A recipe is stored with the run, and so is a class or a function that other processes can import."""
        if isinstance(env, str) or _is_importable(env):
            env = EnvRecipe(env)
        if isinstance(env, EnvRecipe):
            return escape_interpolations(env.to_dict())
        SpecRegistry().resolve(env)  # This refuses what is no env at all.
        return self._as_plain(key, env)

    def _set_algorithm(self, algorithm: Any) -> None:
        if isinstance(algorithm, str):
            is_experiment = algorithm in config_names("experiment")
            if is_experiment and "experiment" in self.choices:
                raise ValueError(f"algo={algorithm!r} names an experiment, and so does experiment=. Drop one.")
            self._choose("experiment" if is_experiment else "algo", algorithm)
            return

        section = self._section_for("algo", algorithm)
        function = _function_of(algorithm)
        preset = _preset_of(function)
        if preset is None:
            self._replacements["algo"] = section
            return
        self.choices["algo"] = preset
        self._algorithm_class = function
        for name, value in section.items():
            self._replacements[f"algo.{name}"] = value

    def _section_for(self, key: str, function: Any) -> dict[str, Any]:
        """Return a config whose `_target_` is this class or function, with the keywords of any partial."""
        if not callable(function):
            raise TypeError(f"{key} must be a name, a class or a function, not a {type(function).__name__}")
        target = _function_of(function)
        keywords = {} if target is function else function.keywords
        return {_TARGET: self._target_for(key, target), **self._as_plain(key, keywords)}

    def _target_for(self, key: str, function: Callable[..., Any]) -> Any:
        if _is_importable(function):
            return import_path_of(function)
        return self._as_plain(f"{key}.{_TARGET}", function)

    def _as_plain(self, key: str, value: Any) -> Any:
        """Return the value as a config holds it, and keep any objects in it."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            return escape_interpolations(os.fspath(value))
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is dict and all(isinstance(name, str) for name in value):
            return {name: self._as_plain(f"{key}.{name}", item) for name, item in value.items()}
        # An env can tell a tuple from a list, so it gets the very one.
        if type(value) is list or (type(value) is tuple and not key.startswith(_GIVEN_TO_ENVS)):
            return [self._as_plain(f"{key}.{index}", item) for index, item in enumerate(value)]
        self.objects[key] = value
        return placeholder_for(value, key)

    def apply_to(self, config: DictConfig) -> None:
        """Write the values into a config that has been composed from the choices."""
        buffer = config.algo.get("buffer")
        if self._algorithm_class is not None:
            _drop_unwanted_options(config.algo, self._algorithm_class)
        for key, section in self._replacements.items():
            OmegaConf.update(config, key, section, merge=False, force_add=True)
        if buffer is not None:
            self._keep_buffer(config, buffer)
        for key, value in self._values.items():
            self._check_has_no_object_above(key)
            is_object = key in self.objects
            OmegaConf.update(config, key, value, merge=not is_object, force_add=True)

    def _keep_buffer(self, config: DictConfig, buffer: object) -> None:
        """The `buffer` group writes under `algo`, and the user's class may have taken the place of that section."""
        is_chosen = "buffer" in self.choices
        if "buffer" in config.algo:
            if is_chosen and config.algo.buffer != buffer:
                raise ValueError("buffer is given twice: in the overrides, and to the algorithm. Drop one.")
        elif is_chosen or "algo" in self._replacements:
            OmegaConf.update(config, "algo.buffer", buffer, force_add=True)

    def _check_has_no_object_above(self, key: str) -> None:
        for object_key in self.objects:
            if key.startswith(f"{object_key}."):
                raise ValueError(f"{object_key} is a Python object, so {key} cannot be set. Use functools.partial.")


def config_names(group: str) -> list[str]:
    """The configs that rollspec has in this group. There are none if it is not a group."""
    folder = resources.files("rollspec.conf").joinpath(group)
    if not group.isidentifier() or not folder.is_dir():
        return []
    names = [file.name.removesuffix(".yaml") for file in folder.iterdir() if file.name.endswith(".yaml")]
    return sorted(name for name in names if name != "base")


def _is_importable(value: object) -> bool:
    """Whether another process could import it."""
    import_path = import_path_of(value)
    return import_path is not None and not import_path.startswith("__main__.")


def _function_of(function: Any) -> Any:
    """A partial that has only keywords is taken apart, so that those are stored as config keys."""
    is_partial_of_keywords = isinstance(function, functools.partial) and not function.args
    return function.func if is_partial_of_keywords else function


def _preset_of(algorithm: Callable[..., Any]) -> str | None:
    """A built-in algorithm, and any subclass of one, starts from that algorithm's preset."""
    for base in getattr(algorithm, "__mro__", ()):
        name: str = base.__name__.lower()
        if base.__module__.startswith("rollspec.") and name in config_names("algo"):
            return name
    return None


def _drop_unwanted_options(preset: DictConfig, algorithm: Callable[..., Any]) -> None:
    """A subclass may take fewer options than its preset has, and may have defaults of its own for others."""
    parameters = inspect.signature(algorithm).parameters
    takes_any_option = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    own_defaults = _options_with_users_default(algorithm)
    OmegaConf.set_struct(preset, False)
    for name in list(preset):
        is_taken = takes_any_option or name in parameters or name == _TARGET
        if not is_taken or name in own_defaults:
            del preset[name]


def _options_with_users_default(algorithm: Callable[..., Any]) -> list[str]:
    names = []
    for base in getattr(algorithm, "__mro__", ()):
        if "__init__" in vars(base) and not base.__module__.startswith("rollspec."):
            parameters = inspect.signature(base.__init__).parameters.values()
            names += [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    return names
