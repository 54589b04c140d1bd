"""Live tuning: a small YAML file in the run folder, read before each batch."""

from __future__ import annotations

import difflib
import math
import numbers
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...collectors import EnvError, MultiSyncCollector
from ...common.files import MAX_YAML_BYTES, atomic_write, read_yaml
from ..algorithms.settings import check_setting

_SETTLE = 0.05  # seconds that a changed file must stay the same, in case it is still being written
_HEADER = """\
# Uncomment a line, change it and save: it holds from the next batch on, in place of any schedule.
# Each change is logged in tuning.csv. Removing a line leaves its value as it is.
"""


class Tuning:
    def __init__(self, path: Path, algorithm: Any, collector: MultiSyncCollector) -> None:
        self._path, self._algorithm, self._collector = path, algorithm, collector
        self._settings: Mapping[str, float] = getattr(algorithm, "settings", {})
        self._applied: dict[str, Any] = {}  # an env's attributes as "env.name"
        self._own = dict(self._settings)  # as this process was configured
        self._configured: dict[str, Any] = dict(self._own)  # as they were configured when last tuned
        self._seen: bytes | None = None
        if not path.exists():
            lines = [f"# {name}: {value}\n" for name, value in self._settings.items()]
            with atomic_write(path) as file:
                file.write("".join([_HEADER, *lines, "# env:\n#   any_attribute: 1.0\n"]).encode())

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied, "configured": self._configured}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A setting that the resumed run overrides takes that value. The collector restores the envs' itself."""
        self._applied = dict(state["applied"])  # so that a line which is still in the file is no new change
        kept = {name: value for name, value in self._applied.items() if name.startswith("env.")}
        for name in sorted(self._applied.keys() & self._settings.keys()):
            if state["configured"].get(name) == self._configured[name]:
                kept[name] = self._applied[name]
                self._algorithm.tune(name, kept[name])
            else:
                self._configured[name] = state["configured"].get(name)  # and stays overridden at later resumes
        if kept:
            warnings.warn(
                f"these live edits still hold, over the config: {kept}. Edit {self._path} to change them.", stacklevel=1
            )

    def _content(self) -> bytes | None:
        try:
            with self._path.open("rb") as file:
                return file.read(MAX_YAML_BYTES + 1)
        except OSError:
            return None

    def poll(self) -> dict[str, Any]:
        """Apply what has changed and return that. A file with any mistake changes nothing."""
        if (content := self._content()) in (None, self._seen):
            return {}
        time.sleep(_SETTLE)
        if self._content() != content:
            return {}
        self._seen = content
        try:
            wanted = self._parse(read_yaml(self._path))
            changes = {name: value for name, value in wanted.items() if self._applied.get(name, ...) != value}
            self._set_attributes({name[4:]: value for name, value in changes.items() if name.startswith("env.")})
        except (AttributeError, EnvError, OSError, ValueError) as error:
            if self._collector.closed:
                raise
            warnings.warn(f"{self._path} was ignored, and nothing changed: {error}", stacklevel=1)
            return {}
        for name in changes.keys() & self._settings.keys():
            self._algorithm.tune(name, changes[name])
            self._configured[name] = self._own[name]
        self._applied |= changes
        return changes

    def _parse(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValueError("it should hold lines such as `lr: 0.001`")
        wanted: dict[str, Any] = {}
        for key, value in data.items():
            name = str(key).removeprefix("algo.")
            if name in ("env", "algo") and (value is None or isinstance(value, dict)):
                wanted |= self._parse({f"{name}.{inner}": item for inner, item in (value or {}).items()})
            elif name.startswith("env."):
                wanted[name] = value
            elif name in self._settings:
                wanted[name] = check_setting(name, value)
            else:
                close = difflib.get_close_matches(name, self._settings, 1)
                known = f"Did you mean {close[0]}?" if close else f"These can: {', '.join(self._settings)} and env."
                raise ValueError(f"{name!r} cannot be tuned. {known}")
        return wanted

    def _set_attributes(self, values: Mapping[str, Any]) -> None:
        before = {name: self._collector.get_env_attr(name) for name in values}
        fitted = {name: _like(before[name][0], value, name) for name, value in values.items()}
        done = []
        try:
            for name, value in fitted.items():
                self._collector.set_env_attr(name, value)
                done.append(name)
        except EnvError:  # a property refused its value
            for name in done:
                for index, value in enumerate(before[name]):
                    self._collector.set_env_attr(name, value, indices=[index])
            raise


def _like(current: Any, value: Any, name: str) -> Any:
    """Give the value the attribute's type, or refuse it: the env would fail on another later, and end the run."""
    refusal = ValueError(f"env.{name} is {current!r} now, so it cannot be {value!r}")
    if isinstance(current, np.ndarray) and current.ndim == 0:
        return np.array(_like(current[()], value, name))
    if isinstance(current, np.ndarray | tuple) and isinstance(value, list) and len(value) == len(current):
        items = [_like(old, new, name) for old, new in zip(current, value, strict=True)]
        if isinstance(current, np.ndarray):
            return np.array(items, current.dtype)
        return type(current)(*items) if hasattr(current, "_fields") else tuple(items)
    if value is None or _kind(value) is None or (current is not None and _kind(value) != _kind(current)):
        raise refusal
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"env.{name} cannot be {value}")
    if isinstance(current, list):
        olds = current if len(current) == len(value) else current[:1] * len(value)
        return [_like(old, new, name) for old, new in zip(olds, value, strict=True)] if olds else value
    if isinstance(current, dict):
        if value.keys() != current.keys() and current:
            raise refusal
        return {key: _like(current.get(key), item, name) for key, item in value.items()}
    if isinstance(current, numbers.Integral) and value != int(value):
        raise refusal
    try:
        return value if current is None else type(current)(value)
    except (OverflowError, TypeError, ValueError):
        raise refusal from None


def _kind(value: Any) -> Any:
    return next((kind for kind in (bool | np.bool_, numbers.Real, str, list, dict) if isinstance(value, kind)), None)
