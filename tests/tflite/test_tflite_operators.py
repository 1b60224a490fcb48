"""Each operator against LiteRT, in each form that its converter writes."""

import numpy as np
import pytest

import relayq
from support.tflite import Net, by_litert, options

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3


def image(net):
    return net.input(1, 7, 6, 4)


def conv(net, x=None, stride=2, padding=SAME, gap=1, inputs=4):
    fields = {"padding": padding, "strideH": stride, "strideW": 1, "dilationWFactor": gap}
    told = options("Conv2D", fusedActivationFunction=RELU6, **fields)
    x = image(net) if x is None else x
    return net("CONV_2D", x, net.normal(6, 3, 2, inputs, scale=0.3), net.normal(6), options=told)


def depthwise(net, times=1):
    told = options("DepthwiseConv2D", strideH=1, strideW=2, depthMultiplier=times)
    weights, bias = net.normal(1, 3, 3, 4 * times), net.normal(4 * times)
    return net("DEPTHWISE_CONV_2D", image(net), weights, bias, options=told)


def transposed(net, padding, shape):
    told = options("TransposeConv", padding=padding, strideH=2, strideW=2)
    return net("TRANSPOSE_CONV", shape, net.normal(3, 3, 3, 4), image(net), options=told)


def dense(net, keeps=False):
    told = options("FullyConnected", fusedActivationFunction=RELU, keepNumDims=keeps)
    return net(
        "FULLY_CONNECTED", net.input(2, 3, 20), net.normal(7, 20), net.normal(7), options=told
    )


def pool(net, kind, padding):
    told = options("Pool2D", padding=padding, strideH=2, strideW=1, filterHeight=3, filterWidth=2)
    return net(kind, image(net), options=told)


def resize(net, kind, **fields):
    told = options(kind.title().replace("_", ""), **fields)
    return net(kind, image(net), [10, 4], options=told)


def sliced(net, begin, end, strides, **masks):
    told = options("StridedSlice", **masks)
    return net("STRIDED_SLICE", image(net), begin, end, strides, options=told)


def lstm(net, clip):
    weights = [net.normal(5, size) for size in [3] * 4 + [5] * 4]
    biases, states = [net.normal(5) for _ in range(4)], [net.state(2, 5), net.state(2, 5)]
    told = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=clip)
    operands = *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1
    return net("UNIDIRECTIONAL_SEQUENCE_LSTM", net.input(2, 6, 3), *operands, options=told)


def dilated(net):
    blocks = net("SPACE_TO_BATCH_ND", image(net), [2, 3], [[1, 2], [0, 3]])
    return net("BATCH_TO_SPACE_ND", blocks, [2, 3], [[0, 1], [2, 0]])


def unary(kind, *constants, **told):
    return lambda net: net(kind, image(net), *constants, **told)


def binary(kind, **told):
    return lambda net: net(kind, image(net), net.input(6, 1), **told)


