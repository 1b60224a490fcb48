"""What an import assumes of a symbolic size is checked when the model runs."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from support import sqnr_db
from support.onnx_models import assert_matches_onnxruntime, normal, parse_onnx

STORED = {
    "pair": [2, 2],
    "zero": [0],
    "one": [1],
    "two": np.int64(2),
    "flat": [-1],
    "copied": [0, -1],
    "row": np.ones(4, np.float32),
}


def model_of(lines, opset=17):
    return parse_onnx(f"g (float[n, c] x) => (float[] y) {{ {lines} }}", opset, **STORED)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("lines", "opset", "good", "bad", "message"),
    [
        ("y, b = Split<axis = 1>(x, pair)", 17, (2, 4), (2, 7), r"c must be 4, but c is 7"),
        ("y, b = Split<axis = 1>(x)", 17, (2, 6), (2, 7), "makes 2 equal parts"),
        ("y, b, c, d = Split<num_outputs = 4>(x)", 18, (7, 1), (5, 1), "too few elements"),
        (
            "s = SplitToSequence(x, pair)  y = ConcatFromSequence<axis = 1>(s)",
            *(17, (4, 1), (5, 1), "n must be 4"),
        ),
        ("s = SplitToSequence(x, two)  y = SequenceAt(s, two)", 17, (5, 1), (4, 1), "beyond"),
        ("s = Squeeze(x)  y = Softmax<axis = 0>(s)", 17, (2, 4), (1, 4), "'s' names no axes"),
        ("y = Squeeze(x)", 17, (2, 4), (2, 1), "c must not be 1"),
        ("s = Squeeze(x)  y = Reshape(s, copied)", 17, (2, 4), (1, 4), "names no axes"),
        (
            "s = Squeeze(x, zero)  t = Shape(s)  y = Cast<to = 1>(t)",
            *(17, (1, 4), (3, 4), "removes axis 0"),
        ),
        ("s = Shape<start = 1>(x)  y = Expand(row, s)", 17, (2, 1), (2, 3), "cannot broadcast"),
        ('y = Einsum<equation = "ii->i">(x)', 17, (3, 3), (2, 3), "two axes labelled 'i'"),
        (
            """t = Transpose(x)  y = Scan<num_scan_inputs = 2, body = b (float[] p, float[] q) =>
                (float[] r) { r = Concat<axis = 0>(p, q) }>(x, t)""",
            *(17, (3, 3), (2, 3), "inputs of one length"),
        ),
        (
            """t = Transpose(x)  f = Sub(t, t)  k = Cast<to = 7>(f)  i = Unsqueeze(k, flat)
            y = GatherND<batch_dims = 1>(x, i)""",
            *(17, (3, 3), (3, 2), "one batch"),
        ),
    ],
)
def test_a_size_gives_the_right_result_or_an_error(lines, opset, good, bad, message, target):
    model = model_of(lines, opset)
    assert_matches_onnxruntime(model, {"x": normal(*good)}, target=target)
    with pytest.raises(relayq.Error, match=message):
        relayq.build(*from_onnx(model), target=target)(normal(*bad))
    if "Squeeze(x)" not in lines:
        with pytest.raises(relayq.Error):
            from_onnx(model, {"x": bad})


def test_fixed_sizes_settle_a_squeeze():
    model = model_of("s = Squeeze(x)  y = Softmax<axis = 0>(s)")
    fixed = relayq.build(*from_onnx(model, {"x": (1, 4)}), target="reference")
    assert fixed(np.zeros((1, 4))).tolist() == [0.25] * 4


def test_a_squeeze_that_is_reshaped_at_once_takes_every_size():
    model = model_of("s = Squeeze(x)  y = Reshape(s, flat)")
    assert_matches_onnxruntime(model, *({"x": normal(*s)} for s in [(1, 4), (1, 1), (3, 2)]))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_a_squeeze_of_a_size_that_the_data_decides(target):
    model = parse_onnx("g (bool[3] x) => (int64[] y) { i = NonZero(x)  y = Squeeze(i) }")
    built = relayq.build(*from_onnx(model), target=target)
    assert built([True, False, True]).tolist() == [0, 2]
    with pytest.raises(relayq.Error, match="names no axes"):
        built([True, False, False])


def test_a_branch_that_does_not_run_asks_for_nothing():
    model = parse_onnx(
        """g (bool c, float[n] x) => (float[] y) {
            y = If(c) <then_branch = t () => (float[] p) { p, r = Split(x, pair) },
                       else_branch = e () => (float[] q) { q = Neg(x) }> }""",
        **STORED,
    )
    built = relayq.build(*from_onnx(model), target="reference")
    assert built(False, np.ones(5)).shape == (5,)
    with pytest.raises(relayq.Error, match="n must be 4"):
        built(True, np.ones(5))


def test_a_model_that_ends_in_a_squeeze_is_calibrated_on_batches_of_any_size():
    model = parse_onnx(
        """g (float[n, 16] x) => (float[n] y) {
            h = MatMul(x, w)  r = Relu(h)  m = MatMul(r, v)  y = Squeeze(m) }""",
        w=normal(16, 32),
        v=normal(32, 1),
    )
    x, imported = normal(65, 16), from_onnx(model)
    for dataset in (x, [x[:64], x[64:]], list(x[:, None])):
        built = relayq.build(relayq.quantize(*imported, dataset))
        assert sqnr_db(relayq.build(*imported)(x), built(x)) > 30
    with pytest.raises(relayq.Error, match="names no axes"):
        built(x[:1])


def test_a_batch_norm_does_not_broadcast_one_channel():
    model = parse_onnx(
        "g (float[2, c, 4] x) => (float[] y) { y = BatchNormalization(x, s, s, s, s) }",
        s=[1.0, 2.0, 3.0],
    )
    with pytest.raises(relayq.Error, match="a channel for each of its gains"):
        relayq.build(*from_onnx(model))(normal(2, 1, 4))
