"""The places of the k extreme values. A heap holds the best so far, the worst of them first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from relayq.kernels.common.kernel import Call
from relayq.kernels.common.strided import Pointer
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.along_axis import AlongAxis, Axis, rows_of
from relayq.kernels.cpu.builder import CACHE_LINE, Builder, Variable
from relayq.kernels.cpu.grid import Grid
from relayq.kernels.cpu.heap import ENTRY_BYTES, Entry, Heap, sort_key
from relayq.ops import indexing
from relayq.runtime.abi import WORD


class Heaps(NamedTuple):
    address: Pointer  # one for each thread, with a cache line between them


@dataclass(frozen=True)
class TopKCode:
    dtype: str
    largest: bool

    def emit(self, v: Builder) -> None:
        piece, axis = v.arguments(Grid).piece(v), v.arguments(Axis)
        k = axis.result_length
        heap = Heap(v, v.arguments(Heaps).address + v.thread * (k * ENTRY_BYTES + CACHE_LINE))
        for source, target in rows_of(v, piece):
            with v.loop(piece.first_column, piece.end_column) as column:
                self._select(v, heap, axis, source + column * bytes_of(self.dtype))
                with v.repeat(lambda: heap.size.value > 0):
                    index = heap.pop().tie
                    skip = column * WORD + heap.size.value * axis.result_stride
                    v.store(target + skip, index)

    def _select(self, v: Builder, heap: Heap, axis: Axis, source: Value) -> None:
        def keys(index: Value, lanes: int | None = None) -> Value:
            values = v.load(source + index * axis.stride, self.dtype, lanes)
            return sort_key(values, descending=self.largest)

        with v.loop(0, axis.result_length) as index:
            heap.append(Entry(keys(index).cast("int64"), index))
        heap.heapify()
        lanes = v.isa.lanes
        with v.loop(axis.result_length, axis.length, lanes) as first:
            end = Variable((first + lanes).minimum(axis.length))
            # Soon most vectors hold nothing better than the worst in the heap.
            with v.when(axis.stride.equals(bytes_of(self.dtype)) & end.value.equals(first + lanes)):
                block = keys(first, lanes)
                end.value = (block < heap[0].key.cast(block.dtype)).any().select(end.value, first)
            with v.loop(first, end.value) as index:
                key = keys(index).cast("int64")
                with v.when(key < heap[0].key):
                    heap.replace_first(Entry(key, index))


class TopK(AlongAxis):
    ops = (indexing.top_k,)
    column_unit = 1

    def prepare(self) -> None:
        self.code = TopKCode(self.dtype, self.anchor.attrs["largest"])

    def more_arguments(self, call: Call) -> Heaps:
        k = call.results[0].shape[call.attrs["axis"]]
        return Heaps(call.scratch(call.threads * (k * ENTRY_BYTES + CACHE_LINE)))
