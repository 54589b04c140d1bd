"""The one way out for what rollspec writes, and reading it back so that a bad file cannot exhaust memory.

`write_json`, `write_yaml`, `write_text` and `write_tensors` take the secrets out of what they are given, and a crash
leaves no half of a file. A test lists the few writers that cannot use them, and fails for any other.

Every JSON file of rollspec's, such as cached specs, `run.json` or an episode replay, is an object with a `format` that
names its kind and a `version`. The YAML files that are read are ones that a person typed.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .secrets import conceal, mask
from .serializable import jsonable

MAX_JSON_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 100
MAX_YAML_BYTES = 64 * 1024
MAX_YAML_DEPTH = 32

# A scratch folder has a lock, and a folder for the output that is made only once the lock is held.
_SCRATCH_SUFFIX = ".scratch"
_SCRATCH_LOCK = "rollspec.lock"
_SCRATCH_OUTPUT = "output"


class RefusedFileError(ValueError):
    """A file is from a newer release, or past a limit. Unlike a corrupt file, it must not be overwritten."""


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk. The caller must see to any secrets."""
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
    """Yield a path in a scratch folder, at which to make a file or a folder. At the end that is moved to `path`.

    The two paths have the same last name, since some writers choose a format by it.

    Raises:
        FileExistsError: `path` is taken, at the start or at the end.
    """
    import filelock  # Workers import this module, and never need it.

    _check_not_taken(path)
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch(target.parent)
    with (
        tempfile.TemporaryDirectory(prefix=".", suffix=_SCRATCH_SUFFIX, dir=target.parent) as scratch,
        filelock.FileLock(Path(scratch, _SCRATCH_LOCK)),
    ):
        partial = Path(scratch, _SCRATCH_OUTPUT, target.name)
        partial.parent.mkdir()
        yield partial
        _check_not_taken(path)
        partial.replace(target)


def _remove_abandoned_scratch(folder: Path) -> None:
    """Remove what a killed process has left. Its lock went with it."""
    import filelock

    for scratch in folder.glob(f".????????{_SCRATCH_SUFFIX}"):
        if not (scratch / _SCRATCH_LOCK).exists():
            warnings.warn(f"{scratch} seems to be left from a write that was killed. If so, remove it.", stacklevel=1)
        elif (scratch / _SCRATCH_OUTPUT).exists():
            # If the lock is held, that process is still writing. If it cannot be opened, it is another user's.
            with suppress(OSError), filelock.FileLock(scratch / _SCRATCH_LOCK, blocking=False):
                shutil.rmtree(scratch)


def _check_not_taken(path: Path) -> None:
    """An empty folder may be replaced, unless a suffix shows that the output is a file."""
    if not os.path.lexists(path):
        return
    if path.is_dir() and not path.suffix and not any(path.iterdir()):
        return
    raise FileExistsError(f"{path} exists already. Remove it, or choose another name.")


def write_json(path: Path, kind: str, version: int, body: dict[str, Any], indent: int | None = 1) -> None:
    """Write `body` with its format and version, and with a template for each string that holds a secret.

    Raises:
        RefusedFileError: The file would be too large for `read_json`.
    """
    document = {"format": kind, "version": version, **conceal(jsonable(body))}
    content = json.dumps(document, indent=indent).encode() + b"\n"
    if len(content) > MAX_JSON_BYTES:
        raise RefusedFileError(f"{path} would pass the size limit of {MAX_JSON_BYTES // 2**20} MB")
    with atomic_write(path) as file:
        file.write(content)


def write_tensors(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    """As `write_json`, in the format of `torch.save`."""
    import torch

    with atomic_write(path) as file:
        torch.save({"format": kind, "version": version, **conceal(body)}, file)


def write_yaml(path: Path, config: Any) -> None:
    """Write a config of Hydra's, unresolved. In the place of each secret it reads an environment variable."""
    import yaml
    from omegaconf import OmegaConf

    data = OmegaConf.to_container(config, resolve=False, enum_to_str=True)
    text = yaml.dump(mask(data, placeholder="${{oc.env:{}}}"), sort_keys=False, allow_unicode=True)
    with atomic_write(path) as file:
        file.write(text.encode())


def write_text(path: Path, content: str | bytes) -> None:
    """Write text with its secrets masked. Of bytes, only those that spell a secret change."""
    text = content if isinstance(content, str) else content.decode(errors="surrogateescape")
    with atomic_write(path) as file:
        file.write(mask(text).encode(errors="surrogateescape"))


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a file of this kind, of this version or an earlier one.

    Raises:
        RefusedFileError: It is too large, too deeply nested, or of a later version.
        ValueError: It is not JSON, or is of another kind.
        OSError: It cannot be read.
    """
    with path.open("rb") as file:
        content = file.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise RefusedFileError(f"{path} is past the size limit of {MAX_JSON_BYTES // 2**20} MB")

    too_deep = RefusedFileError(f"{path} is past the nesting limit of {MAX_JSON_DEPTH} levels")
    try:
        document = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if _depth_of(document) > MAX_JSON_DEPTH:
        raise too_deep
    return check_format(document, str(path), kind, version)


def _depth_of(document: object) -> int:
    """Count the lists and dicts around the deepest value. It goes level by level, since recursion could overflow."""
    depth = 0
    level = _children_of([document])
    while level:
        depth += 1
        level = _children_of(level)
    return depth


def _children_of(values: list[object]) -> list[object]:
    children: list[object] = []
    for value in values:
        if isinstance(value, list):
            children.extend(value)
        elif isinstance(value, dict):
            children.extend(value.values())
    return children


def check_format(data: Any, where: str, kind: str, version: int) -> dict[str, Any]:
    """Return a copy of stored data, if it is of this kind and of this version or an earlier one.

    `where` names the data in an error.

    Raises:
        RefusedFileError: It is of a later version.
        ValueError: It is of another kind.
    """
    other_kind = f'{where} is not in the "{kind}" format'
    if not isinstance(data, dict) or not isinstance(data.get("version"), int):
        raise ValueError(other_kind)
    stored_version = data["version"]
    # Data of a later version that names no format may still be ours, and so must not be overwritten.
    if stored_version > version and data.get("format", kind) == kind:
        raise RefusedFileError(
            f"{where} has format version {stored_version}, newer than the {version} that this rollspec reads. "
            "Upgrade rollspec."
        )
    if data.get("format") != kind:
        raise ValueError(other_kind)
    return dict(data)


def read_yaml(path: Path) -> Any:
    """Read a small YAML file as Hydra would, but leave interpolations such as `${seed}` as text.

    Raises:
        ValueError: It is not valid, is too large or too deeply nested, or uses an alias.
        OSError: It cannot be read.
    """
    # These are imported here because workers import this module, and never read YAML.
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise ValueError(f"{path} is past the size limit of {MAX_YAML_BYTES // 1024} KB")
    try:
        _check_yaml_structure(path, content)
        config = OmegaConf.load(io.BytesIO(content))
        return OmegaConf.to_container(config, resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise ValueError(f"{path} is not a valid YAML mapping: {error}") from None


def _check_yaml_structure(path: Path, content: bytes) -> None:
    """Refuse deep nesting and aliases, before any value is built."""
    import yaml

    depth = 0
    for event in yaml.parse(content):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.AliasEvent):  # A few aliases can expand to gigabytes.
            raise ValueError(f"{path} uses the alias *{event.anchor}; write the value out")
        if depth > MAX_YAML_DEPTH:
            raise ValueError(f"{path} is past the nesting limit of {MAX_YAML_DEPTH} levels")
