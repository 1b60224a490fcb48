"""Operators that measure a row, as reductions and arithmetic, for a device that has only those."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.ir import ITEM, Node, Uses, const, rule
from relayq.ops import qnn
from relayq.passes.base import RulePass


@rule(ops.softmax, ops.log_softmax)
def expand_softmax(node: Node, uses: Uses) -> Node:
    (x,), axes = node.inputs, (node.attrs["axis"],)
    shifted = x - ops.reduce_max(x, axes=axes)
    total = ops.reduce_sum(weights := ops.exp(shifted), axes=axes)
    return weights / total if node.op is ops.softmax else shifted - ops.log(total)


@rule(ops.layer_norm, ops.rms_norm)
def expand_norm(node: Node, uses: Uses) -> Node:
    (x,), axes = node.inputs, (node.rank - 1,)
    x = x - ops.mean(x, axes=axes) if node.op is ops.layer_norm else x
    return x / ops.sqrt(ops.mean(x * x, axes=axes) + node.attrs["epsilon"])


@rule(ITEM)
def expand_row_codes(node: Node, uses: Uses) -> Node | None:
    """The steps of `qnn.row_parameters`, so that the codes are the same to the bit."""
    if node.inputs[0].op is not qnn.quantize_rows:
        return None
    (x,), zero = node.inputs[0].inputs, const(0.0)
    low = ops.minimum(ops.reduce_min(x, axes=(x.rank - 1,)), zero)
    high = ops.maximum(ops.reduce_max(x, axes=(x.rank - 1,)), zero)
    scale = ops.maximum(high * (1 / 255) - low * (1 / 255), const(np.finfo(np.float32).tiny))
    zero_point = qnn.quantize(-low, scale, const(0, "uint8"))
    return (qnn.quantize(x, scale, zero_point), scale, zero_point)[node.attrs["index"]]


class ExpandRowOperators(RulePass):
    rules = (expand_softmax, expand_norm, expand_row_codes)
