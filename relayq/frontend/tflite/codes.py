"""Integer forms of the operators for which quantization has none of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayq import ops
from relayq.frontend.tflite.graph import Operator, Scales, Tensor
from relayq.ir import Node
from relayq.passes.quantization.imported.operators import SIGNED_OFFSET, signed
from relayq.passes.quantization.realization.given_rescale import rescale
from relayq.passes.quantization.realization.values import Sum, Term
from relayq.passes.quantization.scales import QParams

REACH = 255  # of a code from its zero point


def has_bytes(operator: Operator) -> bool:
    """Whether all but its indices are codes of 8 bits, each tensor with one scale."""
    ends = (x for x in (*operator.inputs, *operator.outputs) if x and x.dtype != "int32")
    is_coded = (x.dtype.endswith("int8") and x.scales and _is_single(x.scales) for x in ends)
    return all(is_coded) and operator.outputs[0].dtype.endswith("int8")


def _is_single(scales: Scales) -> bool:
    return not scales.scale.ndim and bool(scales.scale > 0)


def centred(x: Node, tensor: Tensor | None) -> tuple[Node, float]:
    """Its steps from zero as int32, and the size of a step."""
    assert tensor is not None and tensor.scales is not None
    return ops.cast(x, dtype="int32") - int(tensor.scales.zero_point), float(tensor.scales.scale)


def term(steps: Node, scale: Any, reach: int) -> Term:
    return Term(steps, 0, np.asarray(scale, np.float64), -reach, reach)


def rounded(operator: Operator, *terms: Term) -> Node:
    """Their sum, as the codes of the operator's result."""
    (result,) = operator.outputs
    assert result.scales is not None
    is_signed, (scale, zero_point) = result.dtype == "int8", result.scales
    qparams = QParams(float(scale), int(zero_point) + SIGNED_OFFSET * is_signed)
    codes = rescale(Sum(terms=terms), qparams, ties_to_even=False)
    return signed(codes) if is_signed else codes
