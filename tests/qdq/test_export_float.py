"""Float modules as ONNX: every operator that the front ends make, and what is refused."""

import numpy as np
import onnx
import pytest

import relayq
from benchmarks import workloads
from relayq import ops
from relayq.export.onnx import proto  # noqa: F401 - fills EMITTERS
from relayq.export.onnx.writer import EMITTERS
from relayq.ir.node import CONST, ITEM, VAR, operators
from support import qdq, run_onnxruntime, skip_if_unavailable, zoo_model
from support.onnx_models import normal, one_node, parse_onnx

IMAGE, SEQUENCE = normal(2, 4, 7, 6), normal(5, 2, 3)


def assert_survives(model, feed, folder):
    mod, params = relayq.frontend.from_onnx(model)
    relayq.export.to_onnx(mod, folder / "model.onnx", params)
    expected = relayq.build(mod, params, target="reference").run(feed)
    actual = run_onnxruntime(folder / "model.onnx", feed)
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(actual[name], want, rtol=1e-3, atol=1e-4)


def recurrence(gates, directions=1):
    rows = 4 * gates
    weights = normal(directions, rows, 3), normal(directions, rows, 4), normal(directions, 2 * rows)
    return SEQUENCE, *weights, np.int32([5, 3])


CASES = [
    ("Conv", (IMAGE, normal(6, 2, 3, 3), normal(6)), {"group": 2, "dilations": [2, 1]}),
    ("Conv", (IMAGE, normal(6, 4, 3, 2)), {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    (
        "Conv",
        (IMAGE, normal(6, 4, 3, 2)),
        {"auto_pad": "SAME_UPPER", "strides": [2, 2], "dilations": [2, 2]},
    ),
    ("ConvTranspose", (IMAGE, normal(4, 3, 3, 3), normal(6)), {"group": 2, "pads": [1, 0, 2, 1]}),
    (
        "ConvTranspose",
        (IMAGE, normal(4, 3, 3, 3), normal(3)),
        {"strides": [2, 2], "output_shape": [14, 12]},
    ),
    ("MaxPool", (IMAGE,), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    (
        "AveragePool",
        (IMAGE,),
        {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ),
    ("BatchNormalization", (IMAGE, normal(4), normal(4), normal(4), normal(4) ** 2), {}),
    ("RMSNormalization", (IMAGE, normal(6)), {"opset": 23}),
    ("InstanceNormalization", (IMAGE, normal(4), normal(4)), {}),
    ("Slice", (IMAGE, [-1, 1], [-99, -1], [2, 3], [-2, 3]), {}),
    ("Slice", (IMAGE, [2], [4], [3], [-1]), {}),
    ("Pad", (IMAGE, [0, 0, 1, 2, 0, 0, 2, 1]), {"mode": "reflect"}),
    ("Resize", (IMAGE, None, [1.0, 1.0, 2.0, 1.5]), {"mode": "linear"}),
    ("Flatten", (IMAGE,), {"axis": 2}),
    ("TopK", (IMAGE, [3]), {"outputs": 2, "largest": 0}),
    ("ArgMax", (IMAGE,), {"axis": 2}),
    ("NonZero", (IMAGE > 1,), {}),
    ("CumSum", (IMAGE, np.int64(2)), {"reverse": 1}),
    ("CumProd", (IMAGE, np.int64(2)), {"opset": onnx.defs.onnx_opset_version()}),
    ("ScatterND", (IMAGE, [[1, 2]], normal(1, 7, 6)), {"reduction": "add"}),
    ("Mod", (IMAGE, -0.7), {"fmod": 1}),
    ("Gelu", (IMAGE,), {"approximate": "tanh", "opset": 20}),
    ("Elu", (IMAGE,), {}),
    ("Det", (normal(2, 3, 3),), {}),
    (
        "RNN",
        recurrence(1),
        {"hidden_size": 4, "activations": ["LeakyRelu"], "activation_alpha": [0.3]},
    ),
    ("GRU", recurrence(3), {"hidden_size": 4, "outputs": 2, "direction": "reverse"}),
    ("GRU", recurrence(3), {"hidden_size": 4, "linear_before_reset": 1, "clip": 1.5}),
    (
        "LSTM",
        (*recurrence(4, 2), None, None, normal(2, 12)),
        {"hidden_size": 4, "outputs": 3, "direction": "bidirectional"},
    ),
    ("NonMaxSuppression", (normal(1, 20, 4), normal(1, 2, 20), [5], [0.3], [0.0]), {}),
    ("RoiAlign", (IMAGE, np.float32([[0, 1, 4, 5], [2, 2, 2.5, 6]]), [1, 0]), {"output_height": 2}),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("op_type", "operands", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_operators(op_type, operands, attrs, symbolic, tmp_path):
    if not onnx.defs.has(op_type):
        pytest.skip(f"this version of onnx has no {op_type}")
    assert_survives(*one_node(op_type, *operands, symbolic=symbolic, **attrs), tmp_path)


def test_every_operator_of_the_front_ends_and_the_quantizer_has_an_onnx_form():
    internal = {CONST, ITEM, VAR, *ops.simulation.SIMULATED_OPS}
    internal |= {ops.int4.unpack, ops.int4.group_scales, ops.blocks.dequantize}  # folded first
    own = [op for op in operators() if op.infer.__module__.startswith("relayq.ops")]
    missing = {op.name for op in own if op not in EMITTERS and op not in internal}
    assert {name for name in missing if not name.startswith(("fus", "test"))} == set()


def test_channels_last(tmp_path):
    x = relayq.var("x", shape=(2, 7, 6, 4))
    y = ops.conv(x, relayq.const(normal(5, 4, 3, 3)), channels_last=True) + relayq.const(normal(5))
    mod = relayq.IRModule.from_expr(ops.max_pool(y, window=(2, 2), channels_last=True))
    relayq.export.to_onnx(mod, tmp_path / "model.onnx")
    assert qdq.agreement(mod, tmp_path / "model.onnx", qdq.samples(2, 7, 6, 4)) >= 100


@pytest.mark.parametrize("go", [False, True])
def test_loops_branches_and_sizes_that_depend_on_data(go, tmp_path):
    text = """g (float[n] x, bool go, int64 trips) => (float[] grown, float[] rows, int64[] range) {
        grown, rows = Loop (trips, , x) <body = b (int64 i, bool on, float[] state)
                => (bool still, float[] next, float[] row) {
            still = Identity(on)
            row = If (go) <
                then_branch = t () => (float[] a) { a = Neg(x) },
                else_branch = e () => (float[] c) { c = Identity(x) }
            >
            next = Concat <axis = 0> (state, row)
        }>
        count = Size(grown)
        last = Add(count, trips)
        range = Range(zero, last, one)
    }"""
    feed = {"x": normal(3), "go": np.array(go), "trips": np.array(2)}
    assert_survives(parse_onnx(text, zero=0, one=1), feed, tmp_path)


def test_outputs_that_are_inputs_constants_or_each_other(tmp_path):
    text = """g (float[3] x) => (float[3] x, float[3] a, float[3] b, float[3] c, float[3] d) {
        a = Identity(x)
        b = Relu(x)
        c = Identity(b)
        d = Identity(w)
    }"""
    assert_survives(parse_onnx(text, w=normal(3)), {"x": normal(3)}, tmp_path)


def test_every_refused_node_is_named_and_the_old_file_stays(tmp_path):
    x, path = relayq.var("x", shape=(3,), dtype="int32"), tmp_path / "model.onnx"
    y = ops.right_shift(ops.left_shift(x, x).replace(name="up"), x).replace(name="down")
    path.write_bytes(b"old")
    with pytest.raises(relayq.Error, match=r"left_shift at 'up'.*right_shift at 'down'"):
        relayq.export.to_onnx(relayq.IRModule.from_expr(y), path)
    assert path.read_bytes() == b"old"


def test_an_unconverted_node_of_another_opset_is_refused(tmp_path):
    model, _ = one_node("DFT", normal(1, 8, 1), opset=20)
    with pytest.raises(relayq.Error, match="opset 19 does not have this form of DFT"):
        relayq.export.to_onnx(relayq.frontend.from_onnx(model)[0], tmp_path / "model.onnx")


def test_a_long_chain(tmp_path):
    y = relayq.var("x", shape=(3,))
    for _ in range(3000):
        y = ops.sin(y)
    relayq.export.to_onnx(relayq.IRModule.from_expr(y), tmp_path / "model.onnx")
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) == 3000


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["version-RFB-320", "silero_vad_16k_sequence", "ch_ppocr_mobile_v2.0_cls_infer"]
)
def test_small_models(name, tmp_path):
    with skip_if_unavailable():
        feeds = workloads.load(name, samples=0).calibration[:2]
    assert_survives(zoo_model(name), feeds[0], tmp_path)
    qmod = relayq.quantize(*relayq.frontend.from_onnx(zoo_model(name)), feeds)
    relayq.export.to_onnx(qmod, tmp_path / "model.onnx")
    assert qdq.agreement(qmod, tmp_path / "model.onnx", feeds, "cpu") >= 25


@pytest.mark.parametrize(
    ("relation", "allowed"),
    [
        ("equal", [3]),
        ("not_equal", [1, 2, 4, 5, 6]),
        ("at_least", [3, 4, 5, 6]),
        ("at_most", [1, 2, 3]),
        ("multiple_of", [3, 6]),
    ],
)
@pytest.mark.parametrize("result", ["nn.relu(%x)", "sum(%x, axes=[0, 1])"])
def test_a_file_refuses_the_sizes_that_its_module_does(relation, allowed, result, tmp_path):
    mod = relayq.parse(f"""def @main(%x: float32[n, 2]) {{
      require {relation}(n, 3) "it was traced so"
      return {result}
    }}""")
    relayq.export.to_onnx(mod, path := tmp_path / "model.onnx")
    again = relayq.build(*relayq.frontend.from_onnx(path), target="reference")
    for size in range(1, 7):
        feed = {"x": normal(size, 2)}
        if size in allowed:
            assert qdq.agreement(mod, path, [feed, {"x": -feed["x"]}]) >= 100
            again.run(feed)
            continue
        with pytest.raises(Exception, match="it was traced so"):
            run_onnxruntime(path, feed)
        with pytest.raises(relayq.Error):
            again.run(feed)
