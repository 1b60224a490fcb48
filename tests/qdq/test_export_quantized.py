"""Quantized modules as QDQ, judged by the runtimes that are to read it."""

import numpy as np
import onnx
import pytest

import relayq
from benchmarks import peers
from relayq.runtime.features import host_features
from support import qdq, sqnr_db
from support.hard_cases import CASES
from support.networks import Network
from support.onnx_models import normal, op_names, parse_onnx

FEEDS = qdq.samples(2, 3, 12, 12)
MODES = [
    {},
    {"calibrate_mode": "max", "per_channel": False},
    {"calibrate_mode": "max", "symmetric": True},
    {"calibrate_mode": "max", "weight_scale": "power2"},
    {"calibrate_mode": "max", "weight_scale": "power2", "round_for_shift": False},
    {"calibrate_mode": "max", "weight_scale": "power2", "activation_scale": "max"},
    {"calibrate_mode": "max", "nbit_input": 7, "nbit_weight": 7},
    {"calibrate_mode": "max", "symmetric": True, "nbit_weight": 7},
    {"nbit_weight": 7},
]
SIGNED_WEIGHTS_SATURATE = host_features() & {"sse2", "avxvnni", "avx512vnni"} == {"sse2"}


def exported(model, feeds, folder, **options):
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), feeds, **options)
    relayq.export.to_onnx(qmod, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return qmod, folder / "model.onnx"


def assert_peers_run_it_in_integers(qmod, path, feeds, target="reference", nbit_weight=8):
    """OpenVINO has integer kernels for signed weights only, which 7 bits are by default."""
    count, signed = len(relayq.layers(qmod)), path.with_name("signed.onnx")
    relayq.export.to_onnx(qmod, signed, signed_weights=True)
    for file in path, signed:
        fused = qdq.onnxruntime_operators(file)
        assert fused["QLinearConv"] + fused["QGemm"] == count
    assert qdq.agreement(qmod, path, feeds, target) >= 30
    assert qdq.compile_with_openvino(signed if nbit_weight == 8 else path)[1] == ["u8"] * count
    ours = relayq.build(qmod, target=target, threads=1)
    for file in [path] if SIGNED_WEIGHTS_SATURATE else [path, signed]:
        theirs, _ = qdq.compile_with_openvino(file)
        results = [(ours(**feed), theirs(feed)[0].copy()) for feed in feeds]
        assert sqnr_db(*map(np.concatenate, zip(*results, strict=True))) >= 30


@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")  # the coarsest modes earn one
@pytest.mark.parametrize("options", MODES, ids=str)
def test_every_mode_runs_on_the_integer_kernels_of_the_peers(options, tmp_path):
    qmod, path = exported(qdq.residual_network(), FEEDS, tmp_path, **options)
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)
    assert_peers_run_it_in_integers(qmod, path, FEEDS, nbit_weight=options.get("nbit_weight", 8))


def test_names_and_symbolic_sizes_are_the_sources(tmp_path):
    qmod, path = exported(qdq.residual_network(), FEEDS, tmp_path, calibrate_mode="max")
    graph = onnx.load(path).graph
    assert [(v.name, v.type.tensor_type.shape.dim[0].dim_param) for v in graph.input] == [
        ("x", "n")
    ]
    assert [(v.name, v.type.tensor_type.shape.dim[0].dim_param) for v in graph.output] == [
        ("y", "n")
    ]
    makers = {node.output[0]: node.op_type for node in graph.node}
    assert [makers[name] for name in ("stem", "pooled", "c")] == ["Conv", *["DequantizeLinear"] * 2]
    assert {node.domain for node in graph.node} == {""}
    again = relayq.frontend.from_onnx(path)[0]
    assert [row.name for row in relayq.layers(again)] == [row.name for row in relayq.layers(qmod)]
    assert qdq.agreement(qmod, path, qdq.samples(5, 3, 12, 12)) >= 30


def test_the_range_of_a_residual_branch_clips_nothing_that_the_sum_keeps(tmp_path):
    """The branch nearly cancels the shortcut, so both are far larger than their sum."""
    text = """g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        shortcut = Conv(x, eye)
        branch = Conv(shortcut, opposite)
        sum = Add(branch, shortcut)
        y = Conv(sum, eye)
    }"""
    eye = np.eye(4, dtype=np.float32)[..., None, None]
    model, feeds = parse_onnx(text, eye=eye, opposite=eye * -0.7), qdq.samples(1, 4, 8, 8)
    qmod, path = exported(model, feeds, tmp_path, calibrate_mode="max")
    assert qdq.onnxruntime_operators(path)["QLinearAdd"] == 1
    assert qdq.agreement(qmod, path, feeds) >= 28


@pytest.mark.parametrize("shortcut", [(0, 1), (1 / 30, 1 / 30)], ids=["large", "small"])
def test_equalizing_a_residual_sum_does_not_coarsen_its_branch(shortcut, tmp_path):
    """A few channels of the sum are 30 times smaller than the others, and matter as much."""
    text = """g (float[1, 512, 4, 4] x) => (float[1, 512, 4, 4] y) {
        stem = Conv(x, first)
        shortcut = Relu(stem)
        branch = Conv(shortcut, second)
        sum = Add(branch, shortcut)
        kept = Relu(sum)
        y = Conv(kept, last)
    }"""
    mix = normal(512, 512, 1, 1) / 16
    sizes, kept = np.repeat(np.float32([(1 / 30, 1), shortcut]), (8, 504), 1)[..., None, None]
    first = np.eye(512, dtype=np.float32)[..., None, None] * kept
    second = mix * sizes[..., None] / kept.max()
    model = parse_onnx(text, first=first, second=second, last=mix / sizes)
    feeds = qdq.samples(1, 512, 4, 4, count=16)
    qmod, path = exported(model, feeds, tmp_path)
    assert np.ndim(relayq.layers(qmod)[-1].input_scale)
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)
    assert qdq.agreement(qmod, path, feeds) >= 33


