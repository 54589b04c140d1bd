"""The `${...}` in a config: which environment variables it reads as secrets, and how to keep text from being one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...common.secret_patterns import SECRET_NAME

# Any option of a logger or a callback may be a credential, except for these three that say where the logs are.
_SERVICE_OPTION = re.compile(r"\.(logger|callbacks)\.(?!tracking_uri$|log_dir$|exp_name$)")
# These sections have an option called `key`, which names an entry of the info and is no secret.
_NEVER_SECRET = re.compile(r"\.(eval|trackers)\.")
_VARIABLE_READ = re.compile(r"oc\.env:\s*(\w+)")


def secret_variables(unresolved: Any, path: str = "") -> Iterator[str]:
    """Yield the environment variables that a config gives to a logger, a callback, or a key named as secrets are.

    `unresolved` is the part of the config at `path`, which has a dot before each key.
    """
    if isinstance(unresolved, dict):
        for key, item in unresolved.items():
            yield from secret_variables(item, f"{path}.{key}")
    elif isinstance(unresolved, list):
        for index, item in enumerate(unresolved):
            yield from secret_variables(item, f"{path}.{index}")
    elif _may_hold_secret(path):
        yield from _VARIABLE_READ.findall(str(unresolved))


def _may_hold_secret(path: str) -> bool:
    if _NEVER_SECRET.match(path):
        return False
    return bool(SECRET_NAME.search(path) or _SERVICE_OPTION.match(path))


def escape_interpolations(value: Any) -> Any:
    """Copy data that is resolved already, so that OmegaConf will read any `${` in it as ordinary text."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    if isinstance(value, str):
        # One backslash escapes the `${`, and any that were before it already are doubled.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
