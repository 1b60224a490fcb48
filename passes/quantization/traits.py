"""Questions about one node that every phase of quantization asks."""

from relayq import ops
from relayq.ir import Fusion, Node, Role, TensorType
from relayq.ops import qnn

MOVES = (Role.SAME_SCALE, Role.JOIN)


def is_float32(node: Node) -> bool:
    return isinstance(node.type, TensorType) and node.dtype == "float32"


def is_elementwise(node: Node) -> bool:
    return node.op.fusion is Fusion.ELEMENTWISE and node.op.pure


def has_rows(layer: Node) -> bool:
    """Whether each result is one row of inputs times one of weights."""
    return layer.op in (ops.dense, ops.conv)


def is_convolution(node: Node) -> bool:
    return node.op in (ops.conv, qnn.conv)


def is_depthwise(layer: Node) -> bool:
    return is_convolution(layer) and layer.inputs[1].shape[1] == 1 and layer.attrs["groups"] > 1


def variable_inputs(node: Node) -> list[Node]:
    return [operand for operand in node.inputs if not operand.is_const]


def is_pointwise(node: Node) -> bool:
    """Elementwise, with no constant that differs from one element to the next."""
    return is_elementwise(node) and all(
        operand.value.size == 1 if operand.is_const else operand.shape == node.shape
        for operand in node.inputs
    )


def ceiling_of(node: Node) -> float | None:
    """The top of a clamp from zero, such as ReLU6."""
    is_clamp = node.op is ops.clip and node.attrs["a_min"] == 0 < node.attrs["a_max"]
    return float(node.attrs["a_max"]) if is_clamp else None
