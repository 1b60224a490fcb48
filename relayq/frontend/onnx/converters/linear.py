"""Matrix products."""

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.ir import Node
from relayq.ir.types import require


def _is_weight(call: Call, x: Node) -> bool:
    fixed = all(isinstance(size, int) for size in x.shape)
    return x.rank == 2 and fixed and compose.is_float(x) and call.builder.is_static(x)


def _rows_first(weight: Node) -> Node:
    """Packed weights stay so only if the layer reads them directly."""
    is_packed = weight.op is ops.transpose and weight.inputs[0].op is ops.blocks.dequantize
    return weight.inputs[0] if is_packed else compose.transpose(weight, (1, 0))


@converts("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    if b.rank == 1:
        return compose.squeeze(matmul(call, a, compose.unsqueeze(b, 1)), -1)
    if _is_weight(call, b):
        return ops.dense(a, _rows_first(b))
    if a.rank == 1:
        return compose.squeeze(matmul(call, compose.unsqueeze(a, 0), b), -2)
    if _is_weight(call, a) and not call.builder.is_static(b):
        return compose.move_axis(ops.dense(compose.move_axis(b, -1, -2), a), -1, -2)
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(
    call: Call,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Node:
    require(a.rank >= 1 and b.rank == 2, f"it cannot multiply {a.type} by {b.type}")
    a = compose.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    if transB and _is_weight(call, b):
        y = ops.dense(a, b)
    else:
        y = matmul(call, a, compose.transpose(b, (1, 0)) if transB else b)
    if not compose.is_float(y) and (alpha % 1 or beta % 1):
        y, c = compose.cast(y, "float64"), c and compose.cast(c, "float64")
    y = compose.scaled(y, alpha)
    return compose.cast(y if c is None or beta == 0 else y + compose.scaled(c, beta), a.dtype)
