"""Making Hydra read the user's config files however an editor has saved them.

Hydra sees `# @package _global_` only on a file's very first line. Without it, an experiment's settings would silently
land under the key `experiment`, where nothing reads them.
"""

from __future__ import annotations

import contextlib
import io
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...common.temporary import temporary_attribute

_PACKAGE_HEADER = re.compile(rb"^\W*#\s*@\s*package:?\s+([\w.]+)", re.MULTILINE)
_INDENTING_TAB = re.compile(rb"^ *\t", re.MULTILINE)


def reading_files_as_saved() -> contextlib.AbstractContextManager[object]:
    """Inside this block, Hydra loads a config from a folder with `_load_config`."""
    source_classes: list[Any] = Plugins.instance().discover(ConfigSource)
    (file_source_class,) = [source_class for source_class in source_classes if source_class.scheme() == "file"]
    return temporary_attribute(file_source_class, "load_config", _load_config)


def _load_config(source: ConfigSource, config_path: str) -> ConfigResult:
    name = config_path.removesuffix(".yaml")
    folder = source.full_path().removeprefix("file://")
    path = Path(folder, f"{name}.yaml")
    content = path.read_bytes()
    try:
        config = OmegaConf.load(io.BytesIO(content))  # Given bytes, the YAML parser works out their encoding.
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise CompactHydraException(_describe_syntax_error(error, path, content)) from None
    return ConfigResult(source.provider, source.full_path(), config, {"package": _package_of(name, content)})


def _package_of(name: str, content: bytes) -> str | None:
    """Return the key under which the file's settings go. With None, Hydra uses the name of the file's group."""
    ascii_content = content.replace(b"\0", b"")  # UTF-16 has a zero byte beside each ASCII character.
    header = _PACKAGE_HEADER.search(ascii_content)
    if header is not None:
        return header.group(1).decode()
    if name.startswith("experiment/"):
        return "_global_"
    return None


def _describe_syntax_error(error: Exception, path: Path, content: bytes) -> str:
    place = str(path)
    problem = str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        if error.problem_mark is not None:
            place += f", line {error.problem_mark.line + 1}"
        if error.problem:
            problem = error.problem
    if _INDENTING_TAB.search(content):
        problem += " (indent with spaces, not tabs)"
    return f"{place}: {problem}"
