"""The files that a command may write: never its own input, or another program's file."""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from relayq.errors import Error
from relayq.host.files import PathLike, as_path, open_input, quoted
from relayq.ir import Array

SIGNATURE = "Written by relayq"
# A .npy file has no room for a name, but its header may end in any number of spaces. NumPy
# writes under 90, and a multiple of 64 more keeps the data aligned.
_NPY_SPACES = b" " * 128
_HEAD_BYTES = 4096
_OUR_HEADS = re.compile(
    b"|".join(
        [
            rb"\x89RELAYQ\n",
            rb"\x08.\x12\x06relayq",  # ONNX: the IR version, then the producer
            rb"\x93NUMPY.*?\} *" + _NPY_SPACES + rb"\n",
            rb"(?:#[^\n]*\n)*format: relayq-profile\r?\n",
            rb"PK\x03\x04.{26}s(?:ample 0 0 0|ums \d+ \d+)\.npy",  # a profile's samples
            rb"(?:#|digraph model \{  //) " + SIGNATURE.encode(),
            rb'<!DOCTYPE html>.*?<meta name="generator" content="relayq">',
        ]
    ),
    re.DOTALL,
)


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Find a mistake in the names of the outputs before the work, not after it."""
    read, taken = [path for path in inputs if path is not None], set()
    for path in (as_path(path) for path in outputs if path is not None):
        if os.path.isdir(path):
            raise Error(f"cannot write {quoted(path)}: it is a folder; name a file in it")
        if not os.path.isdir(path.parent):
            raise Error(f"cannot write {quoted(path)}: there is no folder {quoted(path.parent)}")
        if os.path.realpath(path) in taken:
            raise Error(f"{quoted(path)} is another output too; choose another name")
        taken.add(os.path.realpath(path))
        if not os.path.isfile(path):
            continue
        if any(os.path.exists(other) and os.path.samefile(path, other) for other in read):
            raise Error(f"{quoted(path)} is an input of this command too; choose another name")
        if not _is_replaceable(path):
            raise Error(
                f"{quoted(path)} exists, and relayq did not write it; choose another name, or "
                "remove it first"
            )


def npy_header(array: Array) -> bytes:
    """NumPy's header for the array, with the spaces that show it to be ours."""
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(array))
    magic, text = stream.getvalue()[:8], stream.getvalue()[10:-1] + _NPY_SPACES + b"\n"
    return magic + len(text).to_bytes(2, "little") + text


def _is_replaceable(path: Path) -> bool:
    with open_input(path, "the existing file") as stream:
        head = stream.read(_HEAD_BYTES)
        if not head or _OUR_HEADS.match(head):  # `mktemp` leaves an empty file to write to
            return True
        try:
            return zipfile.ZipFile(stream).comment == SIGNATURE.encode()
        except zipfile.BadZipFile:
            return False
