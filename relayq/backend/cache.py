"""Compiled kernels and built programs on disk, so that each is made once on a machine.

A file holds its entry, then the SHA-256 of its name and that entry; weights have their checksum in
their name. A cache that is damaged, full or read-only costs time and nothing else.
"""

import contextlib
import hashlib
import io
import mmap
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from relayq.errors import Error
from relayq.host import system
from relayq.ir import Array
from relayq.runtime.program import aligned_bytes

DEFAULT_LIMIT_MB = 128
# A mapping holds a file open, and a process may have thousands of small models.
LEAST_MAPPED_BYTES = 1 << 20
# Held around Numba and LLVM, whose own locks would not survive `fork`.
COMPILING = system.lock_that_delays_fork()

_WEIGHTS = ".weights"
# A kernel is small and slow to make, so weights never take all the room.
_WEIGHTS_SHARE = 0.875
_DIGEST_BYTES = hashlib.sha256().digest_size
# The folder may be one of the user's own, so nothing else in it is counted or deleted.
_OUR_FILE = re.compile(r"relayq_\w+_[0-9a-f]{32}\.\w+(\.weights)?(\.\w+\.partial)?")


def entry_name(kind: str, *dependencies: object) -> str:
    """A symbol, and the stem of a file, that changes with any of the dependencies."""
    digest = hashlib.sha256(repr(dependencies).encode()).hexdigest()
    return f"relayq_{kind}_{digest[:32]}"


def stored(name: str, make: Callable[[], bytes]) -> bytes:
    if entry := read(name):
        return entry
    with COMPILING:
        entry = make()
    write(name, entry)
    return entry


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError), _opened(name) as stream:
        contents = stream.read()
        entry, digest = contents[:-_DIGEST_BYTES], contents[-_DIGEST_BYTES:]
        if _digest(name, entry) == digest:
            return entry
    return None


def write(name: str, entry: bytes) -> None:
    _write(name, [entry, _digest(name, entry)])


def read_weights(name: str) -> Array | None:
    """Large ones are mapped, and so shared. Files here are replaced, and never changed."""
    with contextlib.suppress(OSError, ValueError), _opened(name) as stream:
        if (size := os.fstat(stream.fileno()).st_size) < LEAST_MAPPED_BYTES:
            stream.readinto((weights := aligned_bytes(size)).data)
        else:
            weights = np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), "u1")
        if name.endswith(_weights_suffix([weights.data])):
            return weights
    return None


def write_weights(stem: str, parts: Sequence[memoryview]) -> str | None:
    """The name of a file with these bytes, unless there is no room for it."""
    if sum(part.nbytes for part in parts) > _WEIGHTS_SHARE * _limit_bytes():
        return None
    name = stem + _weights_suffix(parts)
    return name if read_weights(name) is not None or _write(name, parts) else None


def _weights_suffix(parts: Sequence[memoryview]) -> str:
    """A CRC finds damage in half the time of a hash."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return f".{sum(part.nbytes for part in parts)}_{checksum:08x}{_WEIGHTS}"


def _limit_bytes() -> float:
    text = os.environ.get("RELAYQ_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise Error(f"RELAYQ_CACHE_MB must be a number of megabytes, not {text!r}")
    return float(text) * 2**20


def _digest(name: str, entry: bytes) -> bytes:
    return hashlib.sha256(name.encode() + entry).digest()


@contextlib.contextmanager
def _opened(name: str) -> Iterator[io.BufferedReader]:
    _limit_bytes()  # a bad setting is an error whatever the cache holds
    with open(path := system.cache_folder() / name, "rb") as stream:
        if not _is_trusted(os.fstat(stream.fileno())):
            raise PermissionError
        with contextlib.suppress(OSError):
            os.utime(path)  # its time is that of its last use
        yield stream


def _is_trusted(file: os.stat_result) -> bool:
    """The process runs what it holds, and anyone can compute a checksum."""
    if sys.platform == "win32":  # a user's folders are private there, and have no such modes
        return True
    return file.st_uid in (0, os.geteuid()) and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _write(name: str, parts: Iterable[bytes | memoryview]) -> bool:
    """Whether it could."""
    folder, limit = system.cache_folder(), _limit_bytes()
    partial = folder / f"{name}.{os.urandom(8).hex()}.partial"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as stream:
            stream.writelines(parts)
        os.replace(partial, folder / name)
        if name.endswith(_WEIGHTS):
            weights = (file for file in _files(folder) if file[-1].endswith(_WEIGHTS))
            _trim(weights, _WEIGHTS_SHARE * limit)
        _trim(_files(folder), limit)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return True


def _trim(files: Iterable[tuple[int, int, str]], limit: float) -> None:
    """Keep those that were used last."""
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if total + size <= limit:
            total += size
        else:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _files(folder: Path) -> Iterator[tuple[int, int, str]]:
    for entry in list(os.scandir(folder)):
        if _OUR_FILE.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process has just deleted it
                yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path
