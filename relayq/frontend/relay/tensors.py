"""Relay's operators on tensors, which users know as `relayq.var`, `relayq.add` and so on."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.relay.arguments import Ints, axes_of, constructor, ints, named, tensor
from relayq.frontend.relay.shapes import reshape_target, slice_span
from relayq.ir import Dim, Node, Op, TensorType, const, dims, variable
from relayq.ir.node import ShapelessVariable, as_operand
from relayq.ir.types import as_dim, as_dtype, require

__all__ = [
    "Tuple", "TupleGetItem", "abs", "add", "broadcast_to", "cast", "ceil", "clip", "concatenate",
    "cos", "divide", "equal", "erf", "exp", "expand_dims", "floor", "full", "greater",
    "greater_equal", "left_shift", "less", "less_equal", "log", "logical_and", "logical_not",
    "logical_or", "max", "maximum", "mean", "min", "minimum", "multiply", "negative", "not_equal",
    "ones", "power", "prod", "reshape", "right_shift", "rsqrt", "sigmoid", "sin", "split", "sqrt",
    "squeeze", "stack", "strided_slice", "subtract", "sum", "take", "tanh", "transpose", "var",
    "variance", "where", "zeros",
]  # fmt: skip

Sizes = Iterable[Dim | str]


@constructor
def var(
    name_hint: str,
    type_annotation: TensorType | str | None = None,
    shape: Sizes | None = None,
    dtype: str = "float32",
) -> Node:
    """An input. A string in `shape` names a symbolic size; a weight may leave its shape out."""
    require(isinstance(name_hint, str), f"a name is a string, not {name_hint!r}")
    if type_annotation is None:
        if shape is None:
            return ShapelessVariable(name_hint, dtype)
        return variable(name_hint, TensorType(shape, dtype))
    require(shape is None, "give a type or a shape, not both")
    if isinstance(type_annotation, str):
        return variable(name_hint, TensorType((), type_annotation))
    require(isinstance(type_annotation, TensorType), "a shape is given as shape=...")
    return variable(name_hint, type_annotation)


class Tuple(tuple[Node, ...]):
    """Several tensors: a function's results, or the parts of a concatenation."""

    def astuple(self) -> Tuple:
        return self


@constructor
def TupleGetItem(tuple_value: Sequence[Node] | Node, index: int) -> Node:
    return tuple_value[index]


def _unary(name: str, op: Callable[[Node], Node]) -> Callable[..., Node]:
    return named(name, lambda data: op(tensor(data)))