LAYERS = {
    "conv": conv,
    "conv, dilated": lambda net: conv(net, stride=1, padding=VALID, gap=2),
    "depthwise": depthwise,
    "depthwise, multiplied": lambda net: depthwise(net, 2),
    "dense": dense,
    "dense, of rank 3": lambda net: dense(net, keeps=True),
}
QUANTIZED = {
    "conv, grouped": lambda net: conv(net, inputs=2),
    "transposed": lambda net: transposed(net, SAME, [1, 14, 12, 3]),
    "transposed, valid": lambda net: transposed(net, VALID, [1, 15, 13, 3]),
    "max pool": lambda net: pool(net, "MAX_POOL_2D", SAME),
    "average pool": lambda net: pool(net, "AVERAGE_POOL_2D", SAME),
    "nearest": lambda net: resize(net, "RESIZE_NEAREST_NEIGHBOR", halfPixelCenters=True),
    "nearest, aligned": lambda net: resize(net, "RESIZE_NEAREST_NEIGHBOR", alignCorners=True),
    "bilinear": lambda net: resize(net, "RESIZE_BILINEAR", halfPixelCenters=True),
    "bilinear, aligned": lambda net: resize(net, "RESIZE_BILINEAR", alignCorners=True),
    "slice, backwards": lambda net: sliced(net, [0, -2, 1], [1, 0, 0], [1, -2, 2], endMask=4),
    "slice, shrunk": lambda net: sliced(
        net, [0, -1], [0, 0], [1, 1], ellipsisMask=1, shrinkAxisMask=2
    ),
    "blocks": dilated,
    "join": lambda net: net(
        "CONCATENATION", image(net), image(net), options=options("Concatenation", axis=-2)
    ),
    "pack": lambda net: net(
        "PACK", image(net), image(net), options=options("Pack", valuesCount=2, axis=2)
    ),
    "split": lambda net: net(
        "SPLIT", np.int32(2), image(net), count=3, options=options("Split", numSplits=3)
    ),
    "matmul": lambda net: net(
        "BATCH_MATMUL", image(net), image(net), options=options("BatchMatMul", adjY=True)
    ),
    **{kind: binary(kind) for kind in ("ADD", "SUB", "MUL", "MAXIMUM", "SQUARED_DIFFERENCE")},
    **{kind: unary(kind) for kind in ("LOGISTIC", "TANH", "HARD_SWISH", "RELU", "RELU6", "ABS")},
    "SOFTMAX": unary("SOFTMAX", options=options("Softmax", beta=0.7)),
    "LEAKY_RELU": unary("LEAKY_RELU", options=options("LeakyRelu", alpha=0.2)),
    "PRELU": unary("PRELU", [[[0.1, -0.4, 0.3, 0.9]]]),
    "L2_NORMALIZATION": unary("L2_NORMALIZATION", options=options("L2Norm")),
    "MEAN": unary("MEAN", [1, 2], options=options("Reducer", keepDims=True)),
    "SUM": unary("SUM", [-1], options=options("Reducer")),
    "REDUCE_MAX": unary("REDUCE_MAX", [1], options=options("Reducer")),
    "ARG_MAX": unary("ARG_MAX", [2], options=options("ArgMax", outputType=2), dtype="int32"),
    "RESHAPE": unary("RESHAPE", [3, -1]),
    "SQUEEZE": unary("SQUEEZE", options=options("Squeeze")),
    "EXPAND_DIMS": unary("EXPAND_DIMS", np.int32(-1)),
    "TRANSPOSE": unary("TRANSPOSE", [0, 3, 1, 2]),
    "PAD": unary("PAD", [[0, 0], [1, 2], [0, 1], [0, 3]]),
    "MIRROR_PAD": unary(
        "MIRROR_PAD", [[0, 0], [1, 2], [3, 1], [0, 0]], options=options("MirrorPad")
    ),
    "SLICE": unary("SLICE", [0, 2, 1, 0], [1, -1, 3, 2]),
    "GATHER": unary("GATHER", [[5, 0]], options=options("Gather", axis=2)),
    "UNPACK": unary("UNPACK", count=4, options=options("Unpack", num=4, axis=3)),
    "SPLIT_V": unary(
        "SPLIT_V", [2, -1], np.int32(1), count=2, options=options("SplitV", numSplits=2)
    ),
    "DEPTH_TO_SPACE": unary("DEPTH_TO_SPACE", options=options("DepthToSpace", blockSize=2)),
}
FLOAT = {
    "lstm": lambda net: lstm(net, 10),
    "lstm, clipped": lambda net: lstm(net, 0.5),
    "pruned": lambda net: net(
        "ADD",
        net.input(3, 8),
        net.pruned(net.normal(3, 8) * (net.normal(3, 4) > 0).repeat(2, 1), 2),
    ),
    "TILE": unary("TILE", [2, 1, 3, 1]),
    "GELU": unary("GELU", options=options("Gelu", approximate=True)),
    "DIV": binary("DIV"),
    **{x: unary(x) for x in ("ELU", "EXP", "SIN", "NEG", "FLOOR", "ROUND", "LOG_SOFTMAX")},
    **{x: binary(x, dtype="bool") for x in ("GREATER", "LESS_EQUAL", "NOT_EQUAL")},
}
ALL = LAYERS | QUANTIZED | FLOAT


def results(name, form):
    ALL[name](net := Net())
    data = net.file(form)
    mod, params = relayq.frontend.from_tflite(data)
    model, feed = relayq.build(mod, params, target="reference"), net.feed(form)
    ours = model.run({x.name: value for x, value in zip(model.inputs, feed, strict=True)})
    pairs = list(zip(ours.values(), by_litert(data, feed), strict=True))
    assert [(a.dtype, a.shape) for a, _ in pairs] == [(b.dtype, b.shape) for _, b in pairs]
    return mod, pairs


@pytest.mark.parametrize(
    ("name", "form"), [*((x, "float32") for x in ALL), *((x, "float16") for x in LAYERS)]
)
def test_float_files_match_to_rounding(name, form):
    for ours, theirs in results(name, form)[1]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_dynamic_range_files_differ_by_the_rounding_of_the_peers_inputs(name):
    for ours, theirs in results(name, "dynamic")[1]:
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "form"),
    [*((x, "int8") for x in LAYERS | QUANTIZED), *((x, "uint8") for x in (*LAYERS, "SOFTMAX"))],
)
def test_integer_files_are_within_a_step(name, form):
    mod, pairs = results(name, form)
    for ours, theirs in pairs:
        assert np.abs(ours.astype(int) - theirs).max() <= 1
    if name not in ("matmul", "L2_NORMALIZATION"):
        assert not [x.op.name for x in mod.main.nodes if "float" in x.dtype]
