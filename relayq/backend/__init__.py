"""From a function to something that runs: lowering, kernel choice, schedules and memory."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Protocol, cast

import numpy as np

from relayq.backend.snapshots import Snapshot
from relayq.ir import Array, Function
from relayq.ops import interpret
from relayq.runtime.abi import MAX_THREADS
from relayq.runtime.executor import INTERPRETER, StepTime
from relayq.runtime.limits import thread_count, usable_cores
from relayq.runtime.system import IMPORTING

__all__ = ["CUDA", "REFERENCE", "Runnable", "compile_function"]

CUDA, REFERENCE = "cuda", "reference"


class Runnable(Protocol):
    """Gives fresh output arrays for input arrays. `times` collects the time of each step."""

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]: ...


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


def _interpreted(function: Function) -> Runnable:
    def run(arrays: Sequence[Array], *, times: list[StepTime] | None = None) -> list[Array]:
        start = time.perf_counter()
        outputs = [output.copy() for output in interpret(function, list(map(np.asarray, arrays)))]
        if times is not None:
            times.append(StepTime("main", INTERPRETER, time.perf_counter() - start, 0))
        return outputs

    return run
