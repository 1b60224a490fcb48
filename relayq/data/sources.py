"""From a folder, a glob or a list file to the files that it stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from relayq.data.lists import read_list
from relayq.errors import Error
from relayq.host.files import PathLike, as_path, quoted

PICTURE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
ARRAY_SUFFIXES = (".npy", ".npz")
_SUFFIXES = PICTURE_SUFFIXES + ARRAY_SUFFIXES
_UNREADABLE_PICTURES = (".heic", ".heif")
_KNOWN = _SUFFIXES + _UNREADABLE_PICTURES


def find_files(source: PathLike) -> list[Path]:
    """The pictures and arrays of a folder or a glob, sorted, or those of a list file, in order."""
    path = Path(os.path.expanduser(as_path(source)))
    if os.path.isdir(path):
        return _data_among(list(_walk(path)), f"the folder {quoted(path)}")
    if os.path.exists(path):
        return [path] if _suffix(path) in _KNOWN else read_list(path, _KNOWN)
    if not re.search(r"[*?[]", str(path)):
        raise Error(f"there is no file or folder {quoted(path)}")
    matches = map(Path, glob.glob(_any_case_suffix(path), recursive=True))
    found = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    return _data_among(list(found), f"the pattern {quoted(path)}")


def is_array_file(path: Path) -> bool:
    return _suffix(path) in ARRAY_SUFFIXES


def _suffix(path: Path) -> str:
    return path.suffix.lower()


def _any_case_suffix(pattern: Path) -> str:
    """So that `*.jpg` finds a camera's `.JPG` too."""
    suffix = _suffix(pattern) if _suffix(pattern) in _SUFFIXES else ""
    either = "".join(f"[{letter}{letter.upper()}]" for letter in suffix)
    return str(pattern)[: len(str(pattern)) - len(suffix)] + either


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(top: Path) -> Iterator[Path]:
    def refuse(problem: OSError) -> None:
        raise Error(f"cannot read the folder {quoted(problem.filename)}: {problem.strerror}")

    visited = set()
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        yield from (Path(folder, name) for name in names if not _is_hidden(name))


def _data_among(files: list[Path], where: str) -> list[Path]:
    # A picture that cannot be read gets its error later: leaving it out would hide it.
    found = sorted(file for file in files if _suffix(file) in _KNOWN)
    if not found:
        raise Error(f"{where} has no pictures and no .npy or .npz files")
    kinds = {is_array_file(file): file for file in found}
    if len(kinds) > 1:
        raise Error(
            f"{where} has both pictures and arrays, such as {quoted(kinds[False])} and "
            f"{quoted(kinds[True])}; choose with a pattern, such as '*{kinds[False].suffix}'"
        )
    return found
