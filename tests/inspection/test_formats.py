"""Modules with int16 inputs and run-time scales, seen through the tools that inspect one."""

import numpy as np
import pytest

import relayq
from support import formats

each_form = pytest.mark.parametrize("form", formats.FORMS)
FEED = formats.FEEDS[0]


def run(mod, feed):
    model = relayq.build(mod, target="reference")
    return model.run({x.name: feed[x.name] for x in model.inputs})


@each_form
def test_every_layer_has_an_error_of_its_own(form):
    rows = relayq.compare(*formats.network(), formats.quantized(form), formats.FEEDS).layers
    assert len(rows) == 6
    lost = 4 * 6 * (form == "int4")  # a bit is 6 dB
    assert all(35 < row.own_sqnr_db + lost < 65 for row in rows)


def test_an_int16_layer_has_a_range_and_a_clipped_share():
    loud = FEED["x"] * 10
    stem = relayq.compare(*formats.network(), formats.quantized("int16"), [{"x": loud}]).layers[0]
    low, high = stem.input_range
    assert -low == high == pytest.approx(32767 * stem.input_scale)
    assert stem.clipped == pytest.approx(np.mean(np.abs(loud) > high))
    assert stem.clipped > 0


@each_form
@pytest.mark.parametrize("name", ["stem", "a", "b", "sum", "c"])
def test_the_halves_of_a_cut_give_the_wholes_bytes(form, name):
    qmod = formats.quantized(form)
    middle = run(relayq.cut(qmod, outputs=name), FEED)
    np.testing.assert_equal(run(relayq.cut(qmod, inputs=name), FEED | middle), run(qmod, FEED))


def test_a_partitioned_model_takes_int16_codes():
    qmod = formats.quantized("int16", partition_conversions="enabled")
    core = relayq.build(qmod["quantized_main"], target="reference")
    (x,) = core.inputs
    assert (x.dtype, x.zero_point) == ("int16", 0)
    codes = np.rint(FEED["x"] * (1 / np.float32(x.scale))).astype(np.int16)
    for sums, info, whole in zip(core(codes), core.outputs, run(qmod, FEED).values(), strict=True):
        np.testing.assert_allclose(sums * info.scale, whole, rtol=1e-6)


@pytest.mark.parametrize(
    ("form", "label"), [("int16", r"int16[n, 3, 6, 6]\l  scale"), ("run time", "found at run time")]
)
def test_a_graph_shows_what_the_codes_mean(form, label, tmp_path):
    relayq.export.to_dot(formats.quantized(form), tmp_path / "model.dot")
    assert label in (tmp_path / "model.dot").read_text()
