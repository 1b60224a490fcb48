"""Recognise normalisation by the root mean square."""

from relayq import ops
from relayq.ir import Node, Uses
from relayq.passes.simplification.matching import constant
from relayq.passes.simplification.polynomials import (
    ARITHMETIC,
    expand,
    has_scalar_terms,
    is_private,
    nearby,
    snapped,
    term,
)
from relayq.passes.simplification.rounding import rounding_rule

_SQUARE, _QUOTIENT = term(square=1), term(x=1, root=-1)


@rounding_rule(ops.multiply, ops.divide)
def recognise_rms_norm(node: Node, uses: Uses) -> Node | None:
    """Whatever multiplies out to k * x / sqrt(mean(x * x) + epsilon), along the last axis."""
    root = next((n for n in nearby(node, ARITHMETIC) if n.op is ops.sqrt), None)
    mean = root and next((n for n in nearby(root.inputs[0], ARITHMETIC) if n.op is ops.mean), None)
    if root is None or mean is None or mean.attrs["axes"] != (node.rank - 1,):
        return None
    (square,) = mean.inputs
    if square.op is not ops.multiply or len({*square.inputs}) > 1 or square.type != node.type:
        return None
    x = square.inputs[0]
    spread = expand(root.inputs[0], {mean: "square"}) or {}
    whole = expand(node, {x: "x", root: "root"}) or {}
    if not (has_scalar_terms(spread, _SQUARE, ()) and has_scalar_terms(whole, _QUOTIENT)):
        return None
    if spread[_SQUARE] != 1 or spread[()] < 0 or not is_private(node, x, uses):
        return None
    result, gain = ops.rms_norm(x, epsilon=float(spread[()])), snapped(whole[_QUOTIENT])
    return result if gain == 1 else result * constant(gain, x.dtype)
