"""The element types that a model computes in. `narrowing.py` decides for float64."""

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, const
from relayq.ir.types import as_dtype

# The range of each. They are held in bytes, so only operators that know of them may read them.
FOUR_BITS = {"int4": (-8, 7), "uint4": (0, 15)}
_COMPUTED = {"float16": "float32", "int4": "int8", "uint4": "uint8"}


def computed_dtype(declared: str) -> str:
    return _COMPUTED.get(declared, declared)


def declared_dtype(value: Array) -> str:
    return value.dtype.name if value.dtype.name in FOUR_BITS else as_dtype(value.dtype)


def computed_array(value: Array) -> Array:
    return value.astype(computed_dtype(value.dtype.name), copy=False)


def rounded_to_bfloat16(x: Node) -> Node:
    """The nearest float32 of 8 bits, by Veltkamp's splitting. Large ones shrink meanwhile."""
    size = ops.absolute(x)
    factor = ops.where(ops.less(const(1.0), size), const(2.0**20), const(1.0))
    small = x / factor
    spread = small * 2.0**16 + small
    rounded = (spread - (spread - small)) * factor
    return ops.where(ops.less(size, const(np.inf, "float32")), rounded, x)
