"""Conditions on sizes. ONNX has no assertion, but every runtime refuses an impossible Reshape."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from relayq.export.onnx.graph import Claim, Tensor
from relayq.ir import Dim, dims
from relayq.ir.conditions import Condition

if TYPE_CHECKING:
    from relayq.export.onnx.writer import Writer


def checked(w: Writer, output: Tensor, conditions: Iterable[Condition]) -> Tensor:
    """An output that depends on the checks, so that no optimizer drops them."""
    sizes = w.op("Shape", output)
    for condition in conditions:
        # ONNX Runtime would replace a size that comes through a Concat by -1.
        zero = w.op("Reshape", np.zeros(1, np.int64), w.sizes.one(1 + _shortfall(condition)))
        w.claim(Claim.EXACT, zero, condition.problem)  # a runtime's error names the node
        sizes = w.op("Add", sizes, zero)
    return w.op("Reshape", output, sizes, allowzero=1)


def _shortfall(condition: Condition) -> Dim:
    """Zero where it holds, and else positive."""
    size, other = condition.size, condition.other
    if condition.relation == "multiple_of":
        return size if other == 0 else size % other
    distance = dims.maximum(size - other, other - size)
    excess = {
        "equal": distance,
        "not_equal": 1 - distance,
        "at_least": other - size,
        "at_most": size - other,
    }
    return dims.maximum(excess[condition.relation], 0)
