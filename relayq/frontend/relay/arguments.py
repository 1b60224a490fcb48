"""Read the arguments of Relay's constructors, which allow several spellings."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from relayq.errors import Error
from relayq.frontend import compose
from relayq.ir import Node, Shape
from relayq.ir.node import ShapelessVariable
from relayq.ir.types import require
from relayq.ops.movement import Padding

P = ParamSpec("P")
T = TypeVar("T")
Ints = int | Sequence[int]


def constructor(make: Callable[P, T]) -> Callable[P, T]:
    """Whatever is wrong with a call's arguments is an `Error` that names the call."""

    @functools.wraps(make)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return make(*args, **kwargs)
        except (Error, TypeError, ValueError, LookupError, ArithmeticError) as problem:
            raise Error(f"{checked.__name__}: {problem}") from None

    return checked


def named(name: str, make: Callable[..., Node]) -> Callable[..., Node]:
    """A constructor that is one of a family."""
    make.__name__ = make.__qualname__ = name
    return constructor(make)


def tensor(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    several = isinstance(value, tuple) and all(isinstance(item, Node) for item in value)
    hint = "pick one result with [0]" if several else "wrap it in relayq.const"
    raise Error(f"it takes a tensor expression, not {type(value).__name__}: {hint}")


def ints(values: Ints, count: int | None = None) -> tuple[int, ...]:
    """A sequence of integers. With `count`, a single one stands for that many."""
    items = tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))
    items = items * count if count is not None and len(items) == 1 else items
    require(count in (None, len(items)), f"{values!r} must be one integer or {count}")
    return items


def axes_of(x: Node, axes: Ints) -> tuple[int, ...]:
    return tuple(compose.from_front(axis, x.rank) for axis in ints(axes))


def padding_pairs(padding: Ints, rank: int) -> Padding:
    """One amount, one for each axis, or those before each axis and then those after."""
    amounts = ints(padding)
    amounts = amounts if len(amounts) == 2 * rank else ints(amounts, rank) * 2
    return tuple(zip(amounts[:rank], amounts[rank:], strict=True))


def is_shapeless(value: Node) -> bool:
    return isinstance(value, ShapelessVariable) and not value.is_settled


def with_shape(value: Node, shape: Shape) -> Node:
    """The value, which takes this shape if it is a variable that has none."""
    if isinstance(value, ShapelessVariable) and not value.is_settled:
        value.settle(shape)
    return tensor(value)


def in_order(x: Node, layout: str, wanted: str) -> Node:
    """Transpose from one layout to another, each a letter for every axis."""
    return compose.transpose(x, permutation(layout, wanted, x.rank))


def permutation(layout: str, wanted: str, rank: int) -> tuple[int, ...]:
    known = sorted(layout) == sorted(wanted)
    require(known, f"the layouts {layout!r} and {wanted!r} must have the same letters")
    require(len(layout) == rank, f"the layout {layout!r} does not fit a tensor of rank {rank}")
    return tuple(map(layout.index, wanted))


def require_same_dtype(out_dtype: str, x: Node) -> None:
    if out_dtype not in ("", None, x.dtype):
        raise Error(f"out_dtype must be {x.dtype}; for an integer layer, use relayq.quantize")