@pytest.mark.parametrize("mode", ["auto", "max"])
def test_transformer(mode, tmp_path):
    qmod, path = exported(
        qdq.transformer_block(), qdq.samples(2, 5, 16), tmp_path, calibrate_mode=mode
    )
    assert ("qnn.quantize_rows" in op_names(qmod)) == (mode == "auto")
    assert qdq.agreement(qmod, path, qdq.samples(3, 7, 16)) >= 45
    # Attention has no scales, and is float in the file even where relayq runs it in int16.
    theirs, ours = map(qdq.scales, (relayq.frontend.from_onnx(path)[0], qmod))
    assert [row for row in theirs if row[-1]] == [row for row in ours if row[-1]]
    assert len(theirs) == len(ours)


@pytest.mark.parametrize(
    "middle",
    [
        "b = Tanh(a)",
        "g = Sigmoid(a) b = Mul(a, g)",
        "m = GlobalAveragePool(a) e = Conv(m, mix) g = Sigmoid(e) b = Mul(a, g)",
        "b = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)",
        'r = Relu(a) b = Pad <mode = "constant"> (r, pads, half)',
        "r = Relu(a) b = Sub(r, a)",
        "b = ConvTranspose <strides = [2, 2], output_padding = [1, 1]> (a, up)",
        "b = ConvTranspose <strides = [2, 2], group = 2> (a, grouped)",
        'b = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (a, up)',
        'b = MaxPool <auto_pad = "SAME_LOWER", kernel_shape = [2, 2], strides = [2, 2]> (a)',
        "b = Resize(a, , twice)",
    ],
)
def test_integer_operators_between_layers(middle, tmp_path):
    text = (
        f"g (float[n, 3, h, w] x) => (float[] y) {{ a = Conv(x, first) {middle} y = Conv(b, mix) }}"
    )
    weights = {"first": normal(8, 3, 1, 1), "mix": normal(8, 8, 1, 1) / 3, "up": normal(8, 8, 3, 3)}
    others = {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "half": 0.5, "twice": [1.0, 1.0, 2.0, 2.0]}
    model = parse_onnx(text, grouped=normal(8, 4, 2, 2), **weights, **others)
    qmod, path = exported(model, FEEDS, tmp_path, calibrate_mode="max")
    assert qdq.agreement(qmod, path, [*FEEDS[:2], *qdq.samples(1, 3, 7, 9, count=1)]) >= 40
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)


def test_embedding_and_lstm(tmp_path):
    text = """g (int64[t, n] x) => (float[t, 1, n, 16] y) {
        rows = Gather(table, x)
        y = LSTM <hidden_size = 16> (rows, w, r)
    }"""
    model = parse_onnx(
        text, table=normal(300, 24), w=normal(1, 64, 24) / 5, r=normal(1, 64, 16) / 4
    )
    feeds = [{"x": x} for x in np.random.default_rng(0).integers(0, 300, (4, 6, 2))]
    qmod, path = exported(model, feeds, tmp_path)
    assert "qnn.lstm" in op_names(qmod)
    assert qdq.agreement(qmod, path, feeds) >= 40
    ours = relayq.build(qmod, target="reference")(**feeds[0])
    assert sqnr_db(ours, qdq.compile_with_openvino(path)[0](feeds[0])[0]) >= 40


@pytest.mark.parametrize("feeds", [FEEDS, None], ids=["static", "dynamic"])
def test_a_file_that_was_quantized_elsewhere_exports_again(feeds, tmp_path):
    options = {"form": "QOperator", "activation_type": "QUInt8"} if feeds else {}
    network = qdq.residual_network()
    source = qdq.quantized_by_onnxruntime(network, tmp_path, feeds, weight_type="QUInt8", **options)
    mod, _ = relayq.frontend.from_onnx(source)
    relayq.export.to_onnx(mod, tmp_path / "again.onnx")
    assert qdq.agreement(mod, tmp_path / "again.onnx", FEEDS) >= 45


def test_a_simulation_is_refused(tmp_path):
    with pytest.raises(relayq.Error, match="without do_simulation"):
        exported(qdq.residual_network(), FEEDS, tmp_path, do_simulation=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenetv2", "minilm"])
def test_reference_models(name, tmp_path):
    network, path = Network(name, samples=8), tmp_path / "model.onnx"
    qmod = network.quantized
    relayq.export.to_onnx(qmod, path)
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)
    if name.startswith("resnet"):
        assert_peers_run_it_in_integers(qmod, path, network.workload.evaluation[:4], "cpu")
        return
    # A code that rounds the other way changes many after it. Both must be as accurate.
    ours = network.sqnr_db(network.int8_model)
    theirs = network.sqnr_db(peers.onnxruntime_runner(path, threads=1))
    if name == "minilm":
        assert theirs >= ours - 1 > 20
    else:  # the file rounds each residual branch once more
        assert theirs >= ours - 2 > 15


def test_equalized_layers_stay_integer_and_keep_their_source_scales(tmp_path):
    case = CASES["depthwise_ranges"]()
    qmod, path = exported(case.model, case.calibration, tmp_path)
    assert any(np.ndim(row.input_scale) for row in relayq.layers(qmod))
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)
    assert qdq.onnxruntime_operators(path)["QLinearConv"] == 3  # the last gives floats
    assert qdq.agreement(qmod, path, case.evaluation, "reference") >= 30
