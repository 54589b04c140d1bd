"""The registry's folder: one JSON file for each entry, and one for each name."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..common.files import RefusedFileError, check_format, read_json, write_json
from .cache_keys import cache_key, name_key
from .env_specs import EnvSpecs
from .recipe import EnvRecipe, stored_recipe
from .source import EnvSource
from .versions import installed_version

VERSION = 2
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """Cached specs: of a recipe, or of whatever a name stood for."""

    env: EnvRecipe | str
    specs: EnvSpecs
    versions: Mapping[str, str]

    @property
    def key(self) -> str:
        key = name_key(self.env) if isinstance(self.env, str) else cache_key(EnvSource(self.env))
        if key is None:
            raise ValueError(f"{self.env} names code in __main__, so it cannot be cached")
        return key

    @property
    def outdated(self) -> bool:
        installed = {package: installed_version(package) for package in self.versions}
        # Where a package is absent the env cannot be built again, so the entry is all that there is.
        return None not in installed.values() and installed != self.versions

    def to_dict(self) -> dict[str, Any]:
        env = self.env if isinstance(self.env, str) else self.env.to_dict()
        return {"env": env, "versions": dict(self.versions), "specs": self.specs.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Entry:
        env = data["env"] if isinstance(data["env"], str) else stored_recipe(data["env"])
        versions = {package: str(version) for package, version in data["versions"].items() if package}
        return cls(env, EnvSpecs.from_dict(data["specs"]), versions)


# What reading JSON of the wrong structure raises.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def version_for(body: Mapping[str, Any]) -> int:
    """Only groups of agents need version 2, so earlier releases go on reading all else."""
    entries = body["entries"] if isinstance(body.get("entries"), list) else [body]
    specs = (entry.get("specs") for entry in entries if isinstance(entry, Mapping))
    return VERSION if any(isinstance(own, Mapping) and "groups" in own for own in specs) else 1


def read_entries(path: Path, kind: str) -> dict[str, Any]:
    """A file whose version is higher than its contents need holds something that we do not know."""
    return check_format(data := read_json(path, kind, VERSION), str(path), kind, version_for(data))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, key: str, subfolder: str = "") -> Path:
        return self.folder / subfolder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def _entry_paths(self, key: str) -> list[Path]:
        """The first release kept an import path's colon in the key."""
        id = (data := json.loads(key)).get("id", "")
        colons = [f"{id[:place]}:{id[place + 1 :]}" for place, letter in enumerate(id) if letter == "."]
        return list(map(self._path, [key, *(json.dumps(data | {"id": id}, sort_keys=True) for id in colons)]))

    def entry(self, key: str) -> Entry | None:
        found = (_read(path, "rollspec-specs", Entry.from_dict) for path in self._entry_paths(key))
        return next((entry for entry in found if entry is not None and entry.key == key), None)

    def entries(self) -> list[Entry]:
        found = (_read(path, "rollspec-specs", Entry.from_dict) for path in self.folder.glob("*.json"))
        distinct = {entry.key: self.entry(entry.key) or entry for entry in found if entry is not None}
        return sorted(distinct.values(), key=lambda entry: str(entry.env))

    def write_entry(self, entry: Entry) -> None:
        write_json(self._path(entry.key), "rollspec-specs", version_for(body := entry.to_dict()), body)

    def remove_entry(self, key: str) -> bool:
        return any(list(map(_remove, self._entry_paths(key))))

    def recipe(self, name: str) -> EnvRecipe | None:
        binding = _read(self._path(json.dumps(name), "names"), "rollspec-name", _binding)
        return binding and binding[1]

    def names(self) -> dict[str, EnvRecipe]:
        found = (_read(path, "rollspec-name", _binding) for path in self.folder.glob("names/*.json"))
        return dict(sorted((binding for binding in found if binding), key=lambda binding: binding[0]))

    def write_name(self, name: str, recipe: EnvRecipe) -> None:
        body = {"name": name, "recipe": recipe.to_dict()}
        write_json(self._path(json.dumps(name), "names"), "rollspec-name", 1, body)

    def remove_name(self, name: str) -> bool:
        return _remove(self._path(json.dumps(name), "names"))

    def warn_unwritable(self, error: Exception) -> None:
        warnings.warn(
            f"cannot write to the spec cache {self.folder}: {error}. Going on without it; set "
            "ROLLSPEC_CACHE_DIR to a writable folder.",
            stacklevel=4,
        )


def _binding(data: Mapping[str, Any]) -> tuple[str, EnvRecipe]:
    return str(data["name"]), stored_recipe(data["recipe"])


def _read(path: Path, kind: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """A missing or corrupt file gives None."""
    try:
        return parse(read_entries(path, kind))
    except RefusedFileError:
        raise
    except (OSError, *MALFORMED):
        return None


def _remove(path: Path) -> bool:
    existed = path.exists()
    if existed:
        path.unlink(missing_ok=True)
    return existed
