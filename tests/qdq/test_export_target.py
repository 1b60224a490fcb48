"""`target="onnx"`: files that other runtimes put on integer kernels, and warnings for the rest."""

import warnings

import numpy as np
import onnx
import pytest

import relayq
from support import qdq, run_onnxruntime, sqnr_db
from support.onnx_models import normal, parse_onnx

PICTURES = qdq.samples(2, 3, 12, 12)
TOKENS = qdq.samples(2, 9, 16)
WIDE = qdq.samples(1, 64, 8, 8)
IN_FLOAT = {"Conv", "FusedConv", "ConvInteger", "Gemm", "FusedGemm"}


def exported(model, feeds, folder, target="onnx", **options):
    """The module, its file, and the export's warnings."""
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), feeds, target=target, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", relayq.PerformanceWarning)
        relayq.export.to_onnx(qmod, folder / "model.onnx")
    return qmod, folder / "model.onnx", [str(each.message) for each in caught]


def in_openvino(path, feed):
    model, precisions = qdq.compile_with_openvino(path)
    return model(feed)[0], precisions


def two_wide_layers(activation="Relu"):
    text = f"""g (float[1, 64, 8, 8] x) => (float[1, 64, 8, 8] y) {{
        first = Conv <pads = [1, 1, 1, 1]> (x, w1)
        curved = {activation}(first)
        y = Conv <pads = [1, 1, 1, 1]> (curved, w2)
    }}"""
    return parse_onnx(text, w1=normal(64, 64, 3, 3) / 24, w2=normal(64, 64, 3, 3)[::-1] / 24)


def test_every_layer_and_sum_of_a_convolutional_network_is_an_integer_kernel(tmp_path):
    model = qdq.residual_network()
    qmod, path, _ = exported(model, PICTURES, tmp_path)
    kernels = qdq.onnxruntime_operators(path)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"]) == (3, 1)
    assert not IN_FLOAT & kernels.keys()
    assert qdq.agreement(qmod, path, PICTURES) >= 45
    assert sqnr_db(*(run_onnxruntime(x, PICTURES[0])["y"] for x in (model, path))) >= 25


def test_openvino_convolves_the_file_in_integers(tmp_path):
    _, path, _ = exported(two_wide_layers(), WIDE, tmp_path)
    result, precisions = in_openvino(path, WIDE[0])
    assert precisions == ["u8", "u8"]
    assert sqnr_db(run_onnxruntime(path, WIDE[0])["y"], result) >= 45


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "HardSigmoid", "HardSwish"])
def test_a_convolution_is_fused_whatever_follows_it(activation, tmp_path):
    qmod, path, said = exported(two_wide_layers(activation), WIDE, tmp_path)
    assert qdq.onnxruntime_operators(path)["QLinearConv"] == 2
    assert qdq.agreement(qmod, path, WIDE) >= 40
    assert not said


def test_signed_weights_are_too_small_to_saturate(tmp_path):
    _, path, _ = exported(two_wide_layers(), WIDE, tmp_path)
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    filters = [x for x in stored if x.ndim == 4]
    assert [(x.dtype, np.abs(x).max()) for x in filters] == [(np.int8, 64)] * 2


def test_run_time_scales_become_dynamic_quantization(tmp_path):
    qmod, path, _ = exported(qdq.transformer_block(), TOKENS, tmp_path)
    kernels = qdq.onnxruntime_operators(path)
    assert kernels["DynamicQuantizeMatMul"] + kernels["MatMulIntegerToFloat"] == 4
    assert "MatMulInteger" not in kernels
    assert qdq.agreement(qmod, path, TOKENS) >= 45
    assert sqnr_db(run_onnxruntime(path, TOKENS[0])["y"], in_openvino(path, TOKENS[0])[0]) >= 45


def test_rows_of_very_different_sizes_get_a_scale_each(tmp_path):
    text = """g (float[n, t, 256] x) => (float[n, t, 256] y) {
        wide = MatMul(x, w)
        y = LayerNormalization(wide, gain)
    }"""
    model = parse_onnx(text, w=normal(256, 256), gain=np.ones(256, np.float32))
    sizes = np.geomspace(0.01, 10, 9, dtype=np.float32)[:, None]
    feeds = [{"x": feed["x"] * sizes} for feed in qdq.samples(1, 9, 256)]
    _, path, _ = exported(model, feeds, tmp_path)
    expected = run_onnxruntime(model, feeds[0])["y"]
    assert qdq.onnxruntime_operators(path)["MatMulIntegerToFloat"] == 1
    assert sqnr_db(expected, run_onnxruntime(path, feeds[0])["y"]) >= 30
    assert sqnr_db(expected, in_openvino(path, feeds[0])[0]) >= 30


