"""Writing a bundle's files into a folder that may hold the user's own."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from relayq.errors import Error
from relayq.host.files import atomic_write, quoted, read_bytes

# The files that users start their own from, and how each ends a line of comment.
EXAMPLES = {"Makefile": "# {}\n"}
EXAMPLES |= dict.fromkeys(("main.c", "board.c", "board.ld", "main.mjs"), "/* {} */\n")
_OUR_HEADER = re.compile(rb"/\* \S+: a model compiled by relayq ")


def write_bundle(folder: Path, name: str, files: Mapping[str, bytes]) -> tuple[str, ...]:
    """Gives the example files that are the user's, and so were left as they are.

    Nothing is replaced until all is written, so a full disk leaves no mix of two builds.
    """
    kept = tuple(file for file in EXAMPLES if file in files and _is_the_users(folder / file))
    if not _OUR_HEADER.match(_contents(folder / f"{name}.h")):
        for file in (file for file in files if file not in EXAMPLES and _contents(folder / file)):
            raise Error(
                f"{quoted(folder / file)} exists, and is no part of a bundle that relayq wrote; "
                "choose another name or folder"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise Error(f"cannot make the folder {quoted(folder)}: {problem.strerror}") from None
    with contextlib.ExitStack() as writes:
        for file, data in files.items():
            if file not in kept:
                stream = writes.enter_context(atomic_write(folder / file))
                stream.write(_sealed(file, data) if file in EXAMPLES else data)
                stream.flush()
    return kept


def _sealed(file: str, text: bytes) -> bytes:
    digest = hashlib.sha256(text).hexdigest()[:16]
    note = f"relayq replaces this file until you change it (checksum {digest})."
    return EXAMPLES[file].format(note).encode() + text


def _is_the_users(path: Path) -> bool:
    text = _contents(path).replace(b"\r\n", b"\n")
    return bool(text) and text != _sealed(path.name, text.partition(b"\n")[2])


def _contents(path: Path) -> bytes:
    return read_bytes(path, "the existing file") if path.is_file() else b""
