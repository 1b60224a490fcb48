"""From a function to something that runs: lowering, kernel choice, schedules and memory."""

from __future__ import annotations

import numbers
import time
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from relayq.backend.runnable import CUDA, REFERENCE, Runnable
from relayq.backend.snapshots import Snapshot
from relayq.errors import Error
from relayq.host.limits import usable_cores
from relayq.host.system import IMPORTING
from relayq.ir import Array, Function
from relayq.ops import interpret
from relayq.runtime.abi import MAX_THREADS
from relayq.runtime.executor import INTERPRETER, StepTime

__all__ = ["CUDA", "REFERENCE", "Runnable", "compile_function", "thread_count"]


def compile_function(
    function: Function,
    target: str = "cpu",
    threads: int | None = None,
    source: Hashable | None = None,
) -> Runnable:
    """A function whose `source` is known is built once on a machine: see `snapshots.py`."""
    threads = min(usable_cores(), MAX_THREADS) if threads is None else thread_count(threads)
    if target == REFERENCE:
        return _interpreted(function)
    snapshot = Snapshot.of(source, target, threads) if source and target != CUDA else None
    if snapshot and (restored := snapshot.restored()):
        return cast(Runnable, restored)
    with IMPORTING:
        from relayq.backend.building import build_function  # noqa: PLC0415 - it is slow to load
    return build_function(function, target, threads, snapshot)


def thread_count(threads: object) -> int:
    """The count that a user gave, checked."""
    if isinstance(threads, bool) or not (
        isinstance(threads, numbers.Integral) and 1 <= int(threads) <= MAX_THREADS
    ):
        raise Error(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def _interpreted(function: Function) -> Runnable:
    def run(arrays: Sequence[Array], *, times: list[StepTime] | None = None) -> list[Array]:
        start = time.perf_counter()
        outputs = [output.copy() for output in interpret(function, list(map(np.asarray, arrays)))]
        if times is not None:
            times.append(StepTime("main", INTERPRETER, time.perf_counter() - start, 0))
        return outputs

    return run
