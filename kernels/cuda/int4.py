"""Dense layers with 4-bit weights. A warp takes a few results, and shares out their depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Node, fixed
from relayq.kernels.common.kernel import Call, Launch
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.gemm import Engine
from relayq.kernels.cuda.kernel import (
    CHUNK,
    WARP,
    Code,
    Divisor,
    Items,
    Kernel,
    Machine,
    Place,
    Results,
    Values,
    is_aligned,
    own_item,
    width_for,
)
from relayq.ops import int4, qnn
from relayq.ops.int4 import LEAST_RUN
from relayq.runtime.views import View

_RUN_WORDS = LEAST_RUN // int4.WORD_WEIGHTS


@dataclass(frozen=True)
class Int4Code(Code):
    engine: Engine

    class Record(NamedTuple):
        items: Items
        runs: Word  # in the depth
        group_runs: Divisor
        groups: Word
        weights: Pointer
        multipliers: Pointer
        starts: Pointer  # -zero_point * sum(weights) for each column
        source: Strided
        results: Results

    def source(self, m: Machine) -> Callable[[Any], None]:
        item, lane = m.inline(lambda m: own_item(m) // WARP), m.inline(lambda m: m.thread() % WARP)
        locate = m.inline(lambda m, a, index: a.items.place(index, self.width))
        start = m.inline(lambda m: m.constant(0, "int32", self.width))
        add, gather, close = map(m.inline, (self.add, _gathered, self.close))

        def kernel(a: Any) -> None:
            index = item()
            if index < a.items.total:
                place, total = locate(a, index), start()
                for run in range(lane(), a.runs, WARP):
                    total = add(a, place, total, run)
                total = gather(total)
                if lane() == 0:
                    close(a, place, total)

        return kernel

    def add(self, m: Machine, a: Record, place: Place, total: Values, run: Values) -> Values:
        nbytes = LEAST_RUN * (1 if self.engine is Engine.DP4A else 2)
        first, (group, _) = place.row_of(a.source) + run * nbytes, a.group_runs.divide(run)
        chunks = (m.load(first + at, "int32", 4) for at in range(0, nbytes, CHUNK))
        inputs = [word for chunk in chunks for word in m.lanes(chunk)]
        offset = self._dot(m, [m.constant(0x01010101 * int4.OFFSET, "int32")] * 4, inputs)
        sums = []
        for column in (place.column + n for n in range(self.width)):
            at = (column * a.runs + run) * _RUN_WORDS
            words = m.lanes(load_columns(m, a.weights, at, "int32", _RUN_WORDS))
            weights = [x & 0x0F0F0F0F for word in words for x in (word, word >> 4)]
            multiplier = m.load(a.multipliers + column * a.groups + group, "int8")
            sums.append((self._dot(m, weights, inputs) - offset) * m.cast(multiplier, "int32"))
        return total + m.pack(sums)

    def _dot(self, m: Machine, weights: list[Values], inputs: list[Values]) -> Values:
        if self.engine is Engine.DP2A:
            weights = [x for word in weights for x in (word, word >> 16)]
        total = m.constant(0, "int32")
        for word, x in zip(weights, inputs, strict=True):
            total = m.cast(self.engine.add_product(m, word, x, total), "int32")
        return total

    def close(self, m: Machine, a: Record, place: Place, total: Values) -> None:
        starts = load_columns(m, a.starts, place.column, "int32", self.width)
        write(m, self, a.results, place, total + starts)


def _gathered(m: Machine, total: Values) -> Values:
    for distance in (16, 8, 4, 2, 1):
        total = total + m.pack([m.exchange(x, distance) for x in m.lanes(total)])
    return total


class DenseInt4(Kernel):
    ops = (qnn.dense,)
    packed = (1,)
    code: Int4Code

    @staticmethod
    def supports(anchor: Node) -> bool:
        return int4.stays_packed(anchor)

    @property
    def description(self) -> str:
        return f"dense int4 {self.code.engine.value}"

    def prepare(self) -> None:
        data, weights = self.anchor.inputs
        starts = np.zeros(fixed(weights.shape[:1]), np.int32)
        if zero_point := self.anchor.attrs["zero_point"]:
            starts -= zero_point * int4.codes_of(weights).sum(1, np.int32)
        arrays = (*(x.value for x in weights.inputs), starts)
        self._addresses = [self.constants.add(array).address for array in arrays]
        self.code = Int4Code(self.epilogue, width_for(len(starts)), Engine.of(data.dtype))

    def reads(self, position: int, view: View) -> bool:
        return view.is_contiguous() and is_aligned(view, CHUNK)

    def launches(self, call: Call) -> Iterator[Launch]:
        (columns, depth), groups = (
            self.anchor.inputs[1].shape,
            int4.groups_of(self.anchor.inputs[1]),
        )
        runs = depth // LEAST_RUN, Divisor.of(groups.size // LEAST_RUN), groups.multipliers.shape[1]
        views = [*call.inputs, *call.results]
        for sizes, (source, *results) in arrange(call.results[0].shape[:-1], views):
            fields: Any = (self.items(sizes, columns), *runs, *self._addresses, source, results)
            yield self.code.launch(Int4Code.Record(*fields), WARP)
