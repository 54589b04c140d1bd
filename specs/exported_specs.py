"""The file that `SpecRegistry.export_file` writes and `import_file` reads. It carries specs to another machine."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from .recipe import EnvRecipe, stored_recipe
from .store import MALFORMED, Entry, read_registry_file, write_registry_file

_FORMAT = "rollspec-export"


class ExportedSpecs(NamedTuple):
    """Some of a registry's names and entries."""

    names: dict[str, EnvRecipe]
    entries: list[Entry]

    def write(self, path: Path) -> None:
        body = {
            "names": {name: recipe.to_dict() for name, recipe in self.names.items()},
            "entries": [entry.to_dict() for entry in self.entries],
        }
        write_registry_file(path, _FORMAT, body)

    @classmethod
    def read(cls, path: Path) -> ExportedSpecs:
        """Raises `ValueError` if any part of the file is not valid. Of two entries for one env, the last is kept."""
        data = read_registry_file(path, _FORMAT)
        try:
            names = {name: stored_recipe(recipe) for name, recipe in data["names"].items()}
            entries = [Entry.from_dict(entry) for entry in data["entries"]]
            entries_by_key = {entry.key: entry for entry in entries}
        except MALFORMED as error:
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
        return cls(names, list(entries_by_key.values()))
