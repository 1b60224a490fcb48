"""How many cores this process may keep busy."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The files that hold a quota and its period, by the kind of the cgroup file system.
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """The least of its affinity and the quotas of its control group and those around that."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a system with no control groups
        for folder, files in _control_groups(process):
            with contextlib.suppress(OSError, ValueError):  # no quota, or one of "max"
                words = (word for file in files for word in (folder / file).read_text().split())
                quota, period = map(int, words)
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def _control_groups(process: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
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
                yield Path(folder, group), _QUOTA_FILES[kind]


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
