"""How kernels address tensors.

Every kernel sees its result as (outer, outer, outer, rows, columns). Columns are next to each
other in memory; the other axes have any strides, so most views need no copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from relayq.ir import Dim, fixed
from relayq.runtime.expressions import Size, Variable, floordiv, number, product
from relayq.runtime.program import ROUND, Address
from relayq.runtime.views import View, merge_axes

OUTER_AXES = 3

# Fields of a kernel's record of arguments: numbers and `Address`es when it is launched, and
# the device's own values inside it.
Word: TypeAlias = Any
Pointer: TypeAlias = Annotated[Any, "address"]


class Strided(NamedTuple):
    address: Pointer
    stride0: Word
    stride1: Word
    stride2: Word
    row_stride: Word

    @staticmethod
    def of(address: Address, strides: Sequence[Dim]) -> Strided:
        """The last stride is that of the rows."""
        return Strided(address, *with_leading(0, strides))

    def at(self, outer: Sequence[Any], row: Any = 0) -> Any:
        address = self.address
        for stride, index in zip(self[1:], (*outer, row), strict=True):
            address = address + stride * index
        return address


def arrange(
    shape: Sequence[Dim], views: Sequence[View], *, keep_rows: bool = False
) -> Iterator[tuple[list[Dim], list[Strided]]]:
    """Fit the leading axes of some views, of sizes `shape`, into outer axes and rows.

    It gives the sizes and the views once, unless more axes remain than a kernel has.
    With `keep_rows`, the last axis of `shape` becomes the rows as it is.
    """
    free = len(shape) - keep_rows
    sizes, strides = merge_axes(shape[:free], [view.strides for view in views])
    if keep_rows:
        sizes = [*sizes, shape[free]]
        strides = [[*kept, view.strides[free]] for kept, view in zip(strides, views, strict=True)]
    extra = max(len(sizes) - OUTER_AXES - 1, 0)
    for index, rounds in _each_index(sizes[:extra]):
        operands = []
        for view, steps in zip(views, strides, strict=True):
            skips = (number(i) * number(step) for i, step in zip(index, steps, strict=False))
            address = Address(view.buffer, sum(skips, view.offset), rounds)
            operands.append(Strided.of(address, steps[extra:]))
        yield sizes[extra:], operands


def _each_index(sizes: Sequence[Dim]) -> Iterator[tuple[Sequence[Size], Size]]:
    """Every index into fixed sizes; else one that counts the rounds of a step, and their number."""
    if all(isinstance(size, int) for size in sizes):
        yield from ((index, 1) for index in itertools.product(*map(range, fixed(sizes))))
        return
    rest: Size = Variable(ROUND)
    index = []
    for size in sizes:
        before, rest = rest, floordiv(rest, size)
        index.append(number(before) - rest * number(size))
    yield index, product(sizes)


def with_leading(filler: int, values: Sequence[Size]) -> list[Size]:
    return [*[filler] * (OUTER_AXES + 1 - len(values)), *values]
