"""A large batch, a few samples at a time, so that its tensors stay in cache."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.backend.runnable import Runnable
from relayq.ir import Array, TensorType
from relayq.ir.lazy import cached_property
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import Size, Values, evaluate
from relayq.runtime.growing import Growing
from relayq.runtime.shapes import KnownSizes, bind_sizes

# What one step of a part may read and write, for each thread.
PART_BYTES = 4 << 20
# Every part reads all the weights again, so parts grow with them.
_WEIGHT_SHARE = 12


class Footprint(NamedTuple):
    inputs: Sequence[TensorType]
    step_bytes: Size  # the most that a step reads and writes, apart from weights
    weight_bytes: int


class InParts:
    """`measure` gives None unless dividing a batch is proved to change no result."""

    is_native = True
    _most_whole = 0  # the elements of the largest input that needed no parts

    def __init__(
        self, run: Runnable, measure: Callable[[], Footprint | None], threads: int
    ) -> None:
        self._run, self._measure, self._threads = run, measure, threads

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        batch = arrays[0].shape[0] if arrays and arrays[0].ndim else 1
        is_whole = batch < 2 or Growing in map(type, arrays)
        if is_whole or (share := self._share(arrays)) >= batch:
            return self._run(arrays, times=times)
        outputs: list[Array] = []
        runs: list[list[StepTime]] = []
        for first in range(0, batch, share):
            part = slice(first, first + share)
            runs += [[]] * (times is not None)
            results = self._run([x[part] for x in arrays], times=runs[-1] if runs else None)
            outputs = outputs or [np.empty((batch, *y.shape[1:]), y.dtype) for y in results]
            for output, result in zip(outputs, results, strict=True):
                output[part] = result
        if times is not None:
            times += _added(runs)
        return outputs

    @cached_property
    def _footprint(self) -> Footprint | None:
        return self._measure()

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": self._run, "_threads": self._threads, "_footprint": self._footprint}

    def _share(self, arrays: Sequence[Array]) -> int:
        """The samples in each part."""
        elements = sum(x.size for x in arrays)
        if elements <= self._most_whole or self._footprint is None:
            return len(arrays[0])
        inputs, most, weights = self._footprint
        budget = max(PART_BYTES * self._threads, weights // _WEIGHT_SHARE)
        sizes: KnownSizes = {}
        bind_sizes(inputs, arrays, sizes)
        largest = int(evaluate(most, Values(sizes, default=0)))
        parts = max(-(-largest // budget), 1)
        self._most_whole = elements if parts == 1 else self._most_whole
        return -(-len(arrays[0]) // parts)


def _added(runs: Sequence[Sequence[StepTime]]) -> list[StepTime]:
    """One row for each step, over all the parts."""
    rows: dict[tuple[str, str, int], StepTime] = {}
    for run in runs:
        seen: collections.Counter[tuple[str, str]] = collections.Counter()
        for name, kernel, seconds, macs in run:
            seen[name, kernel] += 1
            key = (name, kernel, seen[name, kernel])
            before = rows.get(key, StepTime(name, kernel, 0, 0))
            rows[key] = StepTime(name, kernel, before.seconds + seconds, before.macs + macs)
    return list(rows.values())
