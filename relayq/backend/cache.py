"""Compiled kernels on disk, so that each is compiled once on a machine.

A file holds an object, then the SHA-256 of its name and that object. A cache that is damaged,
full or read-only costs a compilation and nothing else.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite

from relayq.errors import Error
from relayq.kernels import common, cpu
from relayq.runtime import system

DEFAULT_LIMIT_MB = 128
# Held around Numba, LLVM and late imports, whose own locks would not survive `fork`.
COMPILING = system.lock_that_delays_fork()

_DIGEST_BYTES = hashlib.sha256().digest_size
# The folder may be one of the user's own, so nothing else in it is counted or deleted.
_OUR_FILE = re.compile(r"relayq_\w+_[0-9a-f]{32}\.\w+(\.\w+\.partial)?")


def entry_name(code: object, *dependencies: object) -> str:
    """A symbol, and the stem of a file, that changes with any of the dependencies."""
    digest = hashlib.sha256(repr(dependencies).encode()).hexdigest()
    return f"relayq_{type(code).__name__}_{digest[:32]}"


def generator_sources() -> list[Path]:
    """Every file that has a say in the machine code, with the one that holds Numba's version."""
    package = Path(__file__).parents[1]
    folders = (package / "ir", package / "ops", Path(common.__path__[0]), Path(cpu.__path__[0]))
    files = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    files += (
        package / "runtime" / f"{name}.py" for name in ("abi", "expressions", "program", "views")
    )
    if (numba := importlib.util.find_spec("numba")) and numba.origin:
        files += Path(numba.origin).parent.glob("_version.py")
    return [*files, package / "backend" / "compiler.py"]


@functools.cache
def generator_digest() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.platform} {platform.machine()}".encode())
    for path in generator_sources():
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken now: after an upgrade beneath a running process, the files are no longer what it runs.
generator_digest()


def stored(name: str, make: Callable[[], bytes]) -> bytes:
    path, limit = system.cache_folder() / name, _limit_bytes()
    if image := _read(path):
        return image
    with COMPILING:
        image = make()
    with contextlib.suppress(OSError):
        _write(path, image)
        _trim(path.parent, limit)
    return image


def _limit_bytes() -> float:
    text = os.environ.get("RELAYQ_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise Error(f"RELAYQ_CACHE_MB must be a number of megabytes, not {text!r}")
    return float(text) * 2**20


def _digest(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as stream:
            if not _is_trusted(os.fstat(stream.fileno())):
                return None
            contents = stream.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # its time is that of its last use
    image, digest = contents[:-_DIGEST_BYTES], contents[-_DIGEST_BYTES:]
    return image if _digest(path, image) == digest else None


def _is_trusted(file: os.stat_result) -> bool:
    """The process runs what it holds, and anyone can compute a checksum."""
    if sys.platform == "win32":  # a user's folders are private there, and have no such modes
        return True
    return file.st_uid in (0, os.geteuid()) and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _write(path: Path, image: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as stream:
            stream.write(image + _digest(path, image))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _trim(folder: Path, limit: float) -> None:
    """Keep the files that were used last."""
    total = 0
    for _, size, path in sorted(_files(folder), reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _files(folder: Path) -> Iterator[tuple[int, int, str]]:
    for entry in list(os.scandir(folder)):
        if _OUR_FILE.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process has just deleted it
                yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path
