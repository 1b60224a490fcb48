"""Files that people type: lines, JSON and labels."""

from __future__ import annotations

import json
import re
from typing import Any

from relayq.errors import Error
from relayq.host.files import PathLike, as_path, quoted, read_text

_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
# Joined files leave byte-order marks inside, DOS ends with Ctrl-Z, and web pages add zero widths.
_BLANK_ENDS = re.compile(r"^[\s\ufeff\u200b\x1a]+|(?<![\s\ufeff\u200b\x1a])[\s\ufeff\u200b\x1a]+$")


def numbered_lines(path: PathLike, what: str) -> list[tuple[int, str]]:
    """The lines that hold something, trimmed. A spreadsheet writes an empty row as `,,`."""
    lines = (_BLANK_ENDS.sub("", line) for line in read_text(path, what).split("\n"))
    return [(n, line) for n, line in enumerate(lines, 1) if not re.fullmatch(r"|[,;]{2,}", line)]


def unquoted(text: str) -> str:
    if len(text) < 2 or text[0] + text[-1] not in _QUOTES:
        return text
    inner, mark = text[1:-1], text[-1]
    return text if mark == '"' and mark in inner.replace('""', "") else inner.replace('""', '"')


def read_labels(path: PathLike) -> list[str]:
    """The names of a model's classes, in order.

    A text file has one a line. A `.json` file has a list, an object whose keys are the indices,
    or such an object under "id2label".
    """
    if as_path(path).suffix.lower() == ".json":
        labels = _json_labels(path)
    else:
        labels = [unquoted(line) for _, line in numbered_lines(path, "the labels file")]
    if not labels:
        raise Error(f"the labels file {quoted(path)} is empty")
    return labels


def read_json(path: PathLike, what: str) -> Any:
    try:
        return json.loads(read_text(path, what))
    except (ValueError, RecursionError) as problem:
        raise Error(f"{what} {quoted(path)} is not valid JSON: {problem}") from None


def _json_labels(path: PathLike) -> list[str]:
    where, labels = f"the labels file {quoted(path)}", read_json(path, "the labels file")
    if isinstance(labels, dict):
        labels = labels.get("id2label", labels)
    if isinstance(labels, dict):
        labels = [labels.get(str(index)) for index in range(len(labels))]
    if isinstance(labels, list):
        # Keras gives each class as [identifier, name].
        labels = [entry[-1] if isinstance(entry, list) and entry else entry for entry in labels]
        if all(isinstance(label, str | int) for label in labels):
            return list(map(str, labels))
    raise Error(f'{where} must hold a list of names, or an object with the keys "0", "1", ...')
