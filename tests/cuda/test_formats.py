"""Whole networks with int16 inputs and run-time scales."""

import pytest

import relayq
from support import formats
from support.cuda import assert_same, program_of, slow_on_the_simulator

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
