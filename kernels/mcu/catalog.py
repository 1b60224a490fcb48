"""Which kernel runs which operator on a microcontroller."""

from relayq.ir import Node, TensorType
from relayq.kernels.common.kernel import anchor_of
from relayq.kernels.mcu.kernel import Elementwise, Kernel, Take
from relayq.kernels.mcu.layers import Depthwise, Layer
from relayq.kernels.mcu.reductions import MatMul, Pool, Reduce, Search

# Special cases come before general ones.
KERNELS: list[type[Kernel]] = [Depthwise, Layer, Pool, Reduce, Search, MatMul, Take]


def kernel_for(node: Node) -> type[Kernel] | None:
    if (anchor := anchor_of(node)) is None:
        return Elementwise
    able = (kind for kind in KERNELS if anchor.op in kind.ops and kind.supports(anchor))
    return next(able, None) if isinstance(node.type, TensorType) else None
