"""`tuning.yaml`, which a person edits while a run goes on: noticing that it was saved, and reading what it asks for."""

from __future__ import annotations

import difflib
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...common.files import MAX_YAML_BYTES, read_yaml, write_text
from ..algorithms.settings import check_setting

ENV_PREFIX = "env."  # An env's attribute is named as "env.gravity", and an algorithm's setting as "lr".
_SETTLE_SECONDS = 0.05  # A changed file must stay the same for this long, in case it is still being written.
_TEMPLATE = """\
# Uncomment a line, change it and save: it holds from the next batch on, in place of any schedule.
# Each change is logged in tuning.csv. Removing a line leaves its value as it is.
{settings}# env:
#   any_attribute: 1.0
"""


class TuningFile:
    """Remembers what the file last held, so that each saved version is read once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_content: bytes | None = None

    def create_if_missing(self, settings: Mapping[str, float]) -> None:
        """Write every setting as a comment."""
        if self.path.exists():
            return
        lines = [f"# {name}: {value}\n" for name, value in settings.items()]
        write_text(self.path, _TEMPLATE.format(settings="".join(lines)))

    def poll(self) -> bool:
        """Whether a new version has been saved since the last call that returned True."""
        content = self._content()
        if content is None or content == self._last_content:
            return False
        time.sleep(_SETTLE_SECONDS)
        if self._content() != content:
            return False
        self._last_content = content
        return True

    def _content(self) -> bytes | None:
        try:
            with self.path.open("rb") as file:
                return file.read(MAX_YAML_BYTES + 1)
        except OSError:
            return None

    def read(self, setting_names: Collection[str]) -> dict[str, Any]:
        """Return each value that the file asks for, by name. Raises `ValueError` for any mistake in it."""
        data = read_yaml(self.path)
        if not isinstance(data, dict):
            raise ValueError("it should hold lines such as `lr: 0.001`")
        return _parse(data, setting_names)


def _parse(data: Mapping[Any, Any], setting_names: Collection[str]) -> dict[str, Any]:
    """As in a config, names may be nested under `env` or `algo`, or joined to those by a dot."""
    values: dict[str, Any] = {}
    for key, value in data.items():
        name = str(key).removeprefix("algo.")
        is_section = name in ("env", "algo")
        if is_section and value is None:
            continue
        if is_section and isinstance(value, dict):
            dotted = {f"{name}.{inner_key}": inner_value for inner_key, inner_value in value.items()}
            values |= _parse(dotted, setting_names)
        elif name.startswith(ENV_PREFIX):
            values[name] = value
        elif name in setting_names:
            values[name] = check_setting(name, value)
        else:
            raise ValueError(f"{name!r} cannot be tuned. {_hint(name, setting_names)}")
    return values


def _hint(name: str, setting_names: Collection[str]) -> str:
    if not setting_names:
        return "Only env can, unless the algorithm has both `settings` and a method `tune(name, value)`."
    close_names = difflib.get_close_matches(name, setting_names, n=1)
    if close_names:
        return f"Did you mean {close_names[0]}?"
    return f"These can: {', '.join(setting_names)} and env."
