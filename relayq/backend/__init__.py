"""From a function to something that runs: lowering, kernel choice, schedules and memory."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from relayq.backend.batches import CompiledInParts
from relayq.backend.checked import Checked
from relayq.backend.compiled import Compiled, lower
from relayq.backend.cpu import Cpu
from relayq.backend.targets import CUDA, REFERENCE, instruction_set
from relayq.ir import Array, Function
from relayq.ops import interpret
from relayq.runtime.abi import MAX_THREADS
from relayq.runtime.executor import INTERPRETER, StepTime
from relayq.runtime.limits import thread_count, usable_cores

__all__ = ["CUDA", "REFERENCE", "Runnable", "compile_function"]


class Runnable(Protocol):
    """Gives fresh output arrays for input arrays. `times` collects the time of each step."""

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]: ...


def compile_function(
    function: Function, target: str = "cpu", threads: int | None = None
) -> Runnable:
    threads = min(usable_cores(), MAX_THREADS) if threads is None else thread_count(threads)
    if target == CUDA:
        from relayq.backend.cuda import Cuda, find_gpu  # noqa: PLC0415 - only if it is asked for

        gpu = Cuda(find_gpu())
        return Compiled(lower(function, gpu), gpu)
    if target != REFERENCE:
        cpu = Cpu(instruction_set(target), threads)
        lowered, in_parts = lower(function, cpu), functools.partial(CompiledInParts, device=cpu)
        return Checked(lowered, in_parts) if lowered.conditions else in_parts(lowered)

    def run(arrays: Sequence[Array], *, times: list[StepTime] | None = None) -> list[Array]:
        start = time.perf_counter()
        outputs = [output.copy() for output in interpret(function, list(map(np.asarray, arrays)))]
        if times is not None:
            times.append(StepTime("main", INTERPRETER, time.perf_counter() - start, 0))
        return outputs

    return run
