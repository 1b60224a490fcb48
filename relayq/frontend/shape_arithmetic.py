"""What is known of a tensor's values at import.

Models compute shapes with ordinary operators. Running those operators on symbolic sizes turns
the computation into dimensions, so converters need no second form for shape tensors. An element
is a number, a `Symbolic`, a `_Ratio`, or None when only the data can tell. True is 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from relayq import ops
from relayq.ir import VAR, Array, Dim, Node, Op, Symbolic, TensorType, dims, fixed, walk
from relayq.ir.types import FLOATS
from relayq.ops import special

# No shape, padding or list of axes is longer than this.
SMALL = 64
# A float32 holds a size times an integer up to this exactly.
_EXACT_FACTOR = 1024
# An expression can double at each layer. Beyond this length it is measured at run time instead.
_LONGEST = 1000
_MOVES = (ops.reshape, ops.transpose, ops.strided_slice, ops.broadcast_to, ops.concatenate)


@dataclass(frozen=True)
class _Ratio:
    """A float that was computed from sizes, exactly or in one last division."""

    top: Dim
    bottom: int


def is_small(node: Node) -> bool:
    return _is_fixed(node) and dims.product(node.shape) <= SMALL  # type: ignore[operator]


def is_unwieldy(value: object) -> bool:
    return isinstance(value, Symbolic) and len(value.text) > _LONGEST


def _is_fixed(node: Node) -> bool:
    return isinstance(node.type, TensorType) and all(isinstance(n, int) for n in node.shape)


class ShapeArithmetic:
    """Evaluates nodes on demand, each at most once."""

    def __init__(self) -> None:
        # The nodes that depend on no input's values.
        self.static: set[Node] = set()
        self._values: dict[Node, Array | None] = {}
        self._lengths: set[Dim] = set()
        self._wholes: dict[Dim, Dim] = {}
        self._flags: set[Dim] = set()  # these are 0 or 1, and keep their spelling in a cast to bool

    def __contains__(self, node: object) -> bool:
        """Whether evaluation has no reason to look at this node's inputs."""
        assert isinstance(node, Node)
        return node in self._values or not (is_small(node) or node in self.static)

    def assume(self, node: Node, value: Array) -> None:
        self.static.add(node)
        self._values[node] = value

    def share(self, node: Node, other: Node) -> None:
        self._values[other] = self.value(node)

    def assume_lengths(self, shape: tuple[Dim, ...]) -> None:
        """The sizes of a real tensor are not negative, whatever their expressions suggest."""
        self._lengths.update(shape)

    def is_nonnegative(self, dim: Dim) -> bool:
        return dim in self._lengths or dims.is_nonnegative(dim)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(b - a):
            return a
        if self.is_nonnegative(a - b):
            return b
        head = dims.minimum(a, b)
        self._wholes.update({head + dims.maximum(x - y, 0): x for x, y in ((a, b), (b, a))})
        return head

    def rejoined(self, total: Dim) -> Dim:
        """`n`, for the sum `min(k, n) + max(n - k, 0)` of an axis that was cut in two."""
        return self._wholes.get(total, total)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(a - b):
            return a
        return b if self.is_nonnegative(b - a) else dims.maximum(a, b)

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """What is assumed inside code that may not run does not hold after it."""
        outer = set(self._lengths)
        yield
        self._lengths = outer

    def below_zero(self, dim: Dim) -> Dim:
        """1 if the value is negative, else 0."""
        if self.is_nonnegative(dim):
            return 0
        return 1 if self.is_nonnegative(-dim - 1) else dims.minimum(dims.maximum(-dim, 0), 1)

    def value(self, node: Node) -> Array | None:
        """An ordinary array if every element is a number, else an array of objects, or None."""
        if node.is_const:
            return node.value
        for step in walk([node], self):
            self._values[step] = self._evaluate(step)
        return self._values.get(node)

    def _evaluate(self, node: Node) -> Array | None:
        if node.op is ops.sizes:
            return _settled(np.array(node.attrs["values"], object).reshape(fixed(node.shape)), node)
        if node.op is VAR or not node.op.pure or not _is_fixed(node):
            return None
        operands = [x.value if x.is_const else self._values.get(x) for x in node.inputs]
        symbolic = any(map(_has_symbols, node.attrs.values()))
        if symbolic or (operands and all(value is None for value in operands)):
            return None
        known = [value for value in operands if value is not None and value.dtype != object]
        if len(known) == len(operands):
            return np.asarray(ops.evaluate(node, known, {}))
        if not all(map(is_small, (node, *node.inputs))):
            return None
        pairs = zip(operands, node.inputs, strict=True)
        elements = [np.full(fixed(x.shape), None) if v is None else v for v, x in pairs]
        result = self._on_elements(node, elements)
        if node.dtype == "bool":
            self._flags.update(x for x in np.ravel(result) if isinstance(x, Symbolic))
        return None if result is None else _settled(np.asarray(result, object), node)

    def _on_elements(self, node: Node, operands: list[Array]) -> Any:
        if node.op is ops.take and operands[1].dtype != object:
            return node.op.evaluate(*operands, **node.attrs)
        operands = [operand.astype(object) for operand in operands]
        if node.op in _MOVES:
            return node.op.evaluate(*operands, **node.attrs)
        rule = self._rule(_REDUCED_BY.get(node.op, node.op), node)
        if rule is None:
            return None

        def apply(*values: Any) -> Any:
            result = None if any(value is None for value in values) else rule(*values)
            return None if is_unwieldy(result) else result

        function = np.frompyfunc(apply, 2 if node.op in _REDUCED_BY else len(operands), 1)
        if node.op not in _REDUCED_BY:
            return function(*operands)
        return functools.reduce(
            lambda x, axis: function.reduce(x, axis, keepdims=True), node.attrs["axes"], operands[0]
        )

    def _rule(self, op: Op, node: Node) -> Callable[..., Any] | None:
        source = node.inputs[-1].dtype
        if source in FLOATS:
            return _float_rule(op, node) if source != "float16" else None
        if op is ops.cast:
            return self._cast_rule(node.dtype)
        if source == "bool" and op in _LOGIC:
            return _LOGIC[op]
        if source not in ("int32", "int64", "bool"):
            return None  # narrow integers wrap
        rules: dict[Op, Callable[..., Any]] = {
            ops.divide: self._divide,
            special.mod: self._modulo,
            ops.minimum: self.minimum,
            ops.maximum: self.maximum,
            ops.equal: lambda a, b: 1 - self._differs(a, b),
            ops.less: self._less,
            ops.less_equal: lambda a, b: 1 - self._less(b, a),
        }
        return rules.get(op, _ARITHMETIC.get(op))

    def _cast_rule(self, dtype: str) -> Callable[[Dim], Any] | None:
        if dtype == "bool":
            return lambda a: a if a in self._flags else self._differs(a, 0)
        if dtype in ("float32", "float64"):
            return lambda a: _Ratio(a, 1) if isinstance(a, Symbolic) else float(a)
        return (lambda a: a + 0) if dtype in ("int32", "int64") else None

    def _less(self, a: Dim, b: Dim) -> Dim:
        if isinstance(a, int) and a < 0 and self.is_nonnegative(b):
            return 1
        if isinstance(b, int) and b <= 0 and self.is_nonnegative(a):
            return 0
        return self.below_zero(a - b)

    def _differs(self, a: Dim, b: Dim) -> Dim:
        return self._less(a, b) + self._less(b, a)

    def _modulo(self, a: Dim, b: Dim) -> Dim | None:
        if b == 0 or not self.is_nonnegative(b):
            return None
        self.assume_lengths((a % b,))
        return a % b

    def _divide(self, a: Dim, b: Dim) -> Dim | None:
        """Integers round towards zero."""
        if b == 0 or not self.is_nonnegative(b):
            return None
        exact = a // b
        return exact if exact * b == a else (a + self.below_zero(a) * (b - 1)) // b


