"""The registry: specs without an env, and names for envs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import platformdirs

from ..common.files import RefusedFileError, write_json
from .cache_keys import cache_key, name_key
from .env_specs import EnvSpecs
from .frozen_data import thaw
from .recipe import EnvRecipe, stored_recipe
from .source import EnvSource
from .store import MALFORMED, Entry, Store, read_entries, version_for
from .versions import versions_of

EnvLike = str | EnvRecipe | EnvSource | Callable[[], Any]

# Names that are not on disk, by folder and name: those of callables, and any that could not be written.
_process_names: dict[tuple[Path, str], EnvRecipe | Callable[[], Any]] = {}


class SpecRegistry:
    """A folder of cached specs.

    The default folder is `$ROLLSPEC_CACHE_DIR`, or else the user's cache folder. Wherever an env is
    expected, a gymnasium id, a registered name, an `EnvRecipe` or a callable will do.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        chosen = folder or os.environ.get("ROLLSPEC_CACHE_DIR") or platformdirs.user_cache_dir("rollspec")
        self.folder = Path(chosen).expanduser().resolve()
        self._store = Store(self.folder)

    def lookup(self, env: EnvLike) -> EnvSpecs | None:
        """Return the cached specs, or None. Builds nothing, and imports neither torch nor the env.

        Raises:
            ValueError: The entry was written by a newer release, or is past a limit.
        """
        entry = self._entry(env)
        return None if entry is None or entry.outdated else entry.specs

    def get(self, env: EnvLike) -> EnvSpecs:
        """Return the env's specs, building it once in another process if they are not cached.

        Raises:
            EnvError: The env could not be built or reset.
        """
        return self.lookup(env) or self.refresh(env)

    def refresh(self, env: EnvLike) -> EnvSpecs:
        """Build the env in another process and replace its entry, which stays if that fails."""
        from .probe import probe

        source = self.resolve(env)
        specs, modules = probe(source)
        record_specs(self, source, specs, modules)
        return specs

    def register(self, name: str, env: EnvLike, *, replace: bool = False) -> None:
        """Let `name` stand for `env`. Builds nothing.

        A recipe's name persists on disk. A callable's lasts for the process, though its specs persist
        under that name.

        Raises:
            ValueError: The name is a gymnasium id or stands for another env, and `replace` is False.
        """
        if not isinstance(name, str) or not name or name != name.strip():
            raise ValueError(f"a name is text with no space around it, not {name!r}")
        recipe = EnvRecipe(env) if isinstance(env, str) else env
        # A name that shadows an id builds on that id, and not on what the name stood for until now.
        source = EnvSource(recipe) if isinstance(recipe, EnvRecipe) and recipe.id == name else self.resolve(env)
        if source.factory is not None and source.recipe != EnvRecipe(source.recipe.id):
            raise ValueError(f"{source.label!r} stands for a callable, so a recipe over it cannot have a name")
        self._bind(name, source.factory or source.recipe, replace)

    def _bind(self, name: str, target: EnvRecipe | Callable[[], Any], replace: bool) -> None:
        if self._check_name(name, target, replace):
            return
        _process_names[self.folder, name] = target
        try:
            if replace:
                self._store.remove_entry(name_key(name))
                self._store.remove_name(name)
            if isinstance(target, EnvRecipe) and cache_key(EnvSource(target)) is not None:
                self._store.write_name(name, target)
                del _process_names[self.folder, name]
        except OSError as error:
            self._store.warn_unwritable(error)

    def forget(self, env: EnvLike) -> bool:
        """Remove the env's entry and, if it is given by a name, that name. Return whether any existed."""
        key = cache_key(self.resolve(env))
        removed = [key is not None and self._store.remove_entry(key)]
        if isinstance(env, str):
            removed += [self._store.remove_entry(name_key(env)), self._store.remove_name(env)]
            removed += [_process_names.pop((self.folder, env), None) is not None]
        return any(removed)

    def export_file(self, path: str | os.PathLike[str], envs: Iterable[EnvLike] | None = None) -> None:
        """Write these envs' specs and names to one file; by default, all that are cached.

        Envs that are not cached yet are built first.
        """
        names, entries = self._store.names(), []
        if envs is None:
            entries = self._store.entries()
        else:
            envs = [envs] if isinstance(envs, str) else list(envs)
            names = {name: recipe for name, recipe in names.items() if name in envs}
            for env in envs:
                self.get(env)
                if (entry := self._entry(env)) is None:
                    raise ValueError(f"{env!r} has no entry in {self.folder}; a callable needs a name first")
                entries.append(entry)
        body = {
            "names": {name: recipe.to_dict() for name, recipe in names.items()},
            "entries": [entry.to_dict() for entry in entries],
        }
        write_json(Path(path), "rollspec-export", version_for(body), body)

    def import_file(self, path: str | os.PathLike[str], *, replace: bool = False) -> int:
        """Add an exported file's entries and names, and return the number of entries. Builds nothing.

        Raises:
            ValueError: The file is not valid, or one of its names is taken and `replace` is False.
                Nothing is imported then.
        """
        data = read_entries(Path(path), "rollspec-export")
        try:
            names = {name: stored_recipe(recipe) for name, recipe in data["names"].items()}
            entries = {entry.key: entry for entry in map(Entry.from_dict, data["entries"])}
        except MALFORMED as error:
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
        for name, recipe in names.items():
            self._check_name(name, recipe, replace)
        for name, recipe in names.items():
            self._bind(name, recipe, replace)
        for entry in entries.values():
            if entry.outdated:
                warnings.warn(
                    f"{entry.env} was exported with {dict(entry.versions)}; other versions are installed "
                    "here, so it will be built again when it is next needed.",
                    stacklevel=2,
                )
            if not entry.outdated or self._store.entry(entry.key) is None:
                self._store.write_entry(entry)
        return len(entries)

    def contents(self) -> dict[str, Any]:
        """Return the `entries` and `names` as an exported file has them. Each entry also says if it is `outdated`."""
        return {
            "entries": [entry.to_dict() | {"outdated": entry.outdated} for entry in self._store.entries()],
            "names": {name: recipe.to_dict() for name, recipe in self._store.names().items()},
        }

    def _binding(self, name: str) -> EnvRecipe | Callable[[], Any] | None:
        return _process_names.get((self.folder, name)) or self._store.recipe(name)

    def _check_name(self, name: str, target: object, replace: bool) -> bool:
        """Return whether the name already stands for the target."""
        if (current := self._binding(name)) == target:
            return True
        if not replace and (current is not None or name in gym.registry):
            taken = "is a gymnasium id" if current is None else f"already stands for {current!r}"
            raise ValueError(f"the name {name!r} {taken}. Pass replace=True (--replace) to rebind it.")
        return False

    def resolve(self, env: EnvLike) -> EnvSource:
        """Look up the env's name, if it has one. Builds nothing."""
        if isinstance(env, EnvSource):
            return env
        name = None
        if isinstance(env, str):
            env = EnvRecipe(env)
        if isinstance(env, EnvRecipe) and (bound := self._binding(env.id)) is not None:
            name = env.id
            if isinstance(bound, EnvRecipe):
                # A recipe whose id is a name adds to that name's recipe.
                own, base = thaw(vars(env)), thaw(vars(bound))
                for field in own.keys() - {"id"}:
                    base[field] = base[field] + own[field] if type(own[field]) is tuple else base[field] | own[field]
                return EnvSource(EnvRecipe(**base), name=name if env == EnvRecipe(name) else None)
            if env.kwargs or env.wrappers or env.batched:
                raise ValueError(f"{name!r} stands for a callable, which takes no kwargs, wrappers or batched")
            return EnvSource(env, bound, name)
        if isinstance(env, EnvRecipe):
            return EnvSource(env)
        if callable(env) and (isinstance(env, type) or not hasattr(env, "reset")):
            return EnvSource(EnvRecipe(getattr(env, "__name__", None) or type(env).__name__), env)
        raise TypeError(
            f"an env is given as an id, a name, an EnvRecipe or a function that builds it, not as a "
            f"{type(env).__name__}"
        )

    def _entry(self, env: EnvLike) -> Entry | None:
        source = self.resolve(env)
        key = cache_key(source)
        entry = None if key is None else self._store.entry(key)
        if entry is None and isinstance(env, str) and source.name is None and env not in gym.registry:
            return self._store.entry(name_key(env))  # of a callable that another process named
        return entry


def record_specs(registry: SpecRegistry, source: EnvSource, specs: EnvSpecs, modules: Iterable[str]) -> None:
    """Cache the specs of a live env, which comes from these modules."""
    key = cache_key(source)
    if key is None:
        return
    env = source.name if source.name and key == name_key(source.name) else source.recipe
    store = Store(registry.folder)
    try:
        store.write_entry(Entry(env, specs, versions_of(modules)))
    except (OSError, RefusedFileError) as error:
        store.warn_unwritable(error)
