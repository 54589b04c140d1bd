"""The folder behind a `SpecRegistry`: one JSON file for each entry, and under `names/` one for each name."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..common.files import RefusedFileError, check_format, read_json, write_json
from ..common.migrations.spec_cache import earlier_cache_keys
from .cache_keys import cache_key, name_key, without_secrets
from .env_specs import EnvSpecs
from .recipe import EnvRecipe, stored_recipe
from .source import EnvSource
from .versions import installed_version

VERSION = 2
_ENTRY_FORMAT = "rollspec-specs"
_NAME_FORMAT = "rollspec-name"

# What the reading of JSON data raises if that has the wrong structure.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """The cached specs of one env.

    Attributes:
        env: Its recipe. For an env that no recipe identifies, such as a function, this is its registered name.
        versions: Those of the env's packages, when its specs were read.
    """

    env: EnvRecipe | str
    specs: EnvSpecs
    versions: Mapping[str, str]

    @property
    def key(self) -> str:
        if isinstance(self.env, str):
            return name_key(self.env)
        key = cache_key(EnvSource(self.env))
        if key is None:
            raise ValueError(f"{self.env} names code in __main__, so it cannot be cached")
        return key

    @property
    def outdated(self) -> bool:
        """Whether the env should be built again, because other versions of its packages are installed now."""
        installed = {package: installed_version(package) for package in self.versions}
        if None in installed.values():
            return False  # Without that package the env cannot be built again, so the entry is all that there is.
        return installed != self.versions

    def to_dict(self) -> dict[str, Any]:
        env = self.env if isinstance(self.env, str) else self.env.to_dict()
        return {"env": env, "versions": dict(self.versions), "specs": self.specs.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Entry:
        env = data["env"] if isinstance(data["env"], str) else stored_recipe(data["env"])
        versions = {package: str(version) for package, version in data["versions"].items() if package}
        return cls(env, EnvSpecs.from_dict(data["specs"]), versions)


class _NamedRecipe(NamedTuple):
    """What a file under `names/` holds."""

    name: str
    recipe: EnvRecipe

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> _NamedRecipe:
        return cls(str(data["name"]), stored_recipe(data["recipe"]))


class Store:
    """Reads and writes the folder's files, and keeps nothing in memory.

    A missing or corrupt file reads as absent. One from a newer release, or past a limit, raises `RefusedFileError`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read_entry(self, key: str) -> Entry | None:
        for path in self._possible_entry_paths(key):
            entry = _read_if_valid(path, _ENTRY_FORMAT, Entry.from_dict)
            if entry is not None and without_secrets(entry.key) == without_secrets(key):
                return entry
        return None

    def all_entries(self) -> list[Entry]:
        entries_by_key = {}
        for path in self.folder.glob("*.json"):
            entry = _read_if_valid(path, _ENTRY_FORMAT, Entry.from_dict)
            if entry is None:
                continue
            # Two files may have one key. The one to list is the one that a lookup finds.
            preferred = self.read_entry(entry.key)
            entries_by_key[without_secrets(entry.key)] = entry if preferred is None else preferred
        return sorted(entries_by_key.values(), key=lambda entry: str(entry.env))

    def write_entry(self, entry: Entry) -> None:
        key = without_secrets(entry.key)
        write_registry_file(self._entry_path(key), _ENTRY_FORMAT, entry.to_dict())
        if key != entry.key:
            _remove_file(self._entry_path(entry.key))  # An earlier release kept the entry there, with its secrets.

    def remove_entry(self, key: str) -> bool:
        """Return whether there was one."""
        removed = [_remove_file(path) for path in self._possible_entry_paths(key)]
        return any(removed)

    def read_name(self, name: str) -> EnvRecipe | None:
        """Return the recipe that the name stands for."""
        named = _read_if_valid(self._name_path(name), _NAME_FORMAT, _NamedRecipe.from_dict)
        return None if named is None else named.recipe

    def all_names(self) -> dict[str, EnvRecipe]:
        """Return the recipe of each name, in the order of the names."""
        recipes = {}
        for path in self.folder.glob("names/*.json"):
            named = _read_if_valid(path, _NAME_FORMAT, _NamedRecipe.from_dict)
            if named is not None:
                recipes[named.name] = named.recipe
        return {name: recipes[name] for name in sorted(recipes)}

    def write_name(self, name: str, recipe: EnvRecipe) -> None:
        write_registry_file(self._name_path(name), _NAME_FORMAT, {"name": name, "recipe": recipe.to_dict()})

    def remove_name(self, name: str) -> bool:
        """Return whether there was one."""
        return _remove_file(self._name_path(name))

    def warn_unwritable(self, error: Exception) -> None:
        warnings.warn(
            f"cannot write to the spec cache {self.folder}: {error}. Going on without it; set "
            "ROLLSPEC_CACHE_DIR to a writable folder.",
            stacklevel=4,  # The line that called the registry.
        )

    def _entry_path(self, key: str) -> Path:
        return self.folder / _file_name(key)

    def _possible_entry_paths(self, key: str) -> list[Path]:
        keys = dict.fromkeys([without_secrets(key), key, *earlier_cache_keys(key)])
        return [self._entry_path(key) for key in keys]

    def _name_path(self, name: str) -> Path:
        return self.folder / "names" / _file_name(json.dumps(name))


def write_registry_file(path: Path, kind: str, body: dict[str, Any]) -> None:
    """Write an entry, a name or an export, with the lowest format version that can hold it."""
    write_json(path, kind, _version_needed(body), body)


def read_registry_file(path: Path, kind: str) -> dict[str, Any]:
    """Read what `write_registry_file` wrote. Raises `ValueError` or `OSError`."""
    data = read_json(path, kind, VERSION)
    # If its version is higher than the contents that we know would need, it holds something that we do not know.
    return check_format(data, str(path), kind, _version_needed(data))


def _version_needed(body: Mapping[str, Any]) -> int:
    """Only groups of agents need version 2, so earlier releases can go on reading all else.

    The body may be from a damaged file, so nothing in it is taken for granted.
    """
    is_export = isinstance(body.get("entries"), list)
    entries = body["entries"] if is_export else [body]
    for entry in entries:
        specs = entry.get("specs") if isinstance(entry, Mapping) else None
        if isinstance(specs, Mapping) and "groups" in specs:
            return 2
    return 1


def _file_name(key: str) -> str:
    digest = hashlib.sha256(key.encode()).hexdigest()
    return f"{digest[:32]}.json"


def _read_if_valid(path: Path, kind: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """Return None for a missing or corrupt file."""
    try:
        return parse(read_registry_file(path, kind))
    except RefusedFileError:
        raise
    except (OSError, *MALFORMED):
        return None


def _remove_file(path: Path) -> bool:
    """Return whether it existed."""
    if not path.exists():
        return False
    path.unlink(missing_ok=True)  # Another process may be removing it too.
    return True
