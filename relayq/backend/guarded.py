"""A quantized module that takes its fallback for inputs far beyond the calibrated range."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from relayq.backend import Runnable, compile_function
from relayq.backend.snapshots import source_of
from relayq.errors import PerformanceWarning, warn
from relayq.ir import Array, Function, IRModule, const
from relayq.ir.function import FALLBACK, STATE
from relayq.ir.language import language_of
from relayq.passes.batching import find_batch
from relayq.passes.quantization.bounds import Bounds, bounds_of, with_range_check
from relayq.runtime.executor import StepTime
from relayq.runtime.growing import Growing


def compile_module(mod: IRModule, target: str, threads: int | None) -> Runnable:
    """`generate` has a program of its own, and two would each hold the packed weights."""
    return (_Deferred if language_of(mod) else _compiled)(mod, target, threads)


def _compiled(mod: IRModule, target: str, threads: int | None) -> Runnable:
    # A stream's program is planned when it first runs, which takes the compiler.
    source = None if STATE in mod.attrs else source_of(mod.main, *bounds_of(mod))
    if bounds_of(mod):
        return _Guarded(mod, target, threads, source)
    return compile_function(mod.main, target, threads, source)


def warn_of_range(bounds: Sequence[Bounds], broken: Array) -> None:
    warn(
        f"the input {bounds[broken.max() - 1].input!a} is far beyond the range that "
        "the model was calibrated on, so it takes a slower path, in float; check its "
        "preprocessing, or calibrate on data like it",
        PerformanceWarning,
    )


class _Deferred:
    """Compiled by its first call."""

    is_native = False  # which is not known yet

    def __init__(self, mod: IRModule, target: str, threads: int | None) -> None:
        compile_function(Function([], const(0)), target, threads)  # which checks those two
        self._compiled = functools.cache(lambda: _compiled(mod, target, threads))

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        return self._compiled()(arrays, times=times)


class _Guarded:
    """The test is part of the integer program, so an ordinary call is still one native call."""

    def __init__(self, mod: IRModule, target: str, threads: int | None, source: Hashable) -> None:
        self._bounds, self._options = bounds_of(mod), (target, threads)
        checked = with_range_check(mod.main, self._bounds)
        self._run = compile_function(checked, target, threads, source)
        self._function: Function = mod.attrs[FALLBACK]
        self._fallback: tuple[Runnable, bool] | None = None
        self.is_native = getattr(self._run, "is_native", True)

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        outputs = self._run(arrays, times=times)
        broken = outputs.pop(0)
        if not np.count_nonzero(broken):
            return outputs
        warn_of_range(self._bounds, broken)
        if self._fallback is None:  # threads that race here make equal ones, and none waits
            run = compile_function(self._function, *self._options)
            self._fallback = run, find_batch(self._function).leads_outputs
        run, has_rows = self._fallback
        # A cache that was extended in place holds the integer results now.
        results = run([np.asarray(x) if isinstance(x, Growing) else x for x in arrays], times=times)
        ordinary = broken.ravel() == 0
        if has_rows and ordinary.any():  # a sample's result does not depend on its batch
            for result, output in zip(results, outputs, strict=True):
                result[ordinary] = np.asarray(output)[ordinary]
        return results
