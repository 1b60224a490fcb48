"""The contract between the back end and a kernel.

A `Kernel` is made once for a node: it picks its `Code`, packs its weights, and gives its launches.
Sizes may be symbolic throughout, so a launch computes with `relayq.runtime.expressions` and never
branches on one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from relayq.ir import Array, Attrs, Dim, Node, Op, Symbolic
from relayq.kernels.common.epilogue import Epilogue, Operand
from relayq.ops.convolution import is_1x1
from relayq.ops.formats import PRECISIONS
from relayq.ops.fusion import fused, inner_anchor
from relayq.runtime.expressions import Expr, Size
from relayq.runtime.program import Address, Argument
from relayq.runtime.views import ConstantPool, View

# A frozen dataclass of all that a kernel's machine code depends on. Its `repr` keys the cache.
Code: TypeAlias = Hashable


class Launch(NamedTuple):
    code: Code
    tasks: Size
    arguments: tuple[Argument, ...]


def launch(code: Code, tasks: Size, *records: Iterable[Any]) -> Launch:
    """The records come in the order in which the code reads them."""
    return Launch(code, tasks, tuple(_flatten(records)))


def _flatten(fields: Iterable[Any]) -> Iterator[Argument]:
    for field in fields:
        if isinstance(field, int | Symbolic | Expr | Address):
            yield field
        else:
            yield from _flatten(field)


@dataclass(frozen=True)
class Call:
    """One use of a kernel."""

    inputs: Sequence[View]  # the anchor's, without those that were packed
    results: Sequence[View]  # the outputs, then the epilogue's operands in the output's shape
    attrs: Attrs
    threads: int
    constant: Callable[[Array], Address]
    scratch: Callable[[Size], Address]
    # From the code that writes it, its most bytes, and that code's record but for the target.
    table: Callable[[Code, Size, Iterable[Any]], Address]
    require: Callable[[Size, str], None]  # a condition, and the error if it does not hold


class Kernel:
    """A subclass needs `ops`, `prepare` and `launches`; `supports` declines some nodes.

    `reads`, `reads_operand`, `writes` and `allows_outer_axes` are about strides. Where one says no,
    the planner copies to or from a dense buffer.
    """

    ops: ClassVar[tuple[Op, ...]] = ()
    # Positions of the anchor's inputs that `prepare` packs; the program does not hold them.
    packed: tuple[int, ...] = ()
    failure: ClassVar[str] = ""
    code: Code

    def __init__(self, node: Node, constants: ConstantPool) -> None:
        self.node = node
        self.constants = constants
        self.anchor = anchor_of(node) or node
        self.anchor_inputs = len(self.anchor.inputs) if anchor_of(node) else 0
        if node.op is fused:
            body = node.attrs["body"]
            self.epilogue = Epilogue.of(body, inner_anchor(body), self.column_axis)
        else:
            self.epilogue = Epilogue((node[0] if isinstance(node.type, tuple) else node).dtype)
        self.prepare()

    @staticmethod
    def supports(anchor: Node) -> bool:
        """Whether this class can run a node whose operator is among `ops`."""
        return True

    @property
    def column_axis(self) -> int:
        return self.node.rank - 1

    @property
    def description(self) -> str:
        dtype = self.anchor.inputs[0].dtype
        return f"{type(self).__name__.lower()} {PRECISIONS.get(dtype, dtype)}"

    @property
    def most_results(self) -> Dim | None:
        """If the data decides its result's `count`, the greatest that it can be.

        Its results are then one laid out for so many, and an int64 for the true count.
        """
        return None

    def prepare(self) -> None:
        """Set `code`, and pack weights."""
        raise NotImplementedError

    def reads(self, position: int, view: View) -> bool:
        """Whether an input of the anchor can have this layout. A dense one must pass."""
        return view.is_contiguous()

    def allows_outer_axes(self, view: View) -> bool:
        """Whether the axes before the columns of an output or an operand can have this layout."""
        return True

    def writes(self, view: View) -> bool:
        is_one = not isinstance(self.node.type, tuple)
        return (
            is_one
            and self.allows_outer_axes(view)
            and with_columns(view, self.column_axis).is_contiguous()
        )

    def reads_operand(self, operand: Operand, view: View) -> bool:
        """Whether the epilogue can read an operand, in the output's shape, with this layout."""
        in_line = not operand.per_column or with_columns(view, self.column_axis).is_contiguous()
        return in_line and self.allows_outer_axes(view)

    def launches(self, call: Call) -> Iterable[Launch]:
        """Each run of the code, with its count of tasks and its arguments."""
        raise NotImplementedError


def anchor_of(node: Node) -> Node | None:
    """The operator that a kernel is built around, reading the graph's own nodes."""
    if node.op is not fused:
        return node
    inner = inner_anchor(node.attrs["body"])
    return inner and inner.with_inputs(node.inputs[: len(inner.inputs)])


def has_fixed_weights(layer: Node) -> bool:
    data, weights = layer.inputs
    return weights.is_const and weights.value.size > 0 and data.dtype in ("float32", *PRECISIONS)


def is_dense_on_pixels(conv: Node) -> bool:
    """Whether a dense layer's kernel can run a convolution, with a row for each pixel."""
    return bool(conv.attrs["channels_last"]) and is_1x1(conv)


def with_columns(view: View, column_axis: int) -> View:
    """Cut the axes of size 1 after the columns, or add one if the columns are past the end."""
    keep = column_axis + 1
    return view.laid_out((*view.shape, 1)[:keep], (*view.strides, 0)[:keep])
