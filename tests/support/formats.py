"""One network with every kind of layer, in each format beyond static uint8."""

import functools

import relayq
from support import qdq
from support.onnx_models import normal, parse_onnx

FEEDS = qdq.samples(2, 3, 6, 6)
FORMS = ["int16", "run time", "int4"]


def network():
    text = """g (float[n, 3, 6, 6] x) => (float[n, 10] y, float[n, 5, 6] z) {
        stem = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w1, b1)
        a = HardSwish(stem)
        depthwise = Conv <pads = [1, 1, 1, 1], group = 16> (a, w2, b1)
        b = Relu(depthwise)
        pointwise = Conv(b, w3, b1)
        sum = Add(pointwise, a)
        up = ConvTranspose <strides = [2, 2]> (sum, w4, b4)
        c = Relu(up)
        rows = ReduceMax <axes = [2], keepdims = 0> (c)
        z = MatMul(rows, w6)
        flat = Flatten(c)
        y = Gemm <transB = 1> (flat, w5, b5)
    }"""
    weights = {
        "w1": normal(16, 3, 3, 3) / 5,
        "w2": normal(16, 1, 3, 3) / 3,
        "w3": normal(16, 16, 1, 1) / 4,
        "w4": normal(16, 5, 2, 2) / 4,
        "w5": normal(10, 180) / 13,
        "w6": normal(6, 6),
    }
    biases = {"b1": normal(16) / 4, "b4": normal(5) / 4, "b5": normal(10)}
    return relayq.frontend.from_onnx(parse_onnx(text, 17, **weights, **biases))


@functools.cache
def quantized(form, **options):
    """With no data, scales are found for each row, pixel or sample."""
    if form == "int16":
        return relayq.quantize(*network(), FEEDS, nbit_input=16, **options)
    return relayq.quantize(*network(), nbit_weight=4 if form == "int4" else 8, **options)
