"""The element types that a model computes in. `narrowing.py` decides for float64."""

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, const


def computed_dtype(declared: str) -> str:
    return "float32" if declared == "float16" else declared


def computed_array(value: Array) -> Array:
    return value.astype(np.float32) if value.dtype == np.float16 else value


def rounded_to_bfloat16(x: Node) -> Node:
    """The nearest float32 of 8 bits, by Veltkamp's splitting. Large ones shrink meanwhile."""
    size = ops.absolute(x)
    factor = ops.where(ops.less(const(1.0), size), const(2.0**20), const(1.0))
    small = x / factor
    spread = small * 2.0**16 + small
    rounded = (spread - (spread - small)) * factor
    return ops.where(ops.less(size, const(np.inf, "float32")), rounded, x)
