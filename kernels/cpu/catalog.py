"""Which kernel runs which operator."""

from relayq.ir import Node
from relayq.kernels.common.kernel import anchor_of
from relayq.kernels.cpu.attention import Attention
from relayq.kernels.cpu.conv import Conv, ConvTranspose
from relayq.kernels.cpu.dense import Dense, DenseBlocks, DenseInt4, MatMul
from relayq.kernels.cpu.depthwise import Depthwise
from relayq.kernels.cpu.elementwise import Elementwise
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.nonzero import NonZero
from relayq.kernels.cpu.pool import Pool
from relayq.kernels.cpu.recurrent import Recurrent
from relayq.kernels.cpu.reduce import Reduce
from relayq.kernels.cpu.roi_align import RoiAlign
from relayq.kernels.cpu.row_codes import QuantizeRows
from relayq.kernels.cpu.rows import Rowwise
from relayq.kernels.cpu.scan import Scan
from relayq.kernels.cpu.scatter import ScatterElements, ScatterSlices
from relayq.kernels.cpu.search import Search
from relayq.kernels.cpu.suppression import NonMaxSuppression
from relayq.kernels.cpu.take import Take
from relayq.kernels.cpu.top_k import TopK
from relayq.kernels.cpu.winograd import Winograd

# The first that supports a node runs it, so special cases come before general ones.
KERNELS: list[type[Kernel]] = [
    DenseInt4,
    DenseBlocks,
    Dense,
    Depthwise,
    Winograd,
    Conv,
    ConvTranspose,
    MatMul,
    Attention,
    Pool,
    Reduce,
    Rowwise,
    QuantizeRows,
    Take,
    ScatterElements,
    ScatterSlices,
    Scan,
    Search,
    TopK,
    NonZero,
    NonMaxSuppression,
    RoiAlign,
    Recurrent,
]


def kernel_for(node: Node, isa: Isa) -> type[Kernel] | None:
    """The kernel for a node of a fused graph, if there is one."""
    anchor = anchor_of(node)
    if anchor is None:
        return Elementwise
    able = (kind for kind in KERNELS if anchor.op in kind.ops and kind.supports(anchor))
    return next((kind for kind in able if kind.is_preferred(anchor, isa)), None)
