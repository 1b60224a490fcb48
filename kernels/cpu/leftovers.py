"""Exact sums from a byte product that saturates.

AVX2's `vpmaddubsw` adds two products in 16 bits, which is safe while the two weights add up to
128 or less in size. Most pairs do. Of each other pair, one weight is left over for an extra step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.isa import DOT_BYTES
from relayq.runtime.views import ConstantPool

LARGEST_PAIR = 128
# With more extra steps than this, for each step, it is faster to widen the bytes.
MOST_EXTRA_STEPS = 0.5
_INDEX = 4  # bytes


class Leftovers(NamedTuple):
    weights: Pointer  # a panel's width of words, for each extra step
    steps: Pointer  # the step whose inputs each one reads
    firsts: Pointer  # for each step of each panel, the number of extra steps before it
    panel_steps: Word

    @staticmethod
    def split(panels: Array, constants: ConstantPool) -> tuple[Array, Leftovers] | None:
        """Int8 panels without the weights that are left over, and those; None for too many."""
        kept = panels.copy(order="C")
        words = kept[:, 1:]  # a panel starts with sums
        first, second = (words.view(np.int8)[..., i::2] for i in (0, 1))
        is_large = np.abs(first.astype(np.int16) + second) > LARGEST_PAIR
        is_extra = is_large.any(2)
        if is_extra.sum() > MOST_EXTRA_STEPS * is_extra.size:
            return None
        rest = np.zeros((is_extra.sum(), second.shape[2], 2), np.int8)
        rest[..., 1] = second[is_extra] * is_large[is_extra]
        second[is_large] = 0
        steps, firsts = np.nonzero(is_extra)[1], np.append(0, is_extra.cumsum())
        tables = (rest, steps.astype(np.int32), firsts.astype(np.int32))
        return kept, Leftovers._make([*(constants.add(x).address for x in tables), words.shape[1]])

    def follow(
        self, v: Builder, panel: Value, first_step: Value, nbytes: Value, step_bytes: int
    ) -> Iterator[tuple[Value, Value]]:
        """Runs its `for` body once, in a loop over the extra steps of a run of inputs.

        It gives the offset of the step's inputs in the run, and the address of its weights.
        """
        at = self.firsts + (panel * self.panel_steps + first_step) * _INDEX
        start, end = (_index(v, at + skip * _INDEX) for skip in (0, nbytes // DOT_BYTES))
        with v.loop(start, end) as extra:
            step = _index(v, self.steps + extra * _INDEX)
            yield (step - first_step) * DOT_BYTES, self.weights + extra * step_bytes


def _index(v: Builder, address: Value) -> Value:
    return v.load(address, "uint32").cast("int64")
