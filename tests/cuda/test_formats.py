"""int16 codes at their limits, and whole networks with those or with run-time scales."""

import numpy as np
import pytest

import relayq
from relayq.ir import const
from relayq.ops import qnn
from support import formats
from support.cuda import assert_same, check, program_of, slow_on_the_simulator
from support.int16 import BOUNDS, LAYERS, hard_floats, worst_case
from support.kernels import var

pytestmark = pytest.mark.usefixtures("gpu")


@slow_on_the_simulator
@pytest.mark.parametrize("form", formats.FORMS)
def test_every_layer_is_an_integer_kernel_with_the_interpreters_bytes(form):
    qmod, feed = formats.quantized(form), formats.FEEDS[0]
    model = relayq.build(qmod, target="cuda")
    assert_same(relayq.build(qmod, target="reference").run(feed), model.run(feed))
    steps = [step.description.split() for step in program_of(model, feed).steps]
    layers = [step for step in steps if step[0].startswith(("conv", "de", "stem"))]
    assert len(layers) >= len(relayq.layers(qmod))
    assert {step[1] for step in layers} <= {"int8", "int16"}


@pytest.mark.parametrize(("bounds", "zero_point"), BOUNDS)
def test_rounding_to_int16(bounds, zero_point):
    x = hard_floats(np.random.default_rng(0))
    y = qnn.quantize(var("x", x.shape), const(0.5), const(zero_point, "int16"), bounds=bounds)
    check(y, feed={"x": x})


@slow_on_the_simulator
@pytest.mark.parametrize("layer", LAYERS)
def test_the_largest_sums_that_fit(layer):
    y, x = worst_case(layer)
    check(y, feed={"x": x})
