"""Measuring a call in a process of its own, with a warm kernel cache."""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def call(function: Callable[..., T], *args: Any) -> T:
    """A call that had to compile kernels is made once more."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        result, compiled = processes.submit(_watched, function, *args).result()
        return processes.submit(function, *args).result() if compiled else result


def _watched(function: Callable[..., T], *args: Any) -> tuple[T, bool]:
    return function(*args), "numba" in sys.modules


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