_ARITHMETIC: dict[Op, Callable[..., Dim]] = {
    ops.add: lambda a, b: a + b,
    ops.subtract: lambda a, b: a - b,
    ops.multiply: lambda a, b: a * b,
    ops.negative: lambda a: -a,
    ops.absolute: lambda a: dims.maximum(a, -a),
    ops.where: lambda condition, a, b: condition * a + (1 - condition) * b,
}
_LOGIC: dict[Op, Callable[..., Dim]] = {
    ops.bitwise_not: lambda a: 1 - a,
    ops.bitwise_and: dims.minimum,
    ops.bitwise_or: dims.maximum,
    ops.bitwise_xor: lambda a, b: dims.maximum(a, b) - dims.minimum(a, b),
}
_REDUCED_BY = {
    ops.reduce_sum: ops.add,
    ops.reduce_prod: ops.multiply,
    ops.reduce_min: ops.minimum,
    ops.reduce_max: ops.maximum,
}


def _float_rule(op: Op, node: Node) -> Callable[..., Any] | None:
    """Exporters scale a size in floats and round it. Follow them only where floats are exact."""

    def apply(*values: Any) -> Any:
        if not any(isinstance(value, _Ratio) for value in values):
            attrs = node.attrs if op is node.op else {}
            return op.evaluate(*np.array(values, node.inputs[-1].dtype), **attrs).item()
        ratios = [ratio for ratio in map(_as_ratio, values) if ratio is not None]
        if len(ratios) < len(values):
            return None
        return _round(op, node.dtype, *ratios) if len(ratios) == 1 else _combine(op, *ratios)

    rounding = (ops.floor, ops.ceil, ops.cast)
    return apply if op in (*rounding, ops.add, ops.subtract, ops.multiply, ops.divide) else None


