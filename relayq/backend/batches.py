"""A large batch, a few samples at a time, so that its tensors stay in cache."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

import numpy as np

from relayq.backend.compiled import Compiled
from relayq.ir import Array, Dim, Node, TensorType
from relayq.passes.batching import batch_symbol
from relayq.passes.lowering.fuse import varying_nodes
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import Size, Values, evaluate, maximum
from relayq.runtime.growing import Growing
from relayq.runtime.shapes import KnownSizes, bind_sizes

# What one step of a part may read and write, for each thread.
PART_BYTES = 4 << 20
# Every part reads all the weights again, so parts grow with them.
_WEIGHT_SHARE = 4


class CompiledInParts(Compiled):
    """Divides a batch only where that is proved to change no result."""

    def __call__(
        self,
        arrays: Sequence[Array],
        sizes: KnownSizes | None = None,
        times: list[StepTime] | None = None,
    ) -> list[Array]:
        batch = arrays[0].shape[0] if arrays and arrays[0].ndim else 1
        is_whole = batch < 2 or Growing in map(type, arrays) or not self._symbol
        if is_whole or (share := self._share(arrays)) >= batch:
            return super().__call__(arrays, sizes, times)
        outputs: list[Array] = []
        runs: list[list[StepTime]] = []
        for first in range(0, batch, share):
            part = slice(first, first + share)
            runs += [[]] * (times is not None)
            results = super().__call__([x[part] for x in arrays], sizes, runs[-1] if runs else None)
            outputs = outputs or [np.empty((batch, *y.shape[1:]), y.dtype) for y in results]
            for output, result in zip(outputs, results, strict=True):
                output[part] = result
        if times is not None:
            times += _added(runs)
        return outputs

    @functools.cached_property
    def _symbol(self) -> str | None:
        return batch_symbol(self._function) if self.is_native else None

    @functools.cached_property
    def _bytes(self) -> tuple[Size, int]:
        """The most that a step reads and writes, apart from weights; and what the weights take."""
        varying = varying_nodes(self._function)
        steps = {sum(_nbytes(x) for x in (y, *y.inputs) if x in varying) for y in varying}
        weights = sum(node.value.nbytes for node in self._function.nodes if node.is_const)
        return maximum(0, *steps), weights

    def _share(self, arrays: Sequence[Array]) -> int:
        """The samples in each part."""
        most, weights = self._bytes
        budget = max(PART_BYTES * self._device.threads, weights // _WEIGHT_SHARE)
        sizes: KnownSizes = {}
        bind_sizes([param.tensor for param in self._function.params], arrays, sizes)
        largest = int(evaluate(most, Values(sizes, default=0)))
        parts = max(-(-largest // budget), 1)
        return -(-len(arrays[0]) // parts)


def _nbytes(node: Node) -> Dim:
    if not isinstance(node.type, TensorType):
        return 0
    return node.tensor.size * np.dtype(node.dtype).itemsize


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
