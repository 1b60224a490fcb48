"""Which CUDA kernel runs which operator."""

from relayq.ir import Node
from relayq.kernels.common.kernel import anchor_of
from relayq.kernels.cuda.attention import Attention
from relayq.kernels.cuda.int4 import DenseInt4
from relayq.kernels.cuda.kernel import Kernel
from relayq.kernels.cuda.layers import Conv, ConvTranspose, Dense, MatMul, Stem
from relayq.kernels.cuda.movement import Elementwise, Take
from relayq.kernels.cuda.normalize import Normalize
from relayq.kernels.cuda.reduce import Depthwise, Pool, Reduce

# Special cases come before general ones.
KERNELS: list[type[Kernel]] = [
    *(DenseInt4, Dense, Depthwise, Stem, Conv, ConvTranspose, MatMul),
    *(Attention, Pool, Reduce, Normalize, Take),
]


def kernel_for(node: Node) -> type[Kernel] | None:
    if (anchor := anchor_of(node)) is None:
        return Elementwise
    return next((k for k in KERNELS if anchor.op in k.ops and k.supports(anchor)), None)