def _binary(name: str, op: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return named(name, lambda lhs, rhs: op(*_operands(lhs, rhs)))


def _operands(a: Any, b: Any) -> tuple[Node, Node]:
    """A Python number takes the element type of the tensor beside it."""
    if isinstance(a, int | float):
        return as_operand(a, tensor(b).dtype), b
    return tensor(a), as_operand(b, a.dtype) if isinstance(b, int | float) else tensor(b)


def _truth(x: Node) -> Node:
    return compose.cast(x, "bool")


abs = _unary("abs", ops.absolute)
ceil = _unary("ceil", ops.ceil)
cos = _unary("cos", ops.cos)
erf = _unary("erf", ops.erf)
exp = _unary("exp", ops.exp)
floor = _unary("floor", ops.floor)
log = _unary("log", ops.log)
logical_not = _unary("logical_not", lambda x: ops.bitwise_not(_truth(x)))
negative = _unary("negative", ops.negative)
rsqrt = _unary("rsqrt", lambda x: 1 / ops.sqrt(x))
sigmoid = _unary("sigmoid", ops.sigmoid)
sin = _unary("sin", ops.sin)
sqrt = _unary("sqrt", ops.sqrt)
tanh = _unary("tanh", ops.tanh)

add = _binary("add", ops.add)
divide = _binary("divide", ops.divide)
equal = _binary("equal", ops.equal)
greater = _binary("greater", lambda a, b: ops.less(b, a))
greater_equal = _binary("greater_equal", lambda a, b: ops.less_equal(b, a))
left_shift = _binary("left_shift", ops.left_shift)
less = _binary("less", ops.less)
less_equal = _binary("less_equal", ops.less_equal)
logical_and = _binary("logical_and", lambda a, b: ops.bitwise_and(_truth(a), _truth(b)))
logical_or = _binary("logical_or", lambda a, b: ops.bitwise_or(_truth(a), _truth(b)))
maximum = _binary("maximum", ops.maximum)
minimum = _binary("minimum", ops.minimum)
multiply = _binary("multiply", ops.multiply)
not_equal = _binary("not_equal", lambda a, b: ops.bitwise_not(ops.equal(a, b)))
power = _binary("power", ops.power)
right_shift = _binary("right_shift", ops.right_shift)
subtract = _binary("subtract", ops.subtract)


@constructor
def where(condition: Node, x: Node | float, y: Node | float) -> Node:
    if isinstance(x, int | float) and isinstance(y, int | float):
        x = const(x, const([x, y]).dtype)
    return ops.where(_truth(tensor(condition)), *_operands(x, y))


@constructor
def clip(a: Node, a_min: float, a_max: float) -> Node:
    if compose.is_float(tensor(a)):
        return ops.clip(a, a_min=float(a_min), a_max=float(a_max))
    limits = np.iinfo(a.dtype)
    bounds = (builtins.min(builtins.max(b, limits.min), limits.max) for b in (a_min, a_max))
    return compose.clamp(a, *(const(bound, a.dtype) for bound in bounds))


@constructor
def cast(data: Node, dtype: str) -> Node:
    return ops.cast(data, dtype=as_dtype(dtype))


def _reduced(op: Op, x: Node, axis: Ints | None, keepdims: bool, exclude: bool) -> Node:
    axes = set(range(tensor(x).rank) if axis is None else axes_of(x, axis))
    axes = set(range(x.rank)) - axes if exclude and axis is not None else axes
    result = compose.reduce(op, x, axes)
    return result if keepdims else compose.squeeze(result, *axes)


def _reduction(name: str, op: Op) -> Callable[..., Node]:
    def reduce(
        data: Node, axis: Ints | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Node:
        return _reduced(op, data, axis, keepdims, exclude)

    return named(name, reduce)


max = _reduction("max", ops.reduce_max)
mean = _reduction("mean", ops.mean)
min = _reduction("min", ops.reduce_min)
prod = _reduction("prod", ops.reduce_prod)
sum = _reduction("sum", ops.reduce_sum)


@constructor
def variance(
    data: Node, axis: Ints | None = None, keepdims: bool = False, exclude: bool = False
) -> Node:
    centred = data - _reduced(ops.mean, data, axis, True, exclude)
    return _reduced(ops.mean, centred * centred, axis, keepdims, exclude)


@constructor
def reshape(data: Node, newshape: Sizes | int, allowzero: bool = False) -> Node:
    """0 copies a size, -1 infers one, -2 copies the rest, -3 merges two, -4 splits one in two."""
    codes = tuple(map(as_dim, newshape if isinstance(newshape, Iterable) else [newshape]))
    return ops.reshape(data, shape=reshape_target(tensor(data).shape, codes, allowzero))


@constructor
def transpose(data: Node, axes: Sequence[int] | None = None) -> Node:
    rank = tensor(data).rank
    return ops.transpose(data, axes=range(rank)[::-1] if axes is None else axes_of(data, axes))


@constructor
def squeeze(data: Node, axis: Ints | None = None) -> Node:
    ones = [index for index, size in enumerate(tensor(data).shape) if size == 1]
    return compose.squeeze(data, *(ones if axis is None else ints(axis)))


@constructor
def expand_dims(data: Node, axis: int, num_newaxis: int = 1) -> Node:
    require(num_newaxis >= 0, "num_newaxis is negative")
    first = compose.from_front(axis, tensor(data).rank + 1)
    return compose.unsqueeze(data, *range(first, first + num_newaxis))


@constructor
def broadcast_to(data: Node, shape: Sizes) -> Node:
    return ops.broadcast_to(data, shape=tuple(map(as_dim, shape)))


@constructor
def full(fill_value: Node | float, shape: Sizes = (), dtype: str = "") -> Node:
    value = fill_value if isinstance(fill_value, Node) else const(fill_value, dtype or None)
    return broadcast_to(compose.cast(value, as_dtype(dtype or value.dtype)), shape)


def zeros(shape: Sizes, dtype: str = "float32") -> Node:
    return full(0, shape, dtype)


def ones(shape: Sizes, dtype: str = "float32") -> Node:
    return full(1, shape, dtype)


def _parts(data: Iterable[Node]) -> list[Node]:
    require(isinstance(data, list | tuple) and data, "it takes a list of one tensor or more")
    return [tensor(part) for part in data]


@constructor
def concatenate(data: Sequence[Node], axis: int) -> Node:
    return compose.concatenate(_parts(data), axis)


@constructor
def stack(data: Sequence[Node], axis: int) -> Node:
    return compose.stack(_parts(data), axis)


@constructor
def split(data: Node, indices_or_sections: Ints, axis: int = 0) -> Tuple:
    """That many equal parts, or the parts between the given indices."""
    size = tensor(data).shape[compose.from_front(axis, data.rank)]
    if isinstance(indices_or_sections, Iterable):
        edges = itertools.pairwise((0, *ints(indices_or_sections), size))
        return Tuple(compose.split(data, axis, [end - begin for begin, end in edges]))
    count = indices_or_sections
    even = count > 0 and dims.may_equal(size % count, 0)
    require(even, f"an axis of size {size} does not make {count} equal parts")
    # The reshape refuses a symbolic size that turns out not to divide.
    axis %= data.rank
    whole = compose.reshape(
        data, (*data.shape[:axis], size // count * count, *data.shape[axis + 1 :])
    )
    return Tuple(compose.split(whole, axis, [size // count] * count))


@constructor
def strided_slice(
    data: Node,
    begin: Sequence[int | None],
    end: Sequence[int | None],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
) -> Node:
    """As Python slices. With the mode "size", `end` holds counts, and -1 means all the rest."""
    require(slice_mode in ("end", "size"), f"slice_mode is 'end' or 'size', not {slice_mode!r}")
    columns = (begin, end, strides or ())
    count = builtins.max(map(len, columns))
    chosen = axes_of(tensor(data), range(count) if axes is None else axes)
    require(count <= len(chosen) == len(set(chosen)), "each slice needs an axis of its own")
    spans = {}
    for axis, (first, last, step) in zip(chosen, itertools.zip_longest(*columns), strict=False):
        size = data.shape[axis]
        if slice_mode == "end":
            spans[axis] = slice_span(size, first, last, 1 if step is None else step)
        else:
            start, rest, _ = slice_span(size, first, None, 1)
            spans[axis] = (start, rest if last is None or last < 0 else dims.minimum(last, rest), 1)
    return compose.window(data, spans)


@constructor
def take(data: Node, indices: Node, axis: int | None = None, mode: str = "clip") -> Node:
    """Indices out of range are clipped, or wrapped ("wrap"), or an error ("fast")."""
    require(mode in ("clip", "wrap", "fast"), f"mode is 'clip', 'wrap' or 'fast', not {mode!r}")
    data = compose.flatten(tensor(data)) if axis is None else tensor(data)
    axis = compose.from_front(axis or 0, data.rank)
    require(not compose.is_float(tensor(indices)), "indices must be integers")
    indices = indices if indices.dtype == "int32" else compose.cast(indices, "int64")
    size = compose.size_scalar(data.shape[axis], indices.dtype)
    if mode == "clip":
        indices = compose.clamp(indices, const(0, indices.dtype), size - 1)
    elif mode == "wrap":
        indices = compose.modulo(indices, size)
    return ops.take(data, indices, axis=axis)
