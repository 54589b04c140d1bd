"""The spec cache, as the first release wrote it."""

from __future__ import annotations

import json


def earlier_cache_keys(key: str) -> list[str]:
    """Return the other keys that the first release may have stored this key's entry under.

    It kept the colon of an import path such as `my_envs.mazes:Maze`. Today's key has a dot there.
    """
    fields = json.loads(key)
    env_id = fields.get("id", "")
    keys = []
    for index, character in enumerate(env_id):
        if character == ".":
            id_with_colon = f"{env_id[:index]}:{env_id[index + 1 :]}"
            keys.append(json.dumps(fields | {"id": id_with_colon}, sort_keys=True))
    return keys
