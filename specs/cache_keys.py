"""The keys under which the registry caches specs."""

from __future__ import annotations

import json
import re

from .recipe import fields_as_json
from .source import IMPORT_PATH, EnvSource, paths_in_main


def cache_key(source: EnvSource) -> str | None:
    """What its specs are cached under. Code that no import path reaches needs a name."""
    if source.factory is not None or paths_in_main(source):
        return source.name and name_key(source.name)
    data = fields_as_json(source.recipe)
    if re.fullmatch(IMPORT_PATH, data["id"]):
        data["id"] = data["id"].replace(":", ".")
    del data["isolated"], data["seed_each_episode"]  # neither changes the env
    return json.dumps(data, sort_keys=True)


def name_key(name: str) -> str:
    return json.dumps({"name": name})
