"""Large weights that leave memory once a kernel has packed them, and come back if they are read.

They lie in a file of the process's own, which has no name, so nobody can change it. Where there
is no room for one, they stay in memory.
"""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np

from relayq.host import system
from relayq.ir import Array
from relayq.runtime.program import round_up

LEAST_BYTES = 64 << 20
_LET_GO = getattr(mmap, "MADV_DONTNEED", None)


class _Pages(mmap.mmap):
    """Read-only, so that to let its pages go loses nothing."""


def mapped(nbytes: int, write: Callable[[IO[bytes]], object]) -> mmap.mmap | None:
    """What `write` writes, which is about so many bytes. None if that is better kept in memory."""
    if nbytes >= LEAST_BYTES and _LET_GO is not None:
        with contextlib.suppress(OSError):
            # The usual folder for temporary files is often in memory.
            (folder := system.cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                write(file)
                file.flush()
                return _Pages(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def paged(makers: Sequence[Callable[[], Array]], like: Sequence[Array]) -> list[Array]:
    """What each maker gives, which has the type of one array of `like`. One is held at a time."""
    sizes = [round_up(array.nbytes) for array in like]
    parts = (make().tobytes().ljust(size, b"\0") for make, size in zip(makers, sizes, strict=True))
    pages = mapped(sum(sizes), lambda file: file.writelines(parts))
    if pages is None:
        return [make() for make in makers]
    places = zip(like, np.cumsum([0, *sizes]).tolist(), strict=False)
    return [np.frombuffer(pages, x.dtype, x.size, at).reshape(x.shape) for x, at in places]


def release(array: Array) -> None:
    """Let go of all the pages of the file that the array lies in, if it lies in one."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, _Pages) and _LET_GO is not None:
        owner.madvise(_LET_GO)
