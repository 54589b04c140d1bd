"""`SpecRegistry`: an env's specs without building the env, and names for envs. Users and collectors call it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import platformdirs

from ..common.files import RefusedFileError
from .cache_keys import cache_key, name_key
from .env_specs import EnvSpecs
from .exported_specs import ExportedSpecs
from .names import EnvNames
from .recipe import EnvRecipe, extend_recipe
from .source import EnvFactory, EnvSource
from .store import Entry, Store
from .versions import versions_of

EnvLike = str | EnvRecipe | EnvSource | EnvFactory


class SpecRegistry:
    """A folder of cached specs.

    The default folder is `$ROLLSPEC_CACHE_DIR`, or else the user's cache folder. Wherever an env is
    expected, a gymnasium id, a registered name, an `EnvRecipe` or a callable will do.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not folder:
            folder = os.environ.get("ROLLSPEC_CACHE_DIR")
        if not folder:
            folder = platformdirs.user_cache_dir("rollspec")
        self.folder = Path(folder).expanduser().resolve()
        self._store = Store(self.folder)
        self._names = EnvNames(self._store)

    def lookup(self, env: EnvLike) -> EnvSpecs | None:
        """Return the cached specs, or None. Builds nothing, and imports neither torch nor the env.

        Raises:
            ValueError: The entry was written by a newer release, or is past a limit.
        """
        entry = self._entry(env)
        if entry is None or entry.outdated:
            return None
        return entry.specs

    def get(self, env: EnvLike) -> EnvSpecs:
        """Return the env's specs, building it once in another process if they are not cached.

        Raises:
            EnvError: The env could not be built or reset.
        """
        specs = self.lookup(env)
        if specs is None:
            specs = self.refresh(env)
        return specs

    def refresh(self, env: EnvLike) -> EnvSpecs:
        """Build the env in another process and replace its entry, which stays if that fails."""
        from .probe import probe  # A query that the cache answers does not pay for this import.

        source = self.resolve(env)
        result = probe(source)
        record_specs(self, source, result.specs, result.modules)
        return result.specs

    def resolve(self, env: EnvLike) -> EnvSource:
        """Look up the env's name, if it has one. Builds nothing."""
        if isinstance(env, EnvSource):
            return env
        if isinstance(env, str):
            return self._resolve_recipe(EnvRecipe(env))
        if isinstance(env, EnvRecipe):
            return self._resolve_recipe(env)
        return _source_of_factory(env)

    def register(self, name: str, env: EnvLike, *, replace: bool = False) -> None:
        """Let `name` stand for `env`. Builds nothing.

        A recipe's name persists on disk. A callable's lasts for the process, though its specs persist
        under that name.

        Raises:
            ValueError: The name is a gymnasium id or stands for another env, and `replace` is False.
        """
        if not isinstance(name, str) or not name or name != name.strip():
            raise ValueError(f"a name is text with no space around it, not {name!r}")
        if isinstance(env, str):
            env = EnvRecipe(env)
        if isinstance(env, EnvRecipe) and env.id == name:
            # A name that shadows an id builds on that id, and not on what the name stood for until now.
            env = EnvSource(env)

        source = self.resolve(env)
        if source.factory is None:
            self._names.bind(name, source.recipe, replace)
        elif _is_only_an_id(source.recipe):
            self._names.bind(name, source.factory, replace)
        else:
            raise ValueError(f"{source.label!r} stands for a callable, so a recipe over it cannot have a name")

    def forget(self, env: EnvLike) -> bool:
        """Remove the env's entry and, if it is given by a name, that name. Return whether any existed."""
        key = cache_key(self.resolve(env))
        had_entry = False
        had_name = False
        if key is not None:
            had_entry = self._store.remove_entry(key)
        if isinstance(env, str):
            had_name = self._names.remove(env)
        return had_entry or had_name

    def export_file(self, path: str | os.PathLike[str], envs: Iterable[EnvLike] | None = None) -> None:
        """Write these envs' specs and names to one file; by default, all that are cached.

        Envs that are not cached yet are built first.
        """
        names = self._store.all_names()
        if envs is None:
            entries = self._store.all_entries()
        else:
            envs = [envs] if isinstance(envs, str) else list(envs)
            names = {name: recipe for name, recipe in names.items() if name in envs}
            entries = [self._entry_to_export(env) for env in envs]
        ExportedSpecs(names, entries).write(Path(path))

    def import_file(self, path: str | os.PathLike[str], *, replace: bool = False) -> int:
        """Add an exported file's entries and names, and return the number of entries. Builds nothing.

        Raises:
            ValueError: The file is not valid, or one of its names is taken and `replace` is False.
                Nothing is imported then.
        """
        exported = ExportedSpecs.read(Path(path))
        for name, recipe in exported.names.items():
            self._names.check_can_bind(name, recipe, replace)
        for name, recipe in exported.names.items():
            self._names.bind(name, recipe, replace)
        for entry in exported.entries:
            self._import_entry(entry)
        return len(exported.entries)

    def contents(self) -> dict[str, Any]:
        """Return the `entries` and `names` as an exported file has them. Each entry also says if it is `outdated`."""
        return {
            "entries": [entry.to_dict() | {"outdated": entry.outdated} for entry in self._store.all_entries()],
            "names": {name: recipe.to_dict() for name, recipe in self._store.all_names().items()},
        }

    def _resolve_recipe(self, recipe: EnvRecipe) -> EnvSource:
        """If the recipe's id is a registered name, its other fields add to what that name stands for."""
        name = recipe.id
        named_env = self._names.find(name)
        if named_env is None:
            return EnvSource(recipe)
        if isinstance(named_env, EnvRecipe):
            extended = extend_recipe(named_env, recipe)
            # With any addition, it is no longer the env that has the name.
            return EnvSource(extended, name=name if _is_only_an_id(recipe) else None)
        if recipe.kwargs or recipe.wrappers or recipe.batched:
            raise ValueError(f"{name!r} stands for a callable, which takes no kwargs, wrappers or batched")
        return EnvSource(recipe, factory=named_env, name=name)

    def _entry(self, env: EnvLike) -> Entry | None:
        """Return the env's entry, even if that is outdated."""
        source = self.resolve(env)
        key = cache_key(source)
        entry = None if key is None else self._store.read_entry(key)
        if entry is None and isinstance(env, str) and source.name is None and env not in gym.registry:
            # Another process may have given this name to a function, and cached its specs.
            entry = self._store.read_entry(name_key(env))
        return entry

    def _entry_to_export(self, env: EnvLike) -> Entry:
        self.get(env)
        entry = self._entry(env)
        if entry is None:
            raise ValueError(f"{env!r} has no entry in {self.folder}; a callable needs a name first")
        return entry

    def _import_entry(self, entry: Entry) -> None:
        """An entry that is outdated on this machine does not replace one that is here already."""
        if entry.outdated:
            warnings.warn(
                f"{entry.env} was exported with {dict(entry.versions)}; other versions are installed "
                "here, so it will be built again when it is next needed.",
                stacklevel=3,
            )
            if self._store.read_entry(entry.key) is not None:
                return
        self._store.write_entry(entry)


