"""The names that users give to envs with `SpecRegistry.register`."""

from __future__ import annotations

from pathlib import Path

import gymnasium as gym

from ..common.secrets import comparable
from .cache_keys import name_key
from .import_paths import paths_in_main
from .recipe import EnvRecipe, fields_as_json
from .source import EnvFactory
from .store import Store

NamedEnv = EnvRecipe | EnvFactory

# The names that are not on disk, for each cache folder. All registries of one folder in this process share them.
_unstored_names: dict[Path, dict[str, NamedEnv]] = {}


class EnvNames:
    """What each name in one cache folder stands for.

    A recipe's name is written to the folder. A name lasts only for this process if it stands for a function, or for
    code in the user's script, or if the folder cannot be written. A recipe's secrets, too, are kept only here.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def _unstored(self) -> dict[str, NamedEnv]:
        return _unstored_names.setdefault(self._store.folder, {})

    def find(self, name: str) -> NamedEnv | None:
        if name in self._unstored:
            return self._unstored[name]
        return self._store.read_name(name)

    def check_can_bind(self, name: str, env: NamedEnv, replace: bool) -> None:
        """Raise `ValueError` if the name means something else already, unless `replace` is True."""
        current = self.find(name)
        if replace or _differ_only_in_secrets(current, env):
            return
        advice = "Pass replace=True (--replace) to rebind it."
        if current is not None:
            raise ValueError(f"the name {name!r} already stands for {current!r}. {advice}")
        if name in gym.registry:
            raise ValueError(f"the name {name!r} is a gymnasium id. {advice}")

    def bind(self, name: str, env: NamedEnv, replace: bool) -> None:
        """Let the name stand for the env. With `replace`, any specs that were cached under the name are dropped."""
        self.check_can_bind(name, env, replace)
        if self.find(name) == env:
            return
        self._unstored[name] = env
        try:
            if replace:
                self._store.remove_entry(name_key(name))
                self._store.remove_name(name)
            if isinstance(env, EnvRecipe) and not paths_in_main(env):
                self._store.write_name(name, env)
                if self._store.read_name(name) == env:
                    del self._unstored[name]
        except OSError as error:
            self._store.warn_unwritable(error)

    def remove(self, name: str) -> bool:
        """Remove the name and any specs that are cached under it. Return whether either existed."""
        had_entry = self._store.remove_entry(name_key(name))
        was_stored = self._store.remove_name(name)
        was_unstored = self._unstored.pop(name, None) is not None
        return had_entry or was_stored or was_unstored


def _differ_only_in_secrets(env: NamedEnv | None, other: NamedEnv) -> bool:
    if isinstance(env, EnvRecipe) and isinstance(other, EnvRecipe):
        return bool(comparable(fields_as_json(env)) == comparable(fields_as_json(other)))
    return env == other
