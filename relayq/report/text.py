"""Names, scales and tables as text that is safe to show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from relayq.ir import Array

# Spaces, and the joiners of emoji and of Persian, which Python counts as unprintable.
_HARMLESS = "\xa0\u2009\u202f\u3000\u200c\u200d"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def scale_text(scale: Array | float) -> str:
    """One scale, or the range of a scale for each channel."""
    values = np.asarray(scale)
    if values.size == 1:
        return f"{values.item():.4g}"
    return f"{values.min():.4g} to {values.max():.4g}" if values.size else "none"


def footnotes(remarks: Iterable[Iterable[str]]) -> tuple[list[str | None], list[str]]:
    """The marks for each row's remarks, and each remark once, after its mark."""
    marks: dict[str, str] = {}
    cells = [
        "".join(marks.setdefault(text, f"[{len(marks) + 1}]") for text in row if text) or None
        for row in remarks
    ]
    return cells, [f"{mark} {text}" for text, mark in marks.items()]


def noted_table(
    heading: Sequence[str], rows: Sequence[Sequence[object]], remarks: Iterable[Iterable[str]]
) -> str:
    marks, notes = footnotes(remarks)
    marked = [(*row, mark) for row, mark in zip(rows, marks, strict=True)]
    return "\n".join([table((*heading, "reason"), marked), "", *map(printable, notes)]).rstrip()


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Whole numbers go to the right. None is an empty cell, and an empty column is left out."""

    def cell(value: object) -> str:
        if value is None:
            return ""
        return f"{value:,}" if type(value) is int else printable(str(value))

    columns = []
    for title, *values in zip(heading, *rows, strict=True):
        if all(value is None for value in values):
            continue
        cells = [title, *map(cell, values)]
        width = max(map(len, cells))
        numeric = any(type(value) is int for value in values)
        columns.append([text.rjust(width) if numeric else text.ljust(width) for text in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
