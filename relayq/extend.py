"""What it takes to add an operator from outside the package. `docs/extending.md` explains it."""

import numpy as np

from relayq.ir import Fusion, Node, Op, Role, TensorType
from relayq.kernels.cpu.rows import row_kernel
from relayq.ops.elementwise import elementwise
from relayq.passes.quantization.annotation.annotate_rules import Need, annotate_rule
from relayq.passes.quantization.realization.integer_forms import realize_rule
from relayq.passes.quantization.realization.values import Codes, Sum, Term

__all__ = [
    "Codes",
    "Fusion",
    "Need",
    "Node",
    "Op",
    "Role",
    "TensorType",
    "annotate_rule",
    "elementwise",
    "realize_rule",
    "row_kernel",
    "scaled",
]


def scaled(integers: Node, scale: float, low: int, high: int) -> Sum:
    """A realize rule's result: int32 values from `low` to `high` that stand for `scale` each.

    Whatever reads them rescales or dequantizes them, in the kernel that made them.
    """
    return Sum(terms=(Term(integers, 0, np.asarray(scale, np.float64), low, high),))
