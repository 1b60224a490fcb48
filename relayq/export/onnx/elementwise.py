"""Operators that work element by element, and those that reduce."""

from __future__ import annotations

import math

import numpy as np

from relayq import ops
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, emits, fuses, ints, like
from relayq.ir import Node
from relayq.ir.types import require
from relayq.ops import rotation, special
from relayq.passes.simplification.matching import scalar

# Operators that ONNX has with the same operands and attributes.
_SAME = {
    ops.subtract: "Sub", ops.multiply: "Mul", ops.divide: "Div", ops.power: "Pow",
    ops.maximum: "Max", ops.minimum: "Min", ops.equal: "Equal", ops.less: "Less",
    ops.less_equal: "LessOrEqual", ops.negative: "Neg", ops.absolute: "Abs", ops.sqrt: "Sqrt",
    ops.exp: "Exp", ops.log: "Log", ops.erf: "Erf", ops.tanh: "Tanh", ops.sin: "Sin",
    ops.cos: "Cos", ops.floor: "Floor", ops.ceil: "Ceil", ops.rint: "Round",
    ops.sigmoid: "Sigmoid", ops.leaky_relu: "LeakyRelu", ops.softmax: "Softmax",
    ops.log_softmax: "LogSoftmax", ops.matmul: "MatMul", special.softplus: "Softplus",
    special.tan: "Tan", special.asin: "Asin", special.acos: "Acos", special.atan: "Atan",
    special.sinh: "Sinh", special.cosh: "Cosh", special.asinh: "Asinh", special.acosh: "Acosh",
    special.atanh: "Atanh",
}  # fmt: skip
_LOGIC = {
    ops.bitwise_and: "And",
    ops.bitwise_or: "Or",
    ops.bitwise_xor: "Xor",
    ops.bitwise_not: "Not",
}
_REDUCTIONS = {
    ops.reduce_sum: "ReduceSum", ops.reduce_prod: "ReduceProd", ops.reduce_max: "ReduceMax",
    ops.reduce_min: "ReduceMin", ops.mean: "ReduceMean",
}  # fmt: skip


@emits(*_SAME)
def same(w: Writer, node: Node) -> Tensor:
    attrs = {key: float(value) if key == "alpha" else value for key, value in node.attrs.items()}
    return w.op(_SAME[node.op], *node.inputs, **attrs)


@emits(*_LOGIC)
def logic(w: Writer, node: Node) -> Tensor:
    return w.op(("" if node.dtype == "bool" else "Bitwise") + _LOGIC[node.op], *node.inputs)


@emits(ops.left_shift, ops.right_shift)
def shift(w: Writer, node: Node) -> Tensor:
    x, count = node.inputs
    if node.op is ops.right_shift and node.dtype == "int32" and count.is_const:
        require(np.isin(count.value, range(31)).all(), "ONNX shifts unsigned integers only")
        divisor = np.asarray(1 << count.value, np.int32)  # Div rounds towards zero, and Mod down
        return w.op("Div", w.op("Sub", x, w.op("Mod", x, divisor)), divisor)
    require(node.dtype.startswith("u"), "ONNX shifts unsigned integers only")
    return w.op(
        "BitShift", *node.inputs, direction="LEFT" if node.op is ops.left_shift else "RIGHT"
    )


@emits(special.mod, special.fmod)
def remainder(w: Writer, node: Node) -> Tensor:
    (a, b), zero = node.inputs, like(node, 0)
    if node.op is special.mod and "int" in node.dtype:
        return w.op("Mod", a, b)
    rest = w.op("Mod", a, b, fmod=1)
    if node.op is special.fmod:
        return rest
    opposite = w.op("Less", w.op("Mul", w.op("Sign", rest), b), zero)
    return w.op("Where", opposite, w.op("Add", rest, b), rest)


@emits(ops.where)
def where(w: Writer, node: Node) -> Tensor:
    condition, a, b = node.inputs
    if node.dtype != "bool":  # which ONNX allows, but runtimes lack
        return w.op("Where", condition, a, b)
    return w.op("Or", w.op("And", condition, a), w.op("And", w.op("Not", condition), b))


