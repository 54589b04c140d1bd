"""Versioned JSON files, written atomically and read within limits."""

from __future__ import annotations

import io
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_YAML_BYTES = 64 * 1024
MAX_YAML_DEPTH = 32


class RefusedFileError(ValueError):
    """A file is from a newer release or past a limit. Unlike a corrupt one, it is not overwritten."""


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """Give a path of the same name in a scratch folder. What is there at the end moves to `path`, if that is free."""

    def check_free() -> None:
        if os.path.lexists(path) and (not path.is_dir() or path.suffix or any(path.iterdir())):
            raise FileExistsError(f"{path} exists already. Remove it, or choose another name.")

    check_free()
    (target := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".scratch", ".", target.parent) as scratch:
        yield (partial := Path(scratch, target.name))
        check_free()
        partial.replace(target)


def write_json(path: Path, kind: str, version: int, body: dict[str, Any], indent: int | None = 1) -> None:
    data = json.dumps({"format": kind, "version": version, **body}, indent=indent).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise RefusedFileError(f"{path} would pass the size limit of {MAX_BYTES // 2**20} MB")
    with atomic_write(path) as file:
        file.write(data)


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a file of this kind, up to this version. Raises `ValueError` or `OSError`."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise RefusedFileError(f"{path} is past the size limit of {MAX_BYTES // 2**20} MB")
    too_deep = RefusedFileError(f"{path} is past the nesting limit of {MAX_DEPTH} levels")
    try:
        data = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        nests = (item for item in level if isinstance(item, dict | list))
        level = [child for nest in nests for child in (nest.values() if isinstance(nest, dict) else nest)]
    if level:
        raise too_deep
    return check_format(data, str(path), kind, version)


def check_format(data: Any, where: str, kind: str, version: int) -> dict[str, Any]:
    found = data.get("version") if isinstance(data, dict) else None
    if isinstance(found, int) and found > version and data.get("format", kind) == kind:
        raise RefusedFileError(
            f"{where} has format version {found}, newer than the {version} that this rollspec reads. Upgrade rollspec."
        )
    if not isinstance(found, int) or data.get("format") != kind:
        raise ValueError(f'{where} is not in the "{kind}" format')
    return dict(data)


def read_yaml(path: Path) -> Any:
    """Read a small file that a person typed, as Hydra would but with nothing resolved. Raises `ValueError`."""
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    with path.open("rb") as file:
        raw = file.read(MAX_YAML_BYTES + 1)
    if len(raw) > MAX_YAML_BYTES:
        raise ValueError(f"{path} is past the size limit of {MAX_YAML_BYTES // 1024} KB")
    try:
        depth = 0
        for event in yaml.parse(raw):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH:
                raise ValueError(f"{path} is past the nesting limit of {MAX_YAML_DEPTH} levels")
            if isinstance(event, yaml.AliasEvent):  # a few of these can expand to gigabytes
                raise ValueError(f"{path} uses the alias *{event.anchor}; write the value out")
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(raw)), resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise ValueError(f"{path} is not a valid YAML mapping: {error}") from None