def record_specs(registry: SpecRegistry, source: EnvSource, specs: EnvSpecs, modules: Iterable[str]) -> None:
    """Cache the specs of a live env, which comes from these top-level modules. A failure to write is a warning.

    Collectors call this too. It is a function because a member of `SpecRegistry` would be promised to users.
    """
    key = cache_key(source)
    if key is None:
        return
    env: EnvRecipe | str = source.recipe
    if source.name and key == name_key(source.name):
        env = source.name
    store = Store(registry.folder)
    try:
        store.write_entry(Entry(env, specs, versions_of(modules)))
    except (OSError, RefusedFileError) as error:
        store.warn_unwritable(error)


def _is_only_an_id(recipe: EnvRecipe) -> bool:
    return recipe == EnvRecipe(recipe.id)


def _source_of_factory(factory: EnvFactory) -> EnvSource:
    # A TorchRL env is callable too, so it is told from a function by its `reset`.
    is_live_env = hasattr(factory, "reset") and not isinstance(factory, type)
    if not callable(factory) or is_live_env:
        raise TypeError(
            f"an env is given as an id, a name, an EnvRecipe or a function that builds it, not as a "
            f"{type(factory).__name__}"
        )
    label = getattr(factory, "__name__", None)
    if not label:
        label = type(factory).__name__
    return EnvSource(EnvRecipe(label), factory)
