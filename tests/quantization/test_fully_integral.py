"""MobileNetV3's blocks, however they are spelled, have a core with no float in it."""

import numpy as np
import pytest

import relayq
from support import sqnr_db
from support.onnx_models import normal, parse_onnx

GATES = {
    "operator": "{y} = HardSigmoid <alpha = 0.16666667> ({x})",
    "arithmetic": "{y}1 = Add({x}, three) {y}2 = Clip({y}1, zero, six) {y} = Div({y}2, six)",
}
SWISHES = {
    "operator": "{y} = HardSwish({x})",
    "gated": "{y}1 = HardSigmoid <alpha = 0.16666667> ({x}) {y} = Mul({x}, {y}1)",
    "arithmetic": "{y}1 = Add({x}, three) {y}2 = Clip({y}1, zero, six) {y}3 = Mul({x}, {y}2) "
    "{y} = Div({y}3, six)",
}


def network(swish, gate, loudness=1):
    text = f"""g (float[n, 3, 8, 8] x) => (float[n, 10] y) {{
        stem = Conv(x, first, bias)
        {swish.format(x="stem", y="a")}
        planes = Conv <group = 16, pads = [1, 1, 1, 1]> (a, depthwise, bias)
        {swish.format(x="planes", y="b")}
        squeezed = GlobalAveragePool(b)
        narrow = Conv(squeezed, reduce)
        positive = Relu(narrow)
        wide = Conv(positive, expand, bias)
        {gate.format(x="wide", y="gate")}
        excited = Mul(b, gate)
        projected = Conv(excited, project)
        kept = Mul(a, shortcut)
        total = Add(projected, kept)
        pooled = GlobalAveragePool(total)
        head = Conv(pooled, last, bias)
        {swish.format(x="head", y="c")}
        flat = Flatten(c)
        y = MatMul(flat, classes)
    }}"""
    pointwise = {"reduce": (4, 16), "expand": (16, 4), "project": (16, 16), "last": (16, 16)}
    weights = {name: normal(*shape, 1, 1) / 3 for name, shape in pointwise.items()}
    weights |= {"first": normal(16, 3, 3, 3) / 4, "depthwise": normal(16, 1, 3, 3) / 3}
    weights["first"][0] *= loudness
    weights["depthwise"][0] /= loudness
    weights["shortcut"] = np.float32([1 / loudness, *[1] * 15])[:, None, None]
    numbers = {"zero": 0.0, "three": 3.0, "six": 6.0}
    return parse_onnx(text, **weights, **numbers, bias=normal(16) / 4, classes=normal(16, 10))


@pytest.mark.parametrize("mode", ["auto", "max"])
@pytest.mark.parametrize(
    ("swish", "gate"), [("operator",) * 2, ("gated", "operator"), ("arithmetic",) * 2]
)
def test_hard_swish_and_squeeze_and_excite(swish, gate, mode):
    mod, params = relayq.frontend.from_onnx(network(SWISHES[swish], GATES[gate]))
    data, x = np.split(normal(48, 3, 8, 8), [32])
    qmod = relayq.quantize(
        mod, params, data, calibrate_mode=mode, partition_conversions="fully_integral"
    )
    assert not any("float" in str(node.type) for node in qmod["quantized_main"].nodes)
    assert sqnr_db(relayq.build(mod, params)(x), relayq.build(qmod)(x)) > 25


@pytest.mark.slow
def test_a_loud_channel_takes_int16_and_still_no_float():
    mod, params = relayq.frontend.from_onnx(network(SWISHES["operator"], GATES["operator"], 400))
    data, x = np.split(normal(48, 3, 8, 8), [32])
    qmod = relayq.quantize(mod, params, data, partition_conversions="fully_integral")
    assert "int16" in {row.precision for row in relayq.layers(qmod)}
    assert not any("float" in str(node.type) for node in qmod["quantized_main"].nodes)
    result = relayq.build(qmod)(x)
    assert np.array_equal(result, relayq.build(qmod, target="reference")(x))
    assert sqnr_db(relayq.build(mod, params)(x), result) > 24
    assert relayq.compare(mod, params, qmod, x).outputs[0].sqnr_db > 24


def test_fixed_point_steps_give_what_float_steps_give():
    mod, params = relayq.frontend.from_onnx(network(SWISHES["gated"], GATES["operator"], 400))
    data, x = np.split(normal(48, 3, 8, 8), [32])
    floats, integers = (
        relayq.quantize(mod, params, data, nbit_input=16, partition_conversions=kind)
        for kind in ("enabled", "fully_integral")
    )
    for gain in 1, 1000:
        assert sqnr_db(relayq.build(floats)(gain * x), relayq.build(integers)(gain * x)) > 50
