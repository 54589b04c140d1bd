"""A run's CSV files, which grow by rows and columns, and are cut back to a checkpoint when the run resumes."""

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
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.files import atomic_write
from ...common.secrets import mask
from ...common.text import spreadsheet_text

Cells = list[str]  # One row of a file.
Columns = dict[str, NDArray[Any]]  # A whole file, by the names in its header.
_NUMBERS_FOR_WORDS = {"": "nan", "True": "1", "False": "0"}
_MAX_CELL_LENGTH = 2**31 - 1  # The csv module's own limit is too short for some infos.


class TableContents(NamedTuple):
    """What a checkpoint keeps of a file, to tell on resuming whether it has been edited."""

    num_rows: int
    checksum: int | None  # None accepts any rows.


class _OpenFile(NamedTuple):
    header: Cells
    rows: Iterator[Cells]


class Table:
    """One CSV file, whose first column is the frame count. Call `create` or `resume` first.

    Attributes:
        num_appended: How many rows were ever appended, even if the file has lost some.
    """

    def __init__(self, path: Path, first_columns: Sequence[str]) -> None:
        self.num_appended = 0
        self._path = path
        self._columns = [_to_cell(name) for name in first_columns]
        self._num_rows_in_file = 0
        self._checksum = 0

    def create(self) -> None:
        """Begin with no rows."""
        self._write_file([])

    def resume(self, num_appended: int, contents: TableContents, frames: int) -> None:
        """Go back to the rows of the checkpoint at these frames. Any after them are about to be made again."""
        self.num_appended = num_appended
        if not contents.num_rows:
            self.create()
        elif self._begins_with(contents):
            with self._open_file() as file:
                self._rewrite(file.header, itertools.islice(file.rows, contents.num_rows))
        else:
            self._report_edit(frames)
            with self._open_file() as file:
                self._rewrite(file.header, _rows_up_to(file.rows, frames))

    def _begins_with(self, contents: TableContents) -> bool:
        num_rows = 0
        checksum = 0
        with self._open_file() as file:
            for cells in itertools.islice(file.rows, contents.num_rows):
                num_rows += 1
                checksum = _extend_checksum(checksum, cells)
        return num_rows == contents.num_rows and contents.checksum in (None, checksum)

    def _report_edit(self, frames: int) -> None:
        problem = "is missing"
        if self._path.exists():
            backup = self._path.with_suffix(f".edited-{frames}.csv")
            shutil.copy(self._path, backup)
            problem = f"was edited after the checkpoint. It is kept as {backup.name}"
        warnings.warn(f"{self._path} {problem}, and training goes on with the rows that are left", stacklevel=1)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows. A name that no row has had before becomes a new column."""
        if not rows:
            return
        named_cells = [_to_named_cells(row) for row in mask([dict(row) for row in rows])]
        names = dict.fromkeys(itertools.chain.from_iterable(named_cells))
        new_columns = [name for name in names if name not in self._columns]

        is_missing = not self._path.exists()
        if is_missing:
            warnings.warn(f"{self._path} was deleted, and begins again from here", stacklevel=1)
        if new_columns or is_missing:
            self._columns += new_columns
            with self._open_file() as file:
                self._rewrite(file.header, file.rows)

        lines = []
        for row in named_cells:
            cells = [row.get(name, "") for name in self._columns]
            self._count_row(cells)
            lines.append(_to_line(cells))
        with self._path.open("ab") as output:
            output.write(b"".join(lines))
        self.num_appended += len(rows)

    def sync(self) -> TableContents:
        """Put the rows on disk, before a checkpoint counts them."""
        if self._path.exists():
            with self._path.open("ab") as output:
                os.fsync(output.fileno())
        return TableContents(self._num_rows_in_file, self._checksum)

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[_OpenFile]:
        """A file that is missing, or that does not begin with our first column, counts as empty."""
        with _reading(self._path) as rows:
            header = next(rows, [])
            if header[:1] == self._columns[:1]:
                yield _OpenFile(header, rows)
            else:
                yield _OpenFile([], iter([]))

    def _rewrite(self, header: Cells, rows: Iterable[Cells]) -> None:
        """Write rows of the old file again, under its header and any of our columns that it lacks."""
        self._columns = header + [name for name in self._columns if name not in header]
        self._write_file(rows)

    def _write_file(self, rows: Iterable[Cells]) -> None:
        """The rows are taken one at a time, since a file may be larger than the memory."""
        self._num_rows_in_file = 0
        self._checksum = 0
        with atomic_write(self._path) as output:
            output.write(_to_line(self._columns))
            for cells in rows:
                padded = cells + [""] * (len(self._columns) - len(cells))
                self._count_row(padded)
                output.write(_to_line(padded))

    def _count_row(self, cells: Cells) -> None:
        self._num_rows_in_file += 1
        self._checksum = _extend_checksum(self._checksum, cells)


def count_rows(path: Path) -> int:
    """How many rows follow the header. A missing file has none."""
    with _reading(path) as rows:
        next(rows, None)
        return sum(1 for _ in rows)


def read_columns(path: Path) -> Columns:
    """A column of numbers has NaN for an empty cell. A column that holds any text is all text."""
    with _reading(path) as reader:
        header = next(reader, [])
        rows = [cells for cells in reader if len(cells) == len(header)]  # A running job may be in mid-row.
    return {name: _to_array([cells[index] for cells in rows]) for index, name in enumerate(header)}


def _to_array(cells: Cells) -> NDArray[Any]:
    with contextlib.suppress(ValueError, OverflowError):
        return np.array([int(cell) for cell in cells], np.int64)
    with contextlib.suppress(ValueError):
        return np.array([float(_NUMBERS_FOR_WORDS.get(cell, cell)) for cell in cells])
    return np.array(cells)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Iterator[Cells]]:
    """Read a file that a spreadsheet may have saved again. A missing one gives no rows."""
    if not path.exists():
        yield iter([])
        return
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield csv.reader(file)
    finally:
        csv.field_size_limit(previous_limit)


def _rows_up_to(rows: Iterable[Cells], frames: int) -> Iterator[Cells]:
    for cells in rows:
        frames_cell = cells[0] if cells else ""
        if frames_cell.isdecimal() and int(frames_cell) <= frames:
            yield cells


def _to_named_cells(row: Mapping[str, Any]) -> dict[str, str]:
    return {_to_cell(name): _to_cell(value) for name, value in row.items()}


def _to_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.9g}"
    if not isinstance(value, str):
        return str(value)
    return spreadsheet_text(value)


def _to_line(cells: Cells) -> bytes:
    # The writer keeps its own "\r\n" ending, since it quotes only the characters of the ending that it would write.
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"


def _extend_checksum(checksum: int, cells: Cells) -> int:
    """The result stays the same when empty columns are added, or the file is saved with other line ends."""
    text = "\0".join(cells).rstrip("\0")
    return zlib.crc32(text.encode(), checksum)