@pytest.mark.parametrize("width", [64, 80])
def test_four_bit_weights_stay_packed(width, tmp_path):
    text = """g (int64[n, t] ids) => (float[n, t, 256] y) {
        rows = Gather(table, ids)
        y = MatMul(rows, w)
    }"""
    model = parse_onnx(text, table=normal(300, width), w=normal(width, 256))
    feeds = [{"ids": np.arange(first, 300, 20)[None]} for first in range(6)]
    qmod, path, _ = exported(model, feeds, tmp_path, nbit_weight=4, min_sqnr_db=10)
    assert qdq.onnxruntime_operators(path)["MatMulNBits"] == 1
    assert path.stat().st_size < 0.9 * (300 + 256) * width
    assert qdq.agreement(qmod, path, feeds) >= 35
    assert sqnr_db(run_onnxruntime(path, feeds[0])["y"], in_openvino(path, feeds[0])[0]) >= 35


def test_a_module_for_another_target_is_right_and_names_the_option(tmp_path):
    qmod, path, [said] = exported(two_wide_layers("Sigmoid"), WIDE, tmp_path, target="cpu")
    assert 'target="onnx"' in said
    assert qdq.agreement(qmod, path, WIDE) >= 45


def test_layers_that_gain_nothing_there_are_warned_of(tmp_path):
    text = "g (float[1, 3, 32, 32] x) => (float[] y) { a = Conv(x, w1) y = Conv(a, w2) }"
    model = parse_onnx(text, w1=normal(8, 3, 1, 1), w2=normal(8, 8, 1, 1))
    feeds = qdq.samples(1, 3, 32, 32)
    *_, [said] = exported(model, feeds, tmp_path, precision={"a": "int8", "y": "float32"})
    assert "slower than the float model" in said
    assert "target" not in said


def test_a_float_module_is_exported_in_silence(tmp_path):
    mod, params = relayq.frontend.from_onnx(two_wide_layers())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        relayq.export.to_onnx(mod, tmp_path / "model.onnx", params)
    assert "Conv" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


def test_convolutions_need_data():
    with pytest.raises(relayq.Error, match="data"):
        relayq.quantize(*relayq.frontend.from_onnx(two_wide_layers()), target="onnx")


@pytest.mark.parametrize(("scales", "resizes"), [((2, 4), 1), ((2, 3), 0), ((1.5, 2), 0)])
def test_nearest_upsampling_is_written_as_resize(scales, resizes, tmp_path):
    text = "g (float[1, 64, 8, 8] x) => (float[] y) { y = Resize(x, , scales) }"
    model = parse_onnx(text, scales=np.float32([1, 1, *scales]))
    mod, params = relayq.frontend.from_onnx(model)
    relayq.export.to_onnx(mod, path := tmp_path / "model.onnx", params)
    assert qdq.onnxruntime_operators(path)["Resize"] == resizes
    np.testing.assert_array_equal(*(run_onnxruntime(x, WIDE[0])["y"] for x in (model, path)))


def test_a_gate_stays_float_since_few_samples_do_not_show_its_range(tmp_path):
    text = """g (float[1, 64, 8, 8] x) => (float[1, 64, 8, 8] y) {
        mean = GlobalAveragePool(x)
        gate = Conv(mean, w)
        share = Sigmoid(gate)
        gated = Mul(x, share)
        y = Conv(gated, w2)
    }"""
    model = parse_onnx(text, w=normal(64, 64, 1, 1) / 8, w2=normal(64, 64, 3, 3) / 24)
    qmod, *_ = exported(model, WIDE, tmp_path)
    assert [row.precision for row in relayq.layers(qmod)] == ["float32", "int8"]


def test_the_search_takes_a_float_convolution_that_reads_codes(tmp_path):
    options = {"skip": "y", "min_sqnr_db": 60}
    with pytest.warns(relayq.PerformanceWarning, match="no layer in int8"):
        _, path, _ = exported(two_wide_layers(), WIDE, tmp_path, **options)
    assert sqnr_db(*(run_onnxruntime(x, WIDE[0])["y"] for x in (two_wide_layers(), path))) >= 60
