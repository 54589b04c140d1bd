"""CSV files that grow by rows and columns, and can be cut back to a checkpoint."""

from __future__ import annotations

import csv
import io
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..common.files import atomic_write


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.9g}" if isinstance(value, float) and not value.is_integer() else value


def _text(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class Table:
    """Opening keeps the file's first `rows` rows: those after a checkpoint are about to be made again."""

    def __init__(self, path: Path, columns: Sequence[str], rows: int = 0) -> None:
        self._path, self.rows = path, rows
        self._columns = list(columns)
        self._rewrite()

    def _rewrite(self) -> None:
        kept: list[list[str]] = []
        if self.rows and self._path.exists():
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                header, *kept = itertools.islice(csv.reader(file), self.rows + 1)
            self._columns = header + [name for name in self._columns if name not in header]
        self.rows = len(kept)
        with atomic_write(self._path) as file:
            file.write(_text([self._columns, *(row + [""] * (len(self._columns) - len(row)) for row in kept)]))

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        cells = [{_cell(name): _cell(value) for name, value in row.items()} for row in rows]
        if new := {name: None for row in cells for name in row if name not in self._columns}:
            self._columns += new
            self._rewrite()
        if cells:
            with self._path.open("ab") as file:
                file.write(_text([row.get(name, "") for name in self._columns] for row in cells))
            self.rows += len(cells)

    def sync(self) -> int:
        """Put the rows on disk before a checkpoint counts them."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
        return self.rows
