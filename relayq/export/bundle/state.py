"""A stream's state as a region of the caller's: two words, each tensor's shape, then the tensors.

It holds no address, so a copy of its bytes is a stream of its own.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.export.bundle.extents import Extent
from relayq.export.bundle.native import Body, Library, Status, as_int
from relayq.ir import Dim, Function, Symbolic, TensorType, dims
from relayq.kernels.common.values import Value
from relayq.runtime.abi import WORD
from relayq.runtime.program import ALIGNMENT, round_up
from relayq.runtime.shapes import named_sizes
from relayq.runtime.state import Pair, State, at_ones


class Field(enum.IntEnum):
    OWNER = 0  # the bundle's tag
    HAS_STARTED = 1  # until then the tensors are zeros, of any shape that a chunk asks for
    SHAPES = 2


class StateSizes(NamedTuple):
    """What a function's types say of its state."""

    pairs: Sequence[Pair]
    first: Mapping[str, Dim]  # of the sizes that no chunk has, in those that a chunk has
    growing: Sequence[str]
    appended: Mapping[int, int]  # the axis that gets longer, by input

    @staticmethod
    def of(function: Function, pairs: Sequence[Pair]) -> StateSizes:
        state = State(function, pairs)
        shapes = {param: param.shape for param in state.chunk.params}
        given = set(named_sizes(param.type for param in shapes))
        batch = next((x[0] for x in shapes.values() if x and dims.symbols(x[0]) <= given), 1)
        sizes = state.first_sizes(shapes, batch)
        grown = (function.params[p.input_index].shape[n] for p in pairs for n in p.growing_axes)
        axes = zip(pairs, state.appended_axes, strict=True)
        return StateSizes(
            pairs,
            {name: size for name, size in sizes.items() if name not in given},
            [size.name for size in grown if isinstance(size, Symbolic) and size.name],
            {pair.input_index: axis for pair, axis in axes if axis is not None},
        )


def require_fit(function: Function, pairs: Sequence[Pair], given: Mapping[str, int]) -> None:
    """A cache of one fixed length cannot take the longer one that a call gives."""
    for pair in pairs:
        ends = function.params[pair.input_index], function.outputs[pair.output_index]
        old, new = (tuple(dims.substitute(n, given) for n in end.shape) for end in ends)
        axes = zip(old, new, strict=True)
        if any(isinstance(a, int) and not dims.may_equal(a, b) for a, b in axes):
            raise Error(
                f"at these sizes the output {pair.output!r} is {new}, so it cannot feed the "
                f"input {pair.input!r}, which is {old}; give that input a max_shape"
            )


class Slot(NamedTuple):
    """One tensor of the state."""

    pair: Pair
    kind: TensorType
    most: tuple[int, ...]
    first: tuple[int, ...]  # its shape before any chunk
    zero: int
    axis: int | None  # along which it is extended in place, and so always laid out at its longest
    shape_field: int
    offset: int

    @property
    def itemsize(self) -> int:
        return np.dtype(self.kind.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.most) * self.itemsize

    def shape(self, v: Body, state: Value) -> list[Value]:
        return [v.load(state + (self.shape_field + n) * WORD) for n in range(len(self.most))]

    def set_shape(self, v: Body, state: Value, shape: Sequence[Value | int]) -> None:
        v.store_words(state + self.shape_field * WORD, shape)


@dataclass(frozen=True)
class Layout:
    slots: Sequence[Slot]
    first: Mapping[str, Dim]
    nbytes: int

    @staticmethod
    def of(
        state: StateSizes,
        given: Mapping[str, int],
        inputs: Sequence[tuple[TensorType, Extent, int]],
        extended: Sequence[int],
    ) -> Layout:
        """Each of the `inputs` comes with its code for 0.0."""
        first = {k: dims.substitute(n, given) for k, n in state.first.items() if k not in given}
        field, slots = int(Field.SHAPES), []
        offset = round_up(
            (field + sum(len(inputs[p.input_index][1].shape) for p in state.pairs)) * WORD
        )
        for pair in state.pairs:
            kind, (most, _), zero = inputs[pair.input_index]
            shape = [dims.substitute(size, first) for size in kind.shape]
            ones = [at_ones(n, {}) for n in shape]
            axis = state.appended[pair.input_index] if pair.input_index in extended else None
            slots.append(
                Slot(pair, kind, most, tuple(map(min, ones, most)), zero, axis, field, offset)
            )
            field, offset = field + len(most), offset + round_up(slots[-1].nbytes)
        return Layout(slots, first, offset)

    def add_functions(self, library: Library, tag: int) -> None:
        with library.function("reset_state", 1, public=True) as v:
            [state] = v.given
            _require_region(v, state)
            v.store_words(state, [tag, False])
            for slot in self.slots:
                slot.set_shape(v, state, slot.first)
            self.clear(v, state, self.slots)
        with library.function("read_state", 4, public=True) as v:
            state, index, data, shape = v.given
            require_state(v, state, tag)
            for slot in self.slots:
                with v.when(as_int(index).equals(slot.pair.input_index)):
                    _read(v, state, slot, data, shape)
                    v.leave(Status.OK)
            v.leave(Status.WRONG_STATE)

    def clear(self, v: Body, state: Value, slots: Iterable[Slot]) -> None:
        """A cache that starts empty is not touched, so its pages need not be resident."""
        for slot in slots:
            if all(dims.substitute(size, self.first) != 0 for size in slot.kind.shape):
                _fill(v, state + slot.offset, slot)

    def places(self, name: str) -> Iterator[int]:
        """The fields that hold a symbol's value."""
        for slot in self.slots:
            for axis, size in enumerate(slot.kind.shape):
                if isinstance(size, Symbolic) and size.name == name:
                    yield slot.shape_field + axis


def is_new(v: Body, state: Value) -> Value:
    return v.load(state + Field.HAS_STARTED * WORD).equals(0)


def require_state(v: Body, state: Value, tag: int) -> None:
    _require_region(v, state)
    v.leave_if(~v.load(state + Field.OWNER * WORD).equals(tag), Status.WRONG_STATE)


def _require_region(v: Body, state: Value) -> None:
    v.leave_if(state.equals(0), Status.NULL_POINTER)
    v.leave_if(state & ALIGNMENT - 1 > 0, Status.MISALIGNED)


def _fill(v: Body, start: Value, slot: Slot) -> None:
    if not slot.zero:
        v.clear(start, slot.nbytes)
        return
    with v.loop(0, slot.nbytes, slot.itemsize) as at:
        v.store(start + at, v.constant(slot.zero, slot.kind.dtype))


def _read(v: Body, state: Value, slot: Slot, data: Value, shape: Value) -> None:
    sizes, axis = slot.shape(v, state), slot.axis or 0
    for size, most in zip(sizes, slot.most, strict=True):
        v.leave_if(size.unsigned() > most, Status.WRONG_STATE)
    with v.when(~shape.equals(0)):
        v.store_words(shape, sizes)
    length = v.product([*sizes[axis:], slot.itemsize])
    stride = v.product([*slot.most[axis : axis + 1], *sizes[axis + 1 :], slot.itemsize])
    with v.when(~data.equals(0)), v.loop(0, v.product(sizes[:axis])) as row:
        v.copy(data + row * length, state + slot.offset + row * stride, length)
