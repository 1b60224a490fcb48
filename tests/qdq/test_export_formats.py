"""int16 inputs and run-time scales as ONNX, in other runtimes and imported back."""

import numpy as np
import onnx
import pytest

import relayq
from support import formats, qdq, sqnr_db
from support.onnx_models import normal, parse_onnx

# A second rounding to 8 bits, as in a runtime's own dynamic quantization, gives about 50 dB.
CLOSE_DB = 65


def exported(qmod, folder, **options):
    relayq.export.to_onnx(qmod, folder / "model.onnx", **options)
    return folder / "model.onnx"


def least_sqnr(qmod, run, feed):
    expected, actual = relayq.build(qmod, target="reference").run(feed), run(feed)
    return min(sqnr_db(value, actual[name]) for name, value in expected.items())


@pytest.mark.parametrize("form", formats.FORMS)
def test_the_peers_compute_what_relayq_does(form, tmp_path):
    qmod = formats.quantized(form)
    path = exported(qmod, tmp_path)
    assert qdq.agreement(qmod, path, formats.FEEDS) >= CLOSE_DB
    assert least_sqnr(qmod, qdq.compile_with_openvino(path)[0], formats.FEEDS[0]) >= CLOSE_DB


def test_signed_weights_do_not_coarsen_int16_inputs(tmp_path):
    qmod = formats.quantized("int16")
    path = exported(qmod, tmp_path, signed_weights=True)
    assert qdq.agreement(qmod, path, formats.FEEDS) >= CLOSE_DB


@pytest.mark.parametrize("form", formats.FORMS)
def test_the_file_is_imported_onto_integer_kernels(form, tmp_path):
    qmod = formats.quantized(form)
    back, _ = relayq.frontend.from_onnx(exported(qmod, tmp_path))
    ours, theirs = ([row.precision for row in relayq.layers(mod)] for mod in (qmod, back))
    assert theirs == ours
    assert form != "int16" or qdq.scales(back) == qdq.scales(qmod)
    assert least_sqnr(qmod, relayq.build(back, target="reference").run, formats.FEEDS[0]) >= 90


def test_a_deep_layer_keeps_the_bounds_that_make_its_sums_fit(tmp_path):
    text = "g (float[2, 4096] x) => (float[2, 4] y) { y = MatMul(x, w) }"
    mod, params = relayq.frontend.from_onnx(parse_onnx(text, w=np.sign(normal(4096, 4))))
    feeds = qdq.samples(2, 4096)
    qmod = relayq.quantize(mod, params, feeds, nbit_input=16, calibrate_mode="max")
    path, loud = exported(qmod, tmp_path), {"x": feeds[0]["x"] * 100}
    back, _ = relayq.frontend.from_onnx(path)
    assert [row.precision for row in relayq.layers(back)] == ["int16"]
    assert least_sqnr(qmod, relayq.build(back, target="reference").run, loud) >= 90
    assert qdq.agreement(qmod, path, [loud]) >= CLOSE_DB


@pytest.mark.parametrize(
    ("sizes", "pads", "last"),
    [("n, 8, h, w", 0, "Transpose <perm = [0, 2, 3, 1]>"), ("2, 8, 6, 6", 1, "Relu")],
)
def test_a_pointwise_convolution_keeps_its_strides_and_padding(sizes, pads, last, tmp_path):
    text = f"""g (float[{sizes}] x) => (float[n, a, b, c] y) {{
        c = Conv <strides = [2, 2], pads = {[pads] * 4}> (x, weight, bias)
        y = {last} (c)
    }}"""
    model, feeds = (
        parse_onnx(text, weight=normal(16, 8, 1, 1), bias=normal(16)),
        qdq.samples(2, 8, 6, 6),
    )
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), feeds, nbit_input=16)
    path = exported(qmod, tmp_path)
    assert least_sqnr(qmod, qdq.compile_with_openvino(path)[0], feeds[0]) >= CLOSE_DB
    assert qdq.agreement(qmod, path, feeds) >= CLOSE_DB


def test_only_a_file_with_int16_needs_the_later_opset(tmp_path):
    narrow = relayq.quantize(*formats.network(), formats.FEEDS, calibrate_mode="max")
    for qmod, opset in (narrow, 19), (formats.quantized("int16"), 21):
        assert onnx.load(exported(qmod, tmp_path)).opset_import[0].version == opset


def test_an_int16_input_is_not_rounded_again_before_four_bit_weights(tmp_path):
    text = "g (float[n, t, 64] x) => (float[n, t, 256] y) { y = MatMul(x, w) }"
    imported = relayq.frontend.from_onnx(parse_onnx(text, w=normal(64, 256)))
    feeds = qdq.samples(2, 9, 64)
    qmod = relayq.quantize(*imported, feeds, nbit_weight=4, precision={"*": "int16"}, min_sqnr_db=5)
    assert [(row.precision, row.weight_bits) for row in relayq.layers(qmod)] == [("int16", 4)]
    relayq.export.to_onnx(qmod, tmp_path / "model.onnx")
    assert qdq.agreement(qmod, tmp_path / "model.onnx", feeds) >= 80
