"""Steps with weights or windows, and control flow round them."""

import numpy as np
from onnx import helper

from support.random_onnx.builder import describe
from support.random_onnx.movement import swapped


def window(d, rank):
    kernel = d.several(rank, 1, 3)
    attrs = {"kernel_shape": kernel, "strides": [d.pick(1, 1, 1, 2, 3) for _ in kernel]}
    return attrs | {"pads": [d.between(0, size - 1) for size in kernel * 2]}


def convolution(d, x, shape):
    if len(shape) < 3:
        return None
    attrs, channels = window(d, len(shape) - 2), shape[1]
    group = d.pick(1, 1, channels, d.pick(*(g for g in (1, 2, 3, 4) if channels % g == 0)))
    out, kernel = (
        d.pick(1, 2, 3) if group > 1 else d.pick(1, 4, 7, 16, channels),
        attrs["kernel_shape"],
    )
    kind = d.pick("Conv", "Conv", "Conv", "ConvTranspose")
    if d.chance(0.2):
        del attrs["pads"]
        attrs["auto_pad"] = d.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        attrs["strides"] = list(map(min, attrs["strides"], kernel))
    else:
        attrs["dilations"] = [d.pick(1, 1, 2) for _ in kernel]
        if kind == "ConvTranspose":
            attrs["output_padding"] = [d.between(0, step - 1) for step in attrs["strides"]]
    sides = (out * group, channels // group) if kind == "Conv" else (channels, out)
    weight = d.normal(*sides, *kernel) / np.sqrt(channels // group * np.prod(kernel))
    return d.op(kind, x, weight, *d.pick([], [d.normal(out * group) / 3]), group=group, **attrs)


def product(d, x, shape):
    size, form = (
        d.pick(1, 5, 16, shape[-1]),
        d.pick("dense", "dense", "left", "batched", "both", "gemm"),
    )
    if form == "dense" or len(shape) < 2:
        return d.dense(x, shape[-1], size)
    if form == "gemm":
        a, b = d.pick(0, 1), d.pick(0, 1)
        weight = d.normal(shape[1 - a], size) / np.sqrt(shape[1 - a])
        bias = d.normal(*d.pick((size,), (1, size), (), (shape[a], 1)))
        return d.op(
            "Gemm", x, weight.T if b else weight, bias, transA=a, transB=b, alpha=-0.5, beta=0.7
        )
    if form == "left":
        return d.op("MatMul", d.normal(*d.pick((size,), ()), shape[-2]) / np.sqrt(shape[-2]), x)
    if form == "both":
        return d.op("MatMul", x, swapped(d, d.partner(x), len(shape)))
    sides = d.pick((*shape[-3:-2], shape[-1], size), (1, 1, shape[-1], size), shape[-1:])
    return d.op("MatMul", x, d.normal(*sides) / np.sqrt(shape[-1]))


def pool(d, x, shape):
    kind = d.pick("MaxPool", "AveragePool")
    if len(shape) < 3 or d.chance(0.2):
        return d.op(f"Global{kind}", x)
    attrs = window(d, len(shape) - 2) | {"ceil_mode": d.pick(0, 0, 1)}
    if any((np.less(v.shape[2:], attrs["kernel_shape"])).any() for v in d.values[x]):
        return None
    if kind == "AveragePool":
        attrs["count_include_pad"] = d.pick(0, 1)
    return d.op(kind, x, **attrs)


def recurrent(d, x, shape):
    kind, direction = d.pick("RNN", "GRU", "LSTM"), d.pick("forward", "reverse", "bidirectional")
    hidden, ways = d.pick(3, 8), 1 + (direction == "bidirectional")
    rows = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    weights = [d.normal(ways, rows, size) / np.sqrt(size) for size in (shape[-1], hidden)]
    bias = d.normal(ways, 2 * rows) / 3
    results = d.multi(kind, 2, x, *weights, bias, hidden_size=hidden, direction=direction)
    return d.pick(*results) if len(shape) == 3 else None


def control(d, x, shape):
    """A branch, or a loop, around a layer and a step that reads an outer tensor."""

    def body(source, inputs=(), outputs=()):
        mark = len(d.nodes)
        y = d.op(d.pick("Relu", "Tanh", "Sigmoid"), d.dense(source, shape[-1], shape[-1]))
        y = d.op(d.pick("Add", "Mul", "Max"), y, x)
        nodes, d.nodes[mark:] = d.nodes[mark:], []
        results = [helper.make_empty_tensor_value_info(name) for name in (*outputs, y)]
        return helper.make_graph(nodes, "body", list(inputs), results)

    if len({value.shape[-1] for value in d.values[x]}) > 1:
        return None
    if d.chance():
        by_data = d.op("Greater", d.reduce("ReduceMean", x, list(range(len(shape))), 0), 0.0)
        test = d.pick(by_data, d.op("Greater", d.size(x, d.axis(shape)), [3]))
        return d.op("If", test, then_branch=body(x), else_branch=body(x))
    counter, flag, state = (d.fresh() for _ in range(3))
    inputs = [describe(counter, np.int64(0), ()), describe(flag, np.True_, ())]
    inputs.append(describe(state, d.values[x][0]))
    return d.op("Loop", d.between(0, 3), True, x, body=body(state, inputs, [flag]))
