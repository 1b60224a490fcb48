"""Softmax, norms and per-row codes. A warp measures a row twice, and then rescales it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Node, Op
from relayq.kernels.common.kernel import Call, Launch
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.kernel import (
    WARP,
    Code,
    Items,
    Kernel,
    Machine,
    Place,
    Results,
    Values,
    own_item,
    width_for,
)
from relayq.ops import qnn


class Measure(NamedTuple):
    neutral: float
    combine: Callable[[Machine, Values, Values], Values]
    # Given the machine, some values, the row's first measure and its length.
    term: Callable[[Machine, Values, Values, Values], Values] = lambda m, x, first, length: x


_SUM = Measure(0, lambda m, a, b: a + b)
_TOP = Measure(-math.inf, lambda m, a, b: m.maximum(a, b))
_EXPONENTIALS = _SUM._replace(term=lambda m, x, top, length: m.exp(x - top))
_SQUARES = _SUM._replace(term=lambda m, x, total, n: (x - total / n) * (x - total / n))
_MEASURES = {
    ops.softmax: (_TOP, _EXPONENTIALS),
    ops.log_softmax: (_TOP, _EXPONENTIALS),
    ops.layer_norm: (_SUM, _SQUARES),
    ops.rms_norm: (_SUM._replace(combine=lambda m, a, b: a), _SQUARES),  # about a mean of 0
    qnn.quantize_rows: (Measure(0, lambda m, a, b: m.minimum(a, b)), _TOP._replace(neutral=0)),
}


@dataclass(frozen=True)
class RowCode(Code):
    op: Op

    def source(self, m: Machine) -> Callable[[Any], None]:
        own_row = m.inline(lambda m: own_item(m) // WARP)
        locate = m.inline(
            lambda m, a, row: a.items.place_in_row(row, m.thread() % WARP * self.width)
        )
        (start1, add1, gather1), (start2, add2, gather2) = (
            [m.inline(functools.partial(piece, measure)) for piece in (_start, self.add, _gather)]
            for measure in _MEASURES[self.op]
        )
        summarize, rescale = m.inline(self.summarize), m.inline(self.rescale)
        stride = WARP * self.width

        def kernel(a: Any) -> None:
            row = own_row()
            if row < a.items.total:
                place, first, second = locate(a, row), start1(), start2()
                for column in range(place.column, a.length, stride):
                    first = add1(a, place, column, first, first)
                first = gather1(first)
                for column in range(place.column, a.length, stride):
                    second = add2(a, place, column, second, first)
                summary = summarize(a, place, first, gather2(second))
                for column in range(place.column, a.length, stride):
                    rescale(a, place, column, summary)

        return kernel

    def read(self, m: Machine, a: Any, place: Place, column: Values) -> Values:
        return load_columns(m, place.row_of(a.source), column, "float32", self.width)

    def add(self, measure: Measure, m: Machine, a: Any, *arguments: Values) -> Values:
        place, column, total, first = arguments
        terms = measure.term(m, self.read(m, a, place, column), first, m.cast(a.length, "float32"))
        return functools.reduce(functools.partial(measure.combine, m), m.lanes(terms), total)

    def summarize(self, m: Machine, a: Any, place: Place, first: Values, second: Values) -> Values:
        raise NotImplementedError

    def rescale(self, m: Machine, a: Any, place: Place, column: Values, summary: Values) -> None:
        raise NotImplementedError


def _start(measure: Measure, m: Machine) -> Values:
    return m.constant(measure.neutral, "float32")


def _gather(measure: Measure, m: Machine, total: Values) -> Values:
    for distance in (16, 8, 4, 2, 1):
        total = measure.combine(m, total, m.exchange(total, distance))
    return total


@dataclass(frozen=True)
class NormalizeCode(RowCode):
    class Record(NamedTuple):
        items: Items
        length: Word
        epsilon: Pointer
        source: Strided
        results: Results

    def summarize(self, m: Machine, a: Any, place: Place, first: Values, second: Values) -> Values:
        if self.op in (ops.layer_norm, ops.rms_norm):
            length = m.cast(a.length, "float32")
            return [first / length, 1 / m.sqrt(second / length + m.load(a.epsilon, "float32"))]
        return [first, 1 / second if self.op is ops.softmax else m.log(second)]

    def rescale(self, m: Machine, a: Any, place: Place, column: Values, summary: Values) -> None:
        x, factor = self.read(m, a, place, column) - summary[0], summary[1]
        x = m.exp(x) if self.op is ops.softmax else x
        result = x - factor if self.op is ops.log_softmax else x * factor
        write(m, self, a.results, place._replace(column=column), result)


@dataclass(frozen=True)
class QuantizeRowsCode(RowCode):
    class Record(NamedTuple):
        items: Items
        length: Word
        source: Strided
        codes: Strided
        scales: Strided
        zero_points: Strided

    def summarize(self, m: Machine, a: Any, place: Place, first: Values, second: Values) -> Values:
        scale, zero_point = qnn.row_parameters(m, first, second)
        m.store(place.row_of(a.scales), scale)  # every lane stores the same
        m.store(place.row_of(a.zero_points), zero_point)
        return [1 / scale, zero_point]

    def rescale(self, m: Machine, a: Any, place: Place, column: Values, summary: Values) -> None:
        codes = m.round_to_bytes(self.read(m, a, place, column) * summary[0], summary[1])
        m.store(place.row_of(a.codes) + column, codes)


class Normalize(Kernel):
    ops = tuple(_MEASURES)

    @staticmethod
    def supports(anchor: Node) -> bool:
        x = anchor.inputs[0]
        return x.dtype == "float32" and anchor.attrs.get("axis", x.rank - 1) == x.rank - 1

    @property
    def column_axis(self) -> int:
        return self.anchor.inputs[0].rank - 1

    @property
    def description(self) -> str:
        return f"{self.anchor.op.name.partition('.')[2]} float32"

    def prepare(self) -> None:
        kind = QuantizeRowsCode if self.anchor.op is qnn.quantize_rows else NormalizeCode
        self.code = kind(self.epilogue, width_for(self.anchor.inputs[0].shape[-1]), self.anchor.op)
        self._epsilon = np.array(self.anchor.attrs.get("epsilon", 0), np.float32)

    def launches(self, call: Call) -> Iterator[Launch]:
        *shape, length = call.inputs[0].shape
        for sizes, (source, *results) in arrange(shape, [*call.inputs, *call.results]):
            items = Items.of(sizes)
            if isinstance(self.code, QuantizeRowsCode):
                record = self.code.Record(items, length, source, *results)
            else:
                record = self.code.Record(
                    items, length, call.constant(self._epsilon), source, results
                )
            yield self.code.launch(record, WARP)
