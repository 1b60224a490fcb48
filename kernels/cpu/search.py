"""Where the first of the largest or smallest values is. A NaN is more extreme than any number."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.along_axis import AlongAxis, Axis, rows_of
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.grid import Grid
from relayq.kernels.cpu.reducers import Reducer
from relayq.kernels.cpu.vector_loops import load_vectors, reduce_row
from relayq.ops import indexing
from relayq.runtime.abi import WORD


@dataclass(frozen=True)
class SearchCode:
    extreme: Reducer
    along_rows: bool

    def emit(self, v: Builder) -> None:
        piece, axis = v.arguments(Grid).piece(v), v.arguments(Axis)
        for source, target in rows_of(v, piece):
            if self.along_rows:
                v.store(target, self._along_row(v, source, axis.length))
                continue
            with v.loop(piece.first_column, piece.end_column, v.isa.lanes) as column:
                first = source + column * bytes_of(self.extreme.dtype)
                count = piece.end_column - column
                v.store(target + column * WORD, self._across_rows(v, first, axis, count), count)

    def _along_row(self, v: Builder, source: Value, length: Value) -> Value:
        """Find the extreme, then the first vector that holds it."""
        combine = functools.partial(self.extreme.combine, v)
        values = functools.partial(load_vectors, v, source, self.extreme.dtype)
        best = reduce_row(v, length, values, self.extreme.start(v), combine).fold(combine)
        found, column = Variable(length), Variable(v.constant(0))
        with v.repeat(lambda: column.value < found.value):
            (x,) = values(column.value, 1, length - column.value)
            # Lanes past the end may match too, but only after one that exists.
            matches = x.equals(best) | ~x.equals(x)
            with v.when(matches.any()):
                found.value = column.value + matches.first_set()
            column.value += v.isa.lanes
        return found.value

    def _across_rows(self, v: Builder, source: Value, axis: Axis, count: Value) -> Value:
        lanes = v.isa.lanes
        best, found = Variable(self.extreme.start(v, lanes)), Variable(v.constant(0, lanes=lanes))
        with v.loop(0, axis.length) as index:
            x, old = (
                v.load(source + index * axis.stride, self.extreme.dtype, lanes, count),
                best.value,
            )
            wins = ~(x <= old if self.extreme.kind == "max" else x >= old) & old.equals(old)
            best.value, found.value = wins.select(x, old), wins.select(index, found.value)
        return found.value


class Search(AlongAxis):
    ops = (indexing.argmax, indexing.argmin)

    def prepare(self) -> None:
        extreme = Reducer("max" if self.anchor.op is indexing.argmax else "min", self.dtype)
        self.code = SearchCode(extreme, self.along_rows)
