"""The positions of the elements that are not zero, found by one task in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq.ir import Dim, Node
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.along_axis import as_number
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.kernel import Kernel
from relayq.ops import indexing
from relayq.runtime.abi import WORD
from relayq.runtime.views import View


class Found(NamedTuple):
    values: Pointer
    size: Word
    positions: Pointer
    axis_stride: Word
    count: Pointer


class Extent(NamedTuple):
    size: Word


@dataclass(frozen=True)
class NonZeroCode:
    dtype: str
    rank: int

    def emit(self, v: Builder) -> None:
        a = v.arguments(Found)
        inner = [v.arguments(Extent).size for _ in range(1, self.rank)]
        count = self._flat_positions(v, a)
        with v.loop(0, count * WORD, WORD) as skip:
            rest = v.load(a.positions + skip)
            for axis, size in reversed(list(enumerate(inner, 1))):
                v.store(a.positions + axis * a.axis_stride + skip, rest % size)
                rest //= size
            v.store(a.positions + skip, rest)
        v.store(a.count, count)

    def _flat_positions(self, v: Builder, a: Found) -> Value:
        """List them in the result's first row, and give their number."""
        count, size = Variable(v.constant(0)), bytes_of(self.dtype)
        lanes = v.isa.lanes * 4 // size
        for first, left in v.blocks(0, a.size, lanes):
            block = v.load(a.values + first * size, self.dtype, lanes, left)
            with v.when(~block.equals(0).all()):
                with v.loop(first, first + (lanes if left is None else left)) as index:
                    # A branch here would be taken at random. The next store mends a wrong one.
                    v.store(a.positions + count.value * WORD, index)
                    x = v.load(a.values + index * size, self.dtype)
                    count.value += x.cast("bool").cast("int64")
        return count.value


class NonZero(Kernel):
    ops = (indexing.nonzero,)

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.inputs[0].dtype != "float16"

    @property
    def description(self) -> str:
        return f"nonzero {self.anchor.inputs[0].dtype}"

    @property
    def most_results(self) -> Dim:
        return self.anchor.inputs[0].tensor.size

    def prepare(self) -> None:
        (x,) = self.anchor.inputs
        self.code = NonZeroCode(as_number(x.dtype), x.rank)

    def reads(self, position: int, view: View) -> bool:
        return view.is_contiguous(len(view.shape))

    def launches(self, call: Call) -> Iterator[Launch]:
        (x,), (positions, count) = call.inputs, call.results
        found = Found(x.address, x.size, positions.address, positions.strides[0], count.address)
        yield launch(self.code, 1, found, x.shape[1:])
