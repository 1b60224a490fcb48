"""Softmax in integers: a table of exponentials, a sum and a division."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node, const
from relayq.passes.quantization.realization.values import Term

_BITS = 15


def is_short(length: Dim) -> bool:
    """Whether so many exponentials add up within int32."""
    return isinstance(length, int) and 0 < length < 1 << 15


def has_integer_softmax(node: Node) -> bool:
    is_plain = node.op is ops.softmax and node.dtype == "float32"
    return is_plain and is_short(node.shape[node.attrs["axis"]])


def integer_softmax(codes: Node, scale: float, axis: int) -> Term:
    """Of 8-bit codes. A difference from the largest has no zero point, and takes 256 values."""
    top = ops.reduce_max(codes, axes=(axis,))
    distances = ops.cast(top, dtype="int32") - ops.cast(codes, dtype="int32")
    table = np.rint(np.exp(-scale * np.arange(256)) * 2**_BITS)
    weights = ops.take(const(table, "int32"), distances, axis=0)
    total = ops.reduce_sum(weights, axes=(axis,))
    shares = (weights * 2**_BITS + ops.right_shift(total, const(1))) / total
    return Term(shares, 0, np.asarray(2.0**-_BITS), 0, 2**_BITS)
