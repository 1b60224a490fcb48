"""List files: a picture or an array on each line, alone or in one column of a table."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from relayq.data.lines import numbered_lines, unquoted
from relayq.errors import Error
from relayq.host.files import quoted

_SEPARATORS = "\t;|,"


class _Layout(NamedTuple):
    separator: str | None  # None for a path that only a space parts from the rest
    column: int


def read_list(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """The first row that has a path settles the column, so no row is read in a way of its own."""
    reader = _Reader(path, suffixes)
    rows = [row for row in numbered_lines(path, "the list") if not re.match(r"#|[,;]$", row[1])]
    for start, (_, line) in enumerate(rows):
        if layout := reader.layout(line):
            return reader.files(rows[start:], layout)
    raise Error(f"{quoted(path)} is not a picture, a .npy or .npz file, or a list that names any")


class _Reader:
    def __init__(self, path: Path, suffixes: Sequence[str]) -> None:
        self._path, self._folders = path, (path.parent, Path())
        suffix = f"(?:{'|'.join(map(re.escape, suffixes))})"
        self._is_path = re.compile(rf"(?i){suffix}$").search
        self._end_of_path = re.compile(rf"(?i){suffix}['\"\u2019\u201d]?(?=\s|$)").finditer

    def layout(self, line: str) -> _Layout | None:
        """None for a heading."""
        name = self._cells(line, None)[0]
        if any(_found(name, folder) for folder in self._folders):
            return _Layout(None, 0)
        for separator in [*(each for each in _SEPARATORS if each in line), None]:
            for column, cell in enumerate(self._cells(line, separator)):
                if self._is_path(cell):
                    return _Layout(separator, column)
        return None

    def files(self, rows: Sequence[tuple[int, str]], layout: _Layout) -> list[Path]:
        names = [self._name(number, line, layout) for number, line in rows]
        found: list[Path | None] = []
        for folder in self._folders:
            here = [_found(name, folder) for name in names]
            if all(here):
                return list(filter(None, here))
            found = here if not found or here.count(None) < found.count(None) else found
        number, line = rows[found.index(None)]
        raise Error(
            f"line {number} of the list {quoted(self._path)} names no file: {line[:200]!r}; give "
            "one path a line, in one column, all from the list's folder or all from the current one"
        )

    def _name(self, number: int, line: str, layout: _Layout) -> str:
        cells = self._cells(line, layout.separator)
        paths = [cell for cell in cells if self._is_path(cell)]
        if len(paths) > 1:
            raise Error(
                f"line {number} of the list {quoted(self._path)} has several paths, "
                f"{paths[0][:200]!r} and {paths[1][:200]!r}; keep only the column for this input, "
                "and quote a path that only looks like two"
            )
        return cells[layout.column] if layout.column < len(cells) else ""

    def _cells(self, line: str, separator: str | None) -> list[str]:
        if separator is not None:
            short = [line[: csv.field_size_limit()]]
            cells = next(csv.reader(short, delimiter=separator, skipinitialspace=True))
        elif unquoted(line) != line and line[0] not in line[1:-1]:
            cells = [line]
        else:
            ends = [match.end() for match in self._end_of_path(line)]
            cells = [line[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
            cells[1:] = [cell for cell in cells[1:] if not cell.lstrip().startswith("#")]
        return [unquoted(cell.strip()) for cell in cells]


def _found(name: str, folder: Path) -> Path | None:
    """A list from another system may have backslashes, and compose its accents differently."""
    spellings = (
        unicodedata.normalize(form, slashed) if form else slashed
        for form in (None, "NFC", "NFD")
        for slashed in (name, name.replace("\\", "/"))
    )
    # Names on disk are UTF-8 even where the locale is not.
    native = (os.path.expanduser(os.fsdecode(spelling.encode())) for spelling in spellings)
    return next(filter(os.path.isfile, (folder / each for each in native)), None)
