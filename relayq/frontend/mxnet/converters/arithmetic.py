"""Elementwise arithmetic. MXNet spells each operation in many ways, and has no booleans."""

import math
from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.registry import CONVERTERS, Converter, computed_as, converts, supports
from relayq.frontend.relay import tensors
from relayq.ir import Node
from relayq.ops import special

Unary = Callable[[Node], Node]
Binary = Callable[[Node, Node], Node]


def masked(x: Node, keep: Node, otherwise: float) -> Node:
    return tensors.where(keep, x, compose.scalar(otherwise, x))


def _sign(x: Node) -> Node:
    above, below = tensors.greater(x, 0), tensors.less(x, 0)
    return compose.cast(above, x.dtype) - compose.cast(below, x.dtype)


def _truncate(x: Node) -> Node:
    return tensors.where(tensors.less(x, 0), ops.ceil(x), ops.floor(x))


def _round(x: Node) -> Node:
    """Halves go away from zero."""
    whole = _truncate(x)
    return tensors.where(ops.equal(x, whole), x, whole + _truncate((x - whole) * 2))


def _hypot(a: Node, b: Node) -> Node:
    """The squares may be beyond float32 where the root is not."""
    a, b = (compose.cast(x, "float64") for x in (a, b))
    return ops.sqrt(a * a + b * b)


def _modulo(a: Node, b: Node) -> Node:
    return masked(special.mod(a, b), tensors.not_equal(b, 0), 0)


def _logical_xor(a: Node, b: Node) -> Node:
    return ops.bitwise_xor(compose.cast(a, "bool"), compose.cast(b, "bool"))


_UNARY: dict[str, Unary] = {
    "abs": ops.absolute,
    "arccos": special.acos,
    "arccosh": special.acosh,
    "arcsin": special.asin,
    "arcsinh": special.asinh,
    "arctan": special.atan,
    "arctanh": special.atanh,
    "ceil": ops.ceil,
    "cos": ops.cos,
    "cosh": special.cosh,
    "erf": ops.erf,
    "exp": ops.exp,
    "expm1": special.expm1,
    "fix": _truncate,
    "floor": ops.floor,
    "log": ops.log,
    "log10": lambda x: ops.log(x) / math.log(10),
    "log1p": special.log1p,
    "log2": lambda x: ops.log(x) / math.log(2),
    "logical_not": tensors.logical_not,
    "negative": ops.negative,
    "reciprocal": lambda x: 1 / x,
    "round": _round,
    "rsqrt": tensors.rsqrt,
    "sign": _sign,
    "sin": ops.sin,
    "sinh": special.sinh,
    "sqrt": ops.sqrt,
    "square": lambda x: x * x,
    "tan": special.tan,
    "trunc": _truncate,
    "_contrib_div_sqrt_dim": lambda x: x / ops.sqrt(compose.size_scalar(x.shape[-1], x.dtype)),
}

# By the stem of `_plus`, `_Plus`, `_plus_scalar` and `_PlusScalar`, with the other spellings.
_BINARY: dict[str, tuple[Binary, str]] = {
    "plus": (ops.add, "elemwise_add broadcast_add broadcast_plus _add _grad_add _npi_add"),
    "minus": (ops.subtract, "elemwise_sub broadcast_sub broadcast_minus _sub _npi_subtract"),
    "mul": (ops.multiply, "elemwise_mul broadcast_mul _npi_multiply"),
    "div": (ops.divide, "elemwise_div broadcast_div"),
    "mod": (_modulo, "broadcast_mod"),
    "power": (ops.power, "broadcast_power"),
    "maximum": (ops.maximum, "broadcast_maximum"),
    "minimum": (ops.minimum, "broadcast_minimum"),
    "hypot": (_hypot, "broadcast_hypot"),
    "equal": (tensors.equal, "broadcast_equal"),
    "not_equal": (tensors.not_equal, "broadcast_not_equal"),
    "greater": (tensors.greater, "broadcast_greater"),
    "greater_equal": (tensors.greater_equal, "broadcast_greater_equal"),
    "lesser": (tensors.less, "broadcast_lesser"),
    "lesser_equal": (tensors.less_equal, "broadcast_lesser_equal"),
    "logical_and": (tensors.logical_and, "broadcast_logical_and"),
    "logical_or": (tensors.logical_or, "broadcast_logical_or"),
    "logical_xor": (_logical_xor, "broadcast_logical_xor"),
}


def _of_one(function: Unary) -> Converter:
    return lambda x: compose.cast(function(x), x.dtype)


def _of_two(function: Binary) -> Converter:
    return lambda a, b: compose.cast(function(a, b), a.dtype)


def _with_scalar(function: Binary, *, scalar_first: bool = False) -> Converter:
    def converter(x: Node, *, scalar: float, is_int: bool = False) -> Node:
        number = compose.scalar(scalar, x)
        return compose.cast(function(number, x) if scalar_first else function(x, number), x.dtype)

    return converter


CONVERTERS.update({name: _of_one(function) for name, function in _UNARY.items()})
for _stem, (_function, _others) in _BINARY.items():
    _old = _stem.title().replace("_", "")
    converts(f"_{_stem}", f"_{_old}", *_others.split())(_of_two(_function))
    converts(f"_{_stem}_scalar", f"_{_old}Scalar")(_with_scalar(_function))
    if _stem in ("minus", "div", "mod", "power"):
        converts(f"_r{_stem}_scalar", f"_R{_old}Scalar")(_with_scalar(_function, scalar_first=True))


@converts("add_n", "ElementWiseSum")
def add_n(first: Node, *others: Node) -> Node:
    return sum(others, first)


@converts("clip")
def clip(x: Node, *, a_min: float, a_max: float) -> Node:
    supports(a_min <= a_max, "an a_min above a_max")
    return tensors.clip(x, a_min, a_max)


@converts("where")
def where(condition: Node, a: Node, b: Node) -> Node:
    """A vector of conditions chooses whole rows."""
    rows = compose.along(condition, 0, a.rank) if condition.rank == 1 else condition
    return tensors.where(rows, a, b)


@converts("Cast", "cast")
def cast(x: Node, *, dtype: str) -> Node:
    return compose.cast(x, computed_as(dtype))


@converts("amp_cast")
def mixed_precision_cast(x: Node, *, dtype: str) -> Node:
    return x


@converts("amp_multicast")
def mixed_precision_casts(*inputs: Node, num_outputs: int, cast_narrow: bool = False) -> list[Node]:
    return list(inputs)