def _as_ratio(value: float | _Ratio) -> _Ratio | None:
    if isinstance(value, _Ratio):
        return value
    if not np.isfinite(value):
        return None
    top, bottom = Fraction(value).as_integer_ratio()
    return _Ratio(top, bottom) if max(abs(top), bottom) <= _EXACT_FACTOR else None


def _round(op: Op, dtype: str, x: _Ratio) -> Any:
    if op is not ops.cast:
        return _Ratio((dims.floordiv if op is ops.floor else dims.ceildiv)(x.top, x.bottom), 1)
    if dtype in ("int32", "int64"):
        whole = x.bottom == 1 or dims.is_nonnegative(x.top)
        towards_zero = dims.maximum(x.top, 0) // x.bottom - dims.maximum(-x.top, 0) // x.bottom
        return x.top // x.bottom if whole else towards_zero
    return x if dtype in ("float32", "float64") else None


def _combine(op: Op, a: _Ratio, b: _Ratio) -> _Ratio | None:
    if any(x.bottom & (x.bottom - 1) for x in (a, b)):
        return None  # an earlier division has rounded
    if op is ops.divide:
        positive = isinstance(b.top, int) and b.top > 0
        return _Ratio(a.top * b.bottom, a.bottom * b.top) if positive else None  # type: ignore[arg-type]
    if op is ops.multiply:
        return _Ratio(a.top * b.top, a.bottom * b.bottom)
    return _Ratio(_ARITHMETIC[op](a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _has_symbols(attr: Any) -> bool:
    return any(map(_has_symbols, attr)) if isinstance(attr, tuple) else isinstance(attr, Symbolic)


def _settled(elements: Array, node: Node) -> Array | None:
    if all(isinstance(value, int | float) for value in elements.flat):
        return elements.astype(node.dtype)
    return None if all(value is None for value in elements.flat) else elements
