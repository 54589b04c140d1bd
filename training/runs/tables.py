"""CSV files that grow by rows and columns, and can be cut back to a checkpoint."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import os
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.files import atomic_write


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula stays text."""
    if isinstance(value, str):
        text = value.encode(errors="backslashreplace").decode()
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return (
        f"{value:.9g}" if isinstance(value, float) and not value.is_integer() else "" if value is None else str(value)
    )


def _line(cells: Sequence[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)  # which quotes only the line ends that it would write itself
    return text.getvalue()[:-2].encode() + b"\n"


def _checksum(cells: Sequence[str], before: int) -> int:
    """The same after empty columns are added, or the file is saved with other line ends."""
    return zlib.crc32("\0".join(cells).rstrip("\0").encode(), before)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Iterator[list[str]]]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield csv.reader(file)
    finally:
        csv.field_size_limit(limit)


class Table:
    """`rows` counts all that were ever appended, even if the file has lost some."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self._columns = path, list(map(_cell, columns))
        self.rows = self._kept = self._checksum = 0

    def open(self, rows: int = 0, frames: int = 0, contents: Sequence[int] | None = None) -> None:
        """Go back to a checkpoint's rows: those after it are about to be made again. `contents` is from `sync`."""
        self.rows, (kept, checksum) = rows, contents or (rows, None)
        if kept and not self._holds(kept, checksum):
            edited = self._path.with_suffix(f".edited-{frames}.csv")
            if exists := self._path.exists():
                shutil.copy(self._path, edited)
            what = f"was edited after the checkpoint. It is kept as {edited.name}" if exists else "is missing"
            warnings.warn(f"{self._path} {what}, and training goes on with the rows that are left", stacklevel=1)
            self._rewrite(None, frames)
        else:
            self._rewrite(kept)

    def _holds(self, count: int, checksum: int | None) -> bool:
        if not self._path.exists():
            return False
        found = seen = 0
        with reading(self._path) as reader:
            header = next(reader, [])
            for row in itertools.islice(reader, count):
                found, seen = _checksum(row, found), seen + 1
        return header[:1] == self._columns[:1] and seen == count and checksum in (None, found)

    def _rewrite(self, count: int | None, frames: int | None = None) -> None:
        """Keep the first `count` rows, or those up to `frames`."""
        self._kept = self._checksum = 0
        with atomic_write(self._path) as file, contextlib.ExitStack() as stack:
            rows: Iterable[list[str]] = ()
            if count != 0 and self._path.exists():
                header = next(reader := stack.enter_context(reading(self._path)), [])
                if header[:1] == self._columns[:1]:
                    self._columns = header + [name for name in self._columns if name not in header]
                    rows = itertools.islice(reader, count)
            if frames is not None:
                rows = (row for row in rows if row and row[0].isdecimal() and int(row[0]) <= frames)
            file.write(_line(self._columns))
            file.writelines(self._counted(row + [""] * (len(self._columns) - len(row))) for row in rows)

    def _counted(self, cells: Sequence[str]) -> bytes:
        self._kept, self._checksum = self._kept + 1, _checksum(cells, self._checksum)
        return _line(cells)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if not (cells := [{_cell(name): _cell(value) for name, value in row.items()} for row in rows]):
            return
        if missing := not self._path.exists():
            warnings.warn(f"{self._path} was deleted, and begins again from here", stacklevel=1)
        if (new := {name: None for row in cells for name in row if name not in self._columns}) or missing:
            self._columns += new
            self._rewrite(None)
        with self._path.open("ab") as file:
            file.write(b"".join(self._counted([row.get(name, "") for name in self._columns]) for row in cells))
        self.rows += len(cells)

    def sync(self) -> tuple[int, int]:
        """Put the rows on disk before a checkpoint counts them."""
        if self._path.exists():
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
        return self._kept, self._checksum
