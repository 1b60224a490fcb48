"""What a CUDA kernel adds to the common contract: its record, its threads and its alignment."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from relayq.errors import Error
from relayq.ir import Dim, Node
from relayq.kernels.common import kernel
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Launch, launch, with_columns
from relayq.kernels.common.strided import Strided, Word, with_leading
from relayq.runtime.expressions import Size, ceildiv, deferred, product
from relayq.runtime.views import ConstantPool, View

THREADS = 128  # in a block, unless its code says otherwise
WARP = 32
PACK = 4  # neighbouring columns that one thread takes, where they divide evenly
CHUNK = 16  # bytes in the widest access
INDEX_BITS = 31
TF32_MASK = -(1 << 13)  # the bits of a float32 that tensor cores read

Machine: TypeAlias = Any  # `Native` or `Simulated`
Values: TypeAlias = Any  # a thread's number, or pack of numbers, in the machine's own form
# The result, and then each operand of the epilogue.
Results: TypeAlias = Annotated[Sequence[Strided], "results"]


class Card(NamedTuple):
    """What the choice of kernels depends on."""

    tensor_cores: bool
    processors: int


def small(index: Values) -> Values:
    """Changes nothing in an index that fits 32 bits, but lets the compiler know that it does."""
    return index & 0xFFFFFFFF


def _shift(divisor: int) -> int:
    return INDEX_BITS + (divisor - 1).bit_length()


def _indexable(total: int) -> int:
    if total >> INDEX_BITS:
        raise Error("a tensor is too large for one GPU kernel: use a smaller batch")
    return total


class Divisor(NamedTuple):
    """A GPU cannot divide integers. For indices, a product and a shift give the exact quotient."""

    size: Word
    multiplier: Word
    shift: Word

    @staticmethod
    def of(size: Size) -> Divisor:
        shift = deferred(_shift, size)
        return Divisor(size, ceildiv(deferred(pow, 2, shift), size), shift)

    def divide(self, index: Values) -> tuple[Values, Values]:
        quotient = small(small(index) * small(self.multiplier) >> self.shift)
        return quotient, small(index - quotient * self.size)


class Place(NamedTuple):
    outer0: Values
    outer1: Values
    outer2: Values
    row: Values
    column: Values

    def row_of(self, view: Strided) -> Values:
        return view.at(self[:3], self.row)


class Items(NamedTuple):
    """The pieces of a result in order: packs of columns, within rows, within the outer axes."""

    total: Word
    packs: Divisor
    rows: Divisor
    size2: Divisor
    size1: Divisor

    @staticmethod
    def of(sizes: Sequence[Size], packs: Size = 1) -> Items:
        """`sizes` ends with the rows."""
        total = deferred(_indexable, product((*sizes, packs)))
        return Items(total, *map(Divisor.of, (packs, *with_leading(1, sizes)[:0:-1])))

    def place(self, index: Values, width: int) -> Place:
        row, pack = self.packs.divide(index)
        return self.place_in_row(row, pack * width)

    def place_in_row(self, index: Values, column: Values) -> Place:
        rest, row = self.rows.divide(index)
        rest, outer2 = self.size2.divide(rest)
        return Place(*self.size1.divide(rest), outer2, row, column)


@dataclass(frozen=True)
class Code:
    """By default a thread takes one item, and makes it with `finish`."""

    # The kernel's one parameter: nested named tuples of 64-bit words.
    Record: ClassVar[type[Any]]

    epilogue: Epilogue
    width: int  # columns in an item

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def resident(self) -> int:
        """How many blocks a multiprocessor must have the registers for."""
        return 1

    @property
    def shared_bytes(self) -> int:
        return 0

    def source(self, m: Machine) -> Callable[[Any], None]:
        item = m.inline(own_item)
        finish = m.inline(lambda m, a, index: self.finish(m, a, a.items.place(index, self.width)))

        def kernel(a: Any) -> None:
            index = item()
            if index < a.items.total:
                finish(a, index)

        return kernel

    def finish(self, m: Machine, a: Any, place: Place) -> None:
        raise NotImplementedError

    def launch(self, record: Any, item_threads: int = 1) -> Launch:
        return launch(self, ceildiv(record.items.total * item_threads, THREADS), record)

    def record(self, words: Iterator[Any]) -> Any:
        """A launch's arguments in their nested form again."""

        def read(kind: Any) -> Any:
            if kind == Results:
                return tuple(read(Strided) for _ in range(1 + len(self.epilogue.operands)))
            if isinstance(kind, type) and issubclass(kind, tuple):
                return kind(*map(read, _field_types(kind)))
            return next(words)

        return read(self.Record)


@dataclass(frozen=True)
class FoldCode(Code):
    """An item is a total, to which a thread adds `a.steps` terms."""

    def source(self, m: Machine) -> Callable[[Any], None]:
        item = m.inline(own_item)
        locate = m.inline(lambda m, a, index: a.items.place(index, self.width))
        start, add, close = map(m.inline, (self.start, self.add, self.close))

        def kernel(a: Any) -> None:
            index = item()
            if index < a.items.total:
                place = locate(a, index)
                total = start(a, place)
                for step in range(a.steps):
                    total = add(a, place, total, step)
                close(a, place, total)

        return kernel

    def start(self, m: Machine, a: Any, place: Place) -> Values:
        raise NotImplementedError

    def add(self, m: Machine, a: Any, place: Place, total: Values, step: Values) -> Values:
        raise NotImplementedError

    def close(self, m: Machine, a: Any, place: Place, total: Values) -> None:
        raise NotImplementedError


def own_item(m: Machine) -> Values:
    m.await_inputs()
    return m.block() * THREADS + m.thread()


class Kernel(kernel.Kernel):
    code: Code

    def __init__(self, node: Node, card: Card, constants: ConstantPool) -> None:
        self.card = card
        super().__init__(node, constants)

    def reads(self, position: int, view: View) -> bool:
        return view.is_contiguous() and is_aligned(view, self.code.width * view.itemsize)

    def allows_outer_axes(self, view: View) -> bool:
        view = with_columns(view, self.column_axis)
        return view.strides[-1] == 0 or is_aligned(view, self.code.width * view.itemsize)

    def items(self, sizes: Sequence[Size], columns: Dim) -> Items:
        return Items.of(sizes, columns // self.code.width)


def width_for(*columns: Dim, dtype: str = "float32") -> int:
    """A size that is not fixed may be odd, and no size may need a compilation."""
    most = 2 * PACK if dtype == "uint8" else PACK
    width = math.gcd(most, *(n if isinstance(n, int) else 1 for n in columns))
    return width if width >= PACK else 1


def is_aligned(view: View, unit: int) -> bool:
    """Whether every row starts on a multiple of `unit` bytes, as a wide access requires."""
    unit = min(unit, CHUNK)
    return all(step % unit == 0 for step in (view.offset, *view.strides[:-1]))


def _field_types(record: type[Any]) -> list[Any]:
    return list(typing.get_type_hints(record, include_extras=True).values())
