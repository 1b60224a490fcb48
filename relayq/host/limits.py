"""The cores and the memory that this process may use, on a machine or in a container."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from relayq.errors import Error
from relayq.host import system, windows

_THIS_PROCESS = Path("/proc/self")
# The files that hold a controller's limit, by the kind of the cgroup file system.
_LIMIT_FILES = {
    "cpu": {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]},
    "memory": {"cgroup2": ["memory.max"], "cgroup": ["memory.limit_in_bytes"]},
}


def usable_cores(process: Path = _THIS_PROCESS) -> int:
    """The least of its affinity and the quotas of its control groups or its job object."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quotas = (math.ceil(quota / period) for quota, period in _limits(process, "cpu") if quota > 0)
    return min([cores, *(windows.core_limits() if system.IS_WINDOWS else quotas)])


@functools.cache  # it is asked for each tensor
def usable_memory(process: Path = _THIS_PROCESS) -> float:
    """The least of the machine's bytes and the limits of its control groups or its job object."""
    if system.IS_WINDOWS:
        return min(windows.memory_limits(), default=math.inf)
    sizes: list[float] = [size for (size,) in _limits(process, "memory")]
    with contextlib.suppress(ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # A system that does not say raises MemoryError in time.
    return min((size for size in sizes if size > 0), default=math.inf)


def require_memory(size: int, what: str) -> None:
    """Refuse early what would otherwise end with the system killing the process."""
    if size > (limit := usable_memory() / 2):
        raise Error(
            f"{what} needs {size // 2**20:,} MiB; the limit is half of the memory, "
            f"{int(limit) // 2**20:,} MiB"
        )


def _limits(process: Path, controller: str) -> Iterator[list[int]]:
    """The numbers that its control group, and each around that, sets for a controller."""
    with contextlib.suppress(OSError, ValueError):  # a system with no control groups
        for folder, kind in _control_groups(process, controller):
            with contextlib.suppress(OSError, ValueError):  # no limit, or one of "max"
                texts = ((folder / file).read_text() for file in _LIMIT_FILES[controller][kind])
                yield [int(word) for text in texts for word in text.split()]


def _control_groups(process: Path, controller: str) -> Iterator[tuple[Path, str]]:
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        if kind in groups:
            root, folder = map(_unescaped, mount.split()[3:5])
            # A container sees only its own part of the tree, and may not know its place in that.
            is_inside = groups[kind].is_relative_to(root)
            inner = groups[kind].relative_to(root) if is_inside else PurePosixPath()
            for group in (inner, *inner.parents):
                yield Path(folder, group), kind


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