@emits(ops.relu)
def relu(w: Writer, node: Node) -> Tensor:
    (x,) = node.inputs
    return w.op("Max", x, like(node, 0)) if "int" in node.dtype else w.op("Relu", x)


@emits(ops.clip)
def clip(w: Writer, node: Node) -> Tensor:
    return w.op("Clip", *node.inputs, *(like(node, node.attrs[key]) for key in ("a_min", "a_max")))


@fuses(ops.clip)
def hard_sigmoid(w: Writer, node: Node) -> Tensor | None:
    """ONNX Runtime computes this one in the kernel of a float convolution."""
    (total,), limits = node.inputs, (node.attrs["a_min"], node.attrs["a_max"])
    if limits != (0, 1) or node.dtype != "float32" or total.op is not ops.add:
        return None
    product, beta = total.inputs[0], scalar(total.inputs[1])
    alpha = scalar(product.inputs[1]) if product.op is ops.multiply else None
    if alpha is None or beta is None or product.inputs[0].shape != node.shape:
        return None
    return w.op("HardSigmoid", product.inputs[0], alpha=float(alpha), beta=float(beta))


@emits(ops.cast)
def cast(w: Writer, node: Node) -> Tensor:
    return w.cast(node.inputs[0], node.dtype)


@emits(ops.saturate)
def saturate(w: Writer, node: Node) -> Tensor:
    (x,) = node.inputs
    source, target = np.iinfo(x.dtype), np.iinfo(node.dtype)
    bounds = like(x, max(source.min, target.min)), like(x, min(source.max, target.max))
    return w.cast(w.op("Clip", x, *bounds), node.dtype)


@emits(ops.gelu)
def gelu(w: Writer, node: Node) -> Tensor:
    """As PyTorch spells it, which is what runtimes recognise."""
    (x,) = node.inputs
    if node.attrs["approximate"]:
        cubic = w.op("Mul", w.op("Pow", x, like(x, 3)), like(x, 0.044715))
        curve = w.op("Tanh", w.op("Mul", w.op("Add", x, cubic), like(x, math.sqrt(2 / math.pi))))
    else:
        curve = w.op("Erf", w.op("Div", x, like(x, math.sqrt(2))))
    return w.op("Mul", w.op("Mul", x, w.op("Add", curve, like(x, 1))), like(x, 0.5))


@emits(special.log1p)
def log1p(w: Writer, node: Node) -> Tensor:
    """The logarithm of the sum, corrected for what the sum rounded away."""
    (x,) = node.inputs
    total = w.op("Add", x, like(x, 1))
    excess = w.op("Div", w.op("Sub", w.op("Sub", total, like(x, 1)), x), total)
    return w.op("Sub", w.op("Log", total), w.op("Where", w.op("IsNaN", excess), like(x, 0), excess))


@emits(special.expm1)
def expm1(w: Writer, node: Node) -> Tensor:
    """`tanh(x / 2) * (exp(x) + 1)`, in which nothing cancels."""
    (x,) = node.inputs
    half = w.op("Tanh", w.op("Mul", x, like(x, 0.5)))
    return w.op("Mul", half, w.op("Add", w.op("Exp", x), like(x, 1)))


@emits(*_REDUCTIONS)
def reduction(w: Writer, node: Node) -> Tensor:
    axes = node.attrs["axes"]
    if node.op is ops.mean and (node.dtype, node.rank, axes) == ("float32", 4, (2, 3)):
        return w.op("GlobalAveragePool", *node.inputs)  # which keeps a runtime's own layout
    return w.op(_REDUCTIONS[node.op], *node.inputs, ints(*axes)) if axes else w.tensor(*node.inputs)


@emits(ops.hadamard)
def hadamard(w: Writer, node: Node) -> Tensor:
    (x,), size = node.inputs, node.attrs["size"]
    blocks = w.sizes.reshape(w.tensor(x), (*x.shape[:-1], x.shape[-1] // size, size))
    matrix = w.once(("hadamard", size), lambda: w.constant(rotation.matrix(size).T.copy()))
    return w.sizes.reshape(w.op("MatMul", blocks, matrix), x.shape)
