"""Non-maximum suppression. A task takes one class of one image; one more joins their lists.

Candidates leave a heap best first, so only as many are sorted as are looked at. Each is compared
with the boxes kept so far, a vector of them at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq.ir import Dim, Node, dims
from relayq.ir.types import INTEGERS
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import CACHE_LINE, Builder, Variable
from relayq.kernels.cpu.heap import ENTRY_BYTES, Entry, Heap, sort_key
from relayq.kernels.cpu.kernel import Code, Kernel
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import detection
from relayq.runtime.abi import WORD
from relayq.runtime.views import View

_ROW_BYTES = 3 * WORD


class Lists(NamedTuple):
    """For each class of each image, the numbers of the boxes that are kept."""

    images: Word
    classes: Word
    room: Word
    address: Pointer  # each list is its length, then `room` places

    def at(self, number: Value) -> Value:
        address: Value = self.address + number * (self.room + 1) * WORD
        return address


class Array3(NamedTuple):
    address: Pointer
    stride0: Word
    stride1: Word
    stride2: Word


class Candidates(NamedTuple):
    count: Word
    boxes: Array3
    scores: Array3
    most: Pointer
    overlap: Pointer
    least: Pointer
    scratch: Pointer  # for each thread, a heap, and a row for each field of the kept boxes
    scratch_bytes: Word


class Selected(NamedTuple):
    rows: Pointer
    count: Pointer


class _Box(NamedTuple):
    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value

    @staticmethod
    def between(m: VectorMath, y: Value, x: Value, other_y: Value, other_x: Value) -> _Box:
        top, left = m.minimum(y, other_y), m.minimum(x, other_x)
        bottom, right = m.maximum(y, other_y), m.maximum(x, other_x)
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))

    def overlap(self, other: _Box) -> Value:
        """The intersection over the union. A corner that is NaN makes an area NaN, and so this."""
        height = self.bottom.minimum(other.bottom) - self.top.maximum(other.top)
        width = self.right.minimum(other.right) - self.left.maximum(other.left)
        shared = height.maximum(0) * width.maximum(0)
        return shared / (self.area + other.area - shared)


@dataclass(frozen=True)
class SuppressCode:
    dtype: str
    score_dtype: str
    limit_dtypes: tuple[str, ...]

    def emit(self, v: Builder) -> None:
        lists, a = v.arguments(Lists), v.arguments(Candidates)
        most, overlap, least = map(v.load, (a.most, a.overlap, a.least), self.limit_dtypes)
        image, label = v.task // lists.classes, v.task % lists.classes
        heap = Heap(v, a.scratch + v.thread * a.scratch_bytes)
        scores = a.scores.address + image * a.scores.stride0 + label * a.scores.stride1
        self._collect(v, heap, a, scores, least.cast(self.score_dtype))
        size, chosen, kept = bytes_of(self.dtype), lists.at(v.task), Variable(v.constant(0))
        first = heap.address + a.count * ENTRY_BYTES
        fields = [first + number * lists.room * size for number in range(len(_Box._fields))]
        with v.repeat(lambda: (heap.size.value > 0) & (kept.value < most.cast("int64"))):
            index = ~heap.pop().tie
            at = a.boxes.address + image * a.boxes.stride0 + index * a.boxes.stride1
            corners = (v.load(at + number * a.boxes.stride2, self.dtype) for number in range(4))
            box = _Box.between(VectorMath(v), *corners)
            with v.when(self._is_apart(v, box, fields, kept.value, overlap.cast(self.dtype))):
                for field, value in zip(fields, box, strict=True):
                    v.store(field + kept.value * size, value)
                kept.value += 1
                v.store(chosen + kept.value * WORD, index)
        v.store(chosen, kept.value)

    def _collect(self, v: Builder, heap: Heap, a: Candidates, scores: Value, least: Value) -> None:
        stride, lanes = a.scores.stride2, v.isa.lanes
        with v.loop(0, a.count, lanes) as first:
            end = Variable((first + lanes).minimum(a.count))
            with v.when(stride.equals(bytes_of(least.dtype)) & end.value.equals(first + lanes)):
                block = v.load(scores + first * stride, least.dtype, lanes)
                end.value = (block > least).any().select(end.value, first)
            with v.loop(first, end.value) as index:
                score = v.load(scores + index * stride, least.dtype)
                with v.when(score > least):
                    heap.append(Entry(sort_key(score, descending=False).cast("int64"), ~index))
        heap.heapify()

    def _is_apart(
        self, v: Builder, box: _Box, fields: Sequence[Value], kept: Value, limit: Value
    ) -> Value:
        lanes, first, is_apart = (
            v.isa.lanes,
            Variable(v.constant(0)),
            Variable(v.constant(1, "bool")),
        )
        with v.repeat(lambda: is_apart.value & (first.value < kept)):
            skip, left = first.value * bytes_of(self.dtype), kept - first.value
            # The scratch has room for a whole vector after its last box.
            others = _Box(*(v.load(field + skip, self.dtype, lanes) for field in fields))
            is_apart.value = ~((others.overlap(box) > limit) & v.first_lanes(left, lanes)).any()
            first.value += lanes
        return is_apart.value


@dataclass(frozen=True)
class JoinListsCode:
    def emit(self, v: Builder) -> None:
        lists, result, count = v.arguments(Lists), v.arguments(Selected), Variable(v.constant(0))
        with v.loop(0, lists.images) as image, v.loop(0, lists.classes) as label:
            chosen = lists.at(image * lists.classes + label)
            with v.loop(0, v.load(chosen)) as number:
                for column, value in enumerate(
                    (image, label, v.load(chosen + (number + 1) * WORD))
                ):
                    v.store(result.rows + count.value * _ROW_BYTES + column * WORD, value)
                count.value += 1
        v.store(result.count, count.value)


class NonMaxSuppression(Kernel):
    ops = (detection.non_max_suppression,)

    @staticmethod
    def supports(anchor: Node) -> bool:
        boxes, scores, most, overlap, least = (x.dtype for x in anchor.inputs)
        limits_fit = np.can_cast(overlap, boxes) and np.can_cast(least, scores)
        is_count = most in INTEGERS and np.can_cast(most, "int64")
        return {boxes, scores, overlap, least} <= {"float32", "float64"} and limits_fit and is_count

    @property
    def description(self) -> str:
        return f"non_max_suppression {self.anchor.inputs[0].dtype}"

    @property
    def codes(self) -> Sequence[Code]:
        return [self.code, JoinListsCode()]

    @property
    def most_results(self) -> Dim:
        images, classes, count = self.anchor.inputs[1].shape
        return images * classes * self._room(count)

    def _room(self, count: Dim) -> Dim:
        """The most boxes that one class can keep."""
        most = self.anchor.inputs[2]
        return dims.minimum(count, max(int(most.value), 0)) if most.is_const else count

    def prepare(self) -> None:
        boxes, scores, *limits = (x.dtype for x in self.anchor.inputs)
        self.code = SuppressCode(boxes, scores, tuple(limits))

    def reads(self, position: int, view: View) -> bool:
        return True

    def writes(self, view: View) -> bool:
        return view.is_contiguous(2)

    def launches(self, call: Call) -> Iterator[Launch]:
        (boxes, scores, *limits), (rows, total) = call.inputs, call.results
        images, classes, count = scores.shape
        room = self._room(count)
        lists = Lists(images, classes, room, call.scratch(images * classes * (room + 1) * WORD))
        fields = (len(_Box._fields) * room + self.isa.lanes) * boxes.itemsize
        each = count * ENTRY_BYTES + fields + CACHE_LINE
        arrays = (Array3(view.address, *view.strides) for view in (boxes, scores))
        addresses = (*(view.address for view in limits), call.scratch(call.threads * each))
        yield launch(self.code, images * classes, lists, (count, *arrays, *addresses, each))
        yield launch(JoinListsCode(), 1, lists, Selected(rows.address, total.address))
