"""Steps that compute element by element, normalize or reduce."""

import numpy as np
from onnx import TensorProto, helper


def activation(d, x, shape):
    kind = d.pick(
        "Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish",
        "Softplus", "Elu", "Abs", "Neg", "Erf", "PRelu", "Silu", "Pow", "Sin", "Softsign",
        "Gelu", "Mish", "Dropout",
    )  # fmt: skip
    if kind == "Clip":
        return d.op("Clip", x, *d.pick((0.0, 6.0), (-1.0, 1.0), (0.5, 2.0), ("", -0.25), (-2.0,)))
    if kind == "PRelu":
        return d.op(kind, x, d.broadcastable(shape))
    if kind == "Pow":
        return d.op(
            kind, d.op("Add", d.op("Abs", x), 0.5), d.pick(2.0, 3.0, 0.5, -0.5, -1.0, 1.5, 0.7)
        )
    return d.op("Mul", x, d.op("Sigmoid", x)) if kind == "Silu" else d.op(kind, x)


def arithmetic(d, x, shape):
    kind = d.pick("Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "Mean")
    if kind == "Div":
        return d.op(kind, x, np.abs(d.broadcastable(shape)) + 0.5)
    plain = np.full(d.broadcastable(shape).shape, d.pick(0.0, 1.0, -1.0, 2.0))
    wider = d.normal(*(d.pick(size, 1) if size > 1 else 3 for size in shape))
    return d.either(
        kind, x, d.pick(d.partner(x), d.partner(x), d.broadcastable(shape), plain, wider)
    )


def gelu(d, x, shape):
    """GELU in several spellings, and near misses."""
    other = d.pick(x, x, x, d.partner(x))
    if d.chance():
        gate = d.op("Erf", d.op("Div", other, d.pick(2**0.5, 2**0.5, -(2**0.5), 1.0)))
    else:
        cube = d.op("Pow", other, 3.0) if d.chance() else d.op("Mul", d.op("Mul", x, other), x)
        inner = d.op("Add", x, d.either("Mul", cube, d.pick(0.044715, 0.044715, 0.05, 0.0)))
        gate = d.op("Tanh", d.either("Mul", inner, d.pick(0.7978845608, 0.7978845608, 0.8)))
    half = d.pick(0.5, 0.5, -2.0, d.broadcastable(shape))
    if d.chance(0.3):
        return d.either("Mul", d.op(d.pick("Add", "Sub"), x, d.op("Mul", x, gate)), half)
    return d.either(
        "Mul", d.either("Mul", x, half), d.either("Add", gate, d.pick(1.0, 1.0, 1.0, 0.9))
    )


def spelled_norm(d, x, shape):
    """Layer norm in several spellings, and near misses."""
    axes = d.pick([-1], [-1], d.axes(shape))
    others = d.pick(axes, axes, axes, axes, d.axes(shape))
    mean = d.reduce("ReduceMean", x, axes)
    centred = d.op("Sub", x, mean)
    source = d.pick(centred, centred, centred, x)
    square = d.op("Pow", source, 2.0) if d.chance() else d.op("Mul", source, source)
    variance = d.reduce(d.pick("ReduceMean", "ReduceMean", "ReduceSum"), square, others)
    if source == x and d.chance(0.7):
        variance = d.op("Max", d.op("Sub", variance, d.op("Mul", mean, mean)), 0.0)
    if d.chance(0.2):
        variance = d.op("Mul", variance, 1.25)
    epsilon = d.pick(1e-3, 1e-2, 0.5)
    if d.chance(0.8):
        root = d.op("Sqrt", d.either("Add", variance, epsilon))
    else:
        root = d.op("Add", d.op("Sqrt", variance), epsilon)
    gain, bias = d.broadcastable(shape), d.broadcastable(shape)
    if d.chance(0.3):  # as TensorFlow writes it
        factor = d.op("Mul", d.op("Reciprocal", root), gain)
        return d.op("Add", d.op("Mul", x, factor), d.op("Sub", bias, d.op("Mul", mean, factor)))
    y = d.op("Div", d.pick(centred, centred, centred, x), root)
    return d.op("Add", d.op("Mul", y, gain), bias) if d.chance() else y


def norm(d, x, shape):
    kind, axis = (
        d.pick("Layer", "Batch", "Batch", "Instance", "Softmax", "LogSoftmax"),
        d.axis(shape),
    )
    if "Softmax" in kind or len(shape) < 2:
        return d.op(d.pick("Softmax", "LogSoftmax"), x, axis=axis)
    if kind == "Layer":
        return d.op(
            "LayerNormalization", x, d.normal(*shape[axis:]), d.normal(*shape[axis:]), axis=axis
        )
    stats = [d.normal(shape[1]), np.abs(d.normal(shape[1])) + 0.1] if kind == "Batch" else []
    return d.op(
        f"{kind}Normalization", x, d.normal(shape[1]), d.normal(shape[1]), *stats, epsilon=1e-2
    )


def reduction(d, x, shape):
    kind = d.pick("Mean", "Mean", "Sum", "Max", "Min", "L2", "L1", "LogSumExp", "SumSquare", "Cum")
    if kind == "Cum":
        return d.op("CumSum", x, d.axis(shape), exclusive=d.pick(0, 1), reverse=d.pick(0, 1))
    return d.reduce(f"Reduce{kind}", x, d.axes(shape), d.pick(0, 1))


def integers(d, x, shape):
    signed = d.pick(TensorProto.INT32, TensorProto.INT64)
    dtype = helper.tensor_dtype_to_np_dtype(signed)
    y = d.op("Cast", d.op("Mul", x, 7.0), to=signed)
    for _ in range(d.between(1, 3)):
        kind = d.pick("Add", "Mul", "Div", "Mod", "Max", "Abs", "Neg", "Sign", "ReduceMean", "Cast")
        if kind == "Cast":
            y = d.op(kind, d.op(kind, y, to=d.pick(2, 3, 5, 9)), to=signed)
        elif kind == "ReduceMean":
            y = d.reduce(d.pick(kind, "ReduceSum", "ReduceMin"), y, d.axes(shape))
        elif kind in ("Abs", "Neg", "Sign"):
            y = d.op(kind, y)
        else:
            y = d.op(kind, y, np.array(d.pick(2, 3, -2, -5, 1), dtype))
    return d.op("Cast", y, to=TensorProto.FLOAT) if d.chance(0.7) else y
