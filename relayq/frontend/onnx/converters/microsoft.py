"""The operators that ONNX Runtime's quantizer writes in its own domain, `com.microsoft`.

Each is a standard operator between conversions. A quantized tensor is three operands: codes, a
scale and a zero point.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import NodeProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts_microsoft
from relayq.frontend.onnx.converters import linear, recurrent, windows
from relayq.frontend.onnx.converters.quantized import (
    dequantize_linear,
    dynamic_quantize_linear,
    integer_bias,
    matmul_integer,
    quantize_linear,
)
from relayq.ir import Node, const
from relayq.ir.types import require

Operand = Node | None


def _three(operands: Sequence[Operand]) -> tuple[Node, Node, Operand]:
    codes, scale, zero_point = (*operands, None, None, None)[:3]
    require(codes and scale, "an input or a scale is missing")
    assert codes is not None
    assert scale is not None
    return codes, scale, zero_point


def _between_conversions(
    call: Call, operands: Sequence[Operand], count: int, compute: Callable[..., Node]
) -> Node:
    """`count` quantized tensors come first, and then the result's scale and zero point."""
    tensors = [_three(operands[3 * index :]) for index in range(count)]
    y = compute(*(dequantize_linear(call, *tensor) for tensor in tensors))
    _, scale, zero_point = _three([y, *operands[3 * count :]])
    return quantize_linear(call, y, scale, zero_point or const(0, tensors[0][0].dtype))


@converts_microsoft("QLinearAdd", "QLinearMul")
def binary(call: Call, *operands: Operand) -> Node:
    op = ops.add if call.op_type == "QLinearAdd" else ops.multiply
    return _between_conversions(call, operands, 2, op)


@converts_microsoft("QLinearSigmoid")
def sigmoid(call: Call, *operands: Operand) -> Node:
    return _between_conversions(call, operands, 1, ops.sigmoid)


@converts_microsoft("QLinearLeakyRelu")
def leaky_relu(call: Call, *operands: Operand, alpha: float = 0.01) -> Node:
    return _between_conversions(call, operands, 1, lambda x: ops.leaky_relu(x, alpha=alpha))


@converts_microsoft("QLinearWhere")
def where(call: Call, condition: Node, *operands: Operand) -> Node:
    return _between_conversions(call, operands, 2, lambda a, b: ops.where(condition, a, b))


@converts_microsoft("QLinearSoftmax")
def softmax(call: Call, *operands: Operand, opset: int, axis: int = -1) -> Node:
    def compute(x: Node) -> Node:
        first = compose.from_front(axis, x.rank)
        rows = x if opset >= 13 else compose.flatten(x, first)
        return compose.reshape(ops.softmax(rows, axis=first), x.shape)

    return _between_conversions(call, operands, 1, compute)


@converts_microsoft("QLinearConcat")
def concat(call: Call, scale: Node, zero_point: Node, *parts: Operand, axis: int) -> Node:
    def compute(*floats: Node) -> Node:
        return compose.concatenate(floats, compose.from_front(axis, floats[0].rank))

    require(parts and len(parts) % 3 == 0, "each part needs a scale and a zero point")
    return _between_conversions(call, [*parts, scale, zero_point], len(parts) // 3, compute)


@converts_microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def average_pool(call: Call, *operands: Operand, channels_last: int = 0, **pool: Any) -> Node:
    def compute(x: Node) -> Node:
        axis = -1 if channels_last else 1
        x = compose.move_axis(x, axis, 1)
        if call.op_type == "QLinearAveragePool":
            return compose.move_axis(windows.average_pool(call, x, **pool), 1, axis)
        return compose.move_axis(compose.reduce(ops.mean, x, range(2, x.rank)), 1, axis)

    return _between_conversions(call, operands, 1, compute)


@converts_microsoft("QGemm")
def gemm(
    call: Call, *operands: Operand, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Node:
    """Without a scale for it, the result is float. `alpha` scales the bias too."""
    a, b = _three(operands), _three(operands[3:])
    bias, scale, zero_point = (*operands[6:], None, None, None)[:3]
    floats = dequantize_linear(call, *a), dequantize_linear(call, *b, axis=0 if transB else 1)
    offset = bias and integer_bias(bias, a[1], b[1])
    y = linear.gemm(call, *floats, offset, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return quantize_linear(call, y, scale, zero_point or const(0, a[0].dtype)) if scale else y


@converts_microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    call: Call, a: Node, b: Node, a_scale: Node, b_scale: Node, *rest: Operand
) -> Node:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    y = compose.cast(matmul_integer(call, a, b, a_zero, b_zero), a_scale.dtype) * (
        a_scale * b_scale
    )
    return y + bias if bias else y


@converts_microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(call: Call, a: Node, b: Node, b_scale: Node, *rest: Operand) -> Node:
    codes, scale, zero_point = dynamic_quantize_linear(call, a)
    return matmul_to_float(call, codes, b, scale, b_scale, zero_point, *rest)


@converts_microsoft("DynamicQuantizeLSTM")
def dynamic_lstm(call: Call, x: Node, *operands: Operand, **attrs: Any) -> list[Node]:
    """In float, on the dequantized weights: no kernel rounds a state as ONNX Runtime does."""
    require(len(operands) == 11, "it takes 12 inputs")
    matrices = []
    for codes, scale, zero_point in (operands[0], *operands[7:9]), (operands[1], *operands[9:]):
        codes, scale, zero_point = _three([codes, scale, zero_point])
        # One value for each direction, or for each of its gates' outputs.
        parameters = (
            p and compose.reshape(p, (p.shape[0], 1, *(p.shape[1:] or (1,))))
            for p in (scale, zero_point)
        )
        weight = dequantize_linear(call, *_three([codes, *parameters]))
        matrices.append(compose.transpose(weight, (0, 2, 1)))
    standard = Call(call.scope, NodeProto(op_type="LSTM", output=call.proto.output), call.origin)
    standard.proto.name = call.proto.name
    return recurrent.recurrent_layer(standard, x, matrices[0], matrices[1], *operands[2:7], **attrs)
