"""The keys under which `SpecRegistry` caches specs. A key is JSON text, and the hash of a key names a stored file."""

from __future__ import annotations

import json

from ..common.secrets import comparable
from .import_paths import is_import_path, paths_in_main
from .recipe import fields_as_json
from .source import EnvSource


def cache_key(source: EnvSource) -> str | None:
    """Return the key of the source's specs, or None if they cannot be cached.

    No import path identifies a factory, or code in the user's script. Their specs are cached only under a name.
    """
    if source.factory is not None or paths_in_main(source.recipe):
        return name_key(source.name) if source.name else None
    fields = fields_as_json(source.recipe)
    if is_import_path(fields["id"]):
        fields["id"] = fields["id"].replace(":", ".")  # Both spellings share one entry.
    # Neither flag changes the env.
    del fields["isolated"]
    del fields["seed_each_episode"]
    return json.dumps(fields, sort_keys=True)


def without_secrets(key: str) -> str:
    """Return the key as it reads once its recipe has been stored. Recipes that differ only in a password share it."""
    return json.dumps(comparable(json.loads(key)), sort_keys=True)


def name_key(name: str) -> str:
    """Return the key of specs that are cached under a registered name."""
    return json.dumps({"name": name})
