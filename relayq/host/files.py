"""Reading and writing users' files. Every failure is an `Error` that names the file."""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from relayq.errors import Error
from relayq.host.limits import require_memory

PathLike: TypeAlias = str | os.PathLike[str]

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".relayq-{}.partial"
# A writer holds its file from just after it is made. On Windows it lets go just before the end.
_UNHELD_SECONDS = 60
_LFS_POINTER = b"version https://git-lfs"
# UTF-32's marks come first, because one of them starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a file, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise Error(f"{text!r} is not the path of a file")
    return Path(text)


def quoted(path: PathLike) -> str:
    return repr(os.fspath(path))


@contextlib.contextmanager
def open_input(path: PathLike, what: str) -> Iterator[BinaryIO]:
    """A file to read. `what` is its part in messages, such as "the model"."""
    try:
        with as_path(path).open("rb") as stream:
            if stream.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise Error(
                    f"{what} {quoted(path)} is a Git LFS pointer, not the file itself; "
                    "run `git lfs pull`"
                )
            yield stream
    except OSError as problem:
        raise Error(f"cannot read {what} {quoted(path)}: {problem.strerror or problem}") from None


def read_bytes(path: PathLike, what: str) -> bytes:
    with open_input(path, what) as stream:
        require_memory(os.fstat(stream.fileno()).st_size, f"{what} {quoted(path)}")
        return read_all(stream)


def read_all(stream: BinaryIO) -> bytes:
    """Without a size, `read` holds the contents twice. A pipe's is not known."""
    return stream.read(os.fstat(stream.fileno()).st_size) + stream.read()


def read_text(path: PathLike, what: str) -> str:
    """Text as any editor saves it, with "\\n" at the ends of its lines."""
    data = read_bytes(path, what)
    marked = (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark))
    encoding = next(marked, "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Error(f"{what} {quoted(path)} is not text in UTF-8; save it in that encoding")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def atomic_write(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose bytes replace `path` when the block ends well, and are dropped otherwise.

    Only its owner can read a `private` file.
    """
    target = as_path(path)
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as stream:
                yield stream
        else:
            with _replacement(Path(os.path.realpath(target)), private) as stream:
                yield stream
    except OSError as problem:
        raise Error(f"cannot write {quoted(path)}: {problem.strerror or problem}") from None


@contextlib.contextmanager
def _replacement(target: Path, private: bool) -> Iterator[BinaryIO]:
    partial = target.with_name(_PARTIAL.format(os.urandom(8).hex()))
    keeps_mode = target.exists() and not private
    mode = stat.S_IMODE(target.stat().st_mode) if keeps_mode else 0o600 if private else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if keeps_mode:
                with contextlib.suppress(OSError):  # its disk has no modes
                    partial.chmod(mode)
            with _held(stream):
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                stream.close()
                os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _remove_abandoned(target.parent)


@contextlib.contextmanager
def _held(stream: BinaryIO) -> Iterator[None]:
    """A lock that outlasts the stream, but not the process. Windows deletes no open file."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            stack.callback(os.close, handle := os.dup(stream.fileno()))
            with contextlib.suppress(OSError):  # its disk has no locks, so none is ever removed
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@functools.lru_cache(256)
def _remove_abandoned(folder: Path) -> None:
    """What a process was writing when it was killed. Once will do, since a folder may be large."""
    for partial in folder.glob(_PARTIAL.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError):  # it is held, or gone
            facts = partial.lstat()
            is_old = time.time() - facts.st_mtime > _UNHELD_SECONDS
            if sys.platform != "win32" and facts.st_size and stat.S_ISREG(facts.st_mode):
                with partial.open("rb") as stream:
                    fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    partial.unlink()
            elif is_old:
                partial.unlink()
