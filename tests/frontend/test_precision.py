"""Float16 and float64 models, and integers that no float holds."""

import numpy as np
import onnx
import pytest

import relayq
from relayq.frontend import from_onnx
from support import run_onnxruntime, sqnr_db
from support.onnx_models import assert_matches_onnxruntime, normal, parse_onnx

NOW = 1.7e9
both_targets = pytest.mark.parametrize("target", ["reference", "cpu"])


def run(model, *inputs, target="reference"):
    return relayq.build(*from_onnx(model), target=target, threads=1)(*inputs)


def dense_dtype(model):
    return next(n.dtype for n in from_onnx(model)[0].main.nodes if n.op.name == "nn.dense")


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_float_types_compute_in_float32_and_keep_their_ends(kind, dtype):
    x, w = normal(2, 4).astype(dtype), normal(4, 3).astype(dtype)
    model = parse_onnx(
        f"g ({kind}[2, 4] x) => ({kind}[2, 3] y) {{ m = MatMul(x, w)  y = Max(m, lowest) }}",
        w=w,
        lowest=np.finfo(dtype).min,
    )
    assert dense_dtype(model) == "float32"
    y = run(model, x)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, x.astype(np.float64) @ w, rtol=1e-3)


@pytest.mark.parametrize("factor", [1e300, 1e-300])
def test_float64_stays_where_float32_cannot_hold_a_constant(factor):
    model = parse_onnx(
        "g (double[1, 1] x) => (double[1, 1] y) { y = MatMul(x, w) }", w=np.array([[factor]])
    )
    assert run(model, np.array([[2.0]])).item() == 2 * factor


def test_casts_inside_a_float32_model_keep_their_precision():
    model = parse_onnx(
        """g (float[2] x) => (float[2] rounded, float[2] exact) {
            half = Cast<to = 10>(x)  again = CastLike(x, half)  rounded = Cast<to = 1>(again)
            wide = Cast<to = 11>(x)  up = Add(wide, big)  down = Sub(up, big)
            exact = Cast<to = 1>(down) }""",
        big=np.float64(2**40),
    )
    rounded, exact = run(model, np.float32([2049, 1e6]))
    assert (rounded.tolist(), exact.tolist()) == ([2048, np.inf], [2049, 1e6])


def test_large_float64_inputs_are_centred_before_a_layer_narrows_them():
    model = parse_onnx(
        "g (double[8, 16] x) => (double[8, 4] y) { c = Sub(x, mean)  y = Gemm(c, w, b) }",
        mean=np.full(16, 1.7e9),
        w=normal(16, 4).astype(np.float64),
        b=np.ones(4),
    )
    feed = {"x": normal(8, 16).astype(np.float64) + 1.7e9}
    assert_matches_onnxruntime(model, feed)
    quantized = relayq.quantize(*from_onnx(model), [feed])
    assert [(row.name, row.precision) for row in relayq.layers(quantized)] == [("y", "int8")]
    actual = relayq.build(quantized, threads=1)(**feed)
    assert sqnr_db(run_onnxruntime(model, feed)["y"], actual) > 35


@both_targets
@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("double", "d = Sub(b, a)"),
        ("double", "n = Neg(a)  d = Sum(b, n)"),
        ("double", "p = Mul(a, two)  q = Mul(b, two)  r = Sub(q, p)  d = Div(r, two)"),
        ("double", "d = Mod<fmod = 1>(b, hundred)"),
        ("double", "d = local.Since(a, b)"),
        ("int64", "p = Cast<to = 11>(a)  q = Cast<to = 11>(b)  d = Sub(q, p)"),
    ],
)
def test_float64_lasts_until_the_first_layer(kind, lines, target):
    model = parse_onnx(
        f"""g ({kind}[n, 2] a, {kind}[n, 2] b) => (double[n, 2] y) {{ {lines}  y = MatMul(d, w) }}
        <domain: "local", opset_import: ["" : 18]> Since (s, t) => (u) {{ u = Sub(t, s) }}""",
        w=np.eye(2),
        two=np.float64(2),
        hundred=np.float64(100),
    )
    start = np.full((1, 2), NOW, kind)
    assert dense_dtype(model) == "float32"
    assert run(model, start, start + np.array([3, 40]), target=target).tolist() == [[3, 40]]


def test_a_small_centre_keeps_its_digits_too():
    model = parse_onnx(
        "g (double[n, 1] x) => (double[n, 1] y) { d = Sub(x, longitude)  y = MatMul(d, metres) }",
        longitude=np.float64([122.2945]),
        metres=np.float64([[111e3]]),
    )
    np.testing.assert_allclose(run(model, [[122.29451]], target="cpu"), 1.11, rtol=1e-5)


@both_targets
@pytest.mark.parametrize("start", ["t", "now"])
def test_a_result_becomes_a_time_again_in_float64(start, target):
    model = parse_onnx(
        f"""g (double[1, 2] t) => (double[1, 2] y, bool[1, 2] later) {{
            d = Sub(t, now)  h = MatMul(d, w)  r = Relu(h)  y = Add(r, {start})
            later = Greater(y, t) }}""",
        now=np.float64(NOW),
        w=2 * np.eye(2),
    )
    y, later = run(model, NOW + np.float64([[1, 5]]), target=target)
    assert (y - NOW).tolist() == [[3, 15] if start == "t" else [2, 10]]
    assert later.all()


def test_a_float64_network_is_quantized_and_runs_without_the_interpreter():
    model = parse_onnx(
        """g (double[n, 16] x) => (double[n, 4] y) {
            c = Sub(x, mean)  s = Div(c, spread)  h = Gemm(s, w, b)  r = Relu(h)
            m = MatMul(r, v)  z = Add(m, offset)  y = Softmax(z) }""",
        mean=np.full(16, NOW),
        spread=np.full(16, 2.0),
        offset=np.ones(4),
        w=np.float64(normal(16, 8)) / 4,
        b=np.ones(8),
        v=np.float64(normal(8, 4)) / 3,
    )
    feed = {"x": np.float64(normal(64, 16)) + NOW}
    assert_matches_onnxruntime(model, feed, target="cpu")
    quantized = relayq.quantize(*from_onnx(model), [feed])
    assert [row.precision for row in relayq.layers(quantized)] == ["int8", "int8"]
    built = relayq.build(quantized, threads=1)
    assert "interpreter" not in [step.kernel for step in built.profile(feed, 1).steps]
    assert sqnr_db(run_onnxruntime(model, feed)["y"], built(**feed)) > 30


def test_layers_inside_a_branch_are_narrowed_alone():
    model = parse_onnx(
        """g (bool c, double[1, 2] a, double[1, 2] b) => (double[1, 2] y) {
            y = If(c) <then_branch = t () => (double[] p) { d = Sub(b, a)  p = MatMul(d, w) },
                       else_branch = e () => (double[] q) { q = Sub(a, b) }> }""",
        w=np.eye(2),
    )
    start = np.full((1, 2), NOW)
    assert run(model, True, start, start + 3).tolist() == [[3, 3]]
    assert "nn.dense(" in (text := str(from_onnx(model)[0])) and "float32[1, 2]" in text


@both_targets
def test_large_integers_keep_every_digit(target):
    big = 2**60
    model = parse_onnx(
        """g (int64[2] x) => (int64[2] d, bool[2] above, int64[2] c, int64[1] m) {
            d = Sub(x, big)  above = Greater(x, big)  c = Clip(x, big, most)  m = ReduceMax(x) }""",
        big=np.int64(big),
        most=np.int64(big + 1),
    )
    results = run(model, np.int64([big - 1, big + 3]), target=target)
    assert [y.tolist() for y in results] == [[-1, 3], [False, True], [big, big + 1], [big + 3]]


BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_cast_to_bfloat16_rounds_to_the_nearest_even(target):
    model = parse_onnx("g (float[n] x) => (float[] y) { b = Cast<to = 16>(x) y = Cast<to = 1>(b) }")
    # Every sign, exponent and mantissa of a normal number, at a tie and on both sides of it.
    tops = np.arange(1 << 16, dtype=np.uint32)
    tops = tops[(tops & 0x7F80 != 0) & (tops & 0x7F80 != 0x7F80)]
    x = (tops[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(np.float32)
    x = np.float32([*x.ravel(), 0, np.inf, -np.inf, np.nan])
    got = relayq.build(*from_onnx(model), target=target)(x)
    np.testing.assert_array_equal(got, x.astype(BFLOAT16).astype(np.float32))


def test_a_bfloat16_model_takes_either_type_and_gives_float32():
    weight, x = normal(4, 3).astype(BFLOAT16), normal(2, 4).astype(BFLOAT16)
    model = parse_onnx("g (bfloat16[2, 4] x) => (bfloat16[] y) { y = MatMul(x, w) }", w=weight)
    built = relayq.build(*from_onnx(model), target="reference")
    for given in x, np.float32(x):
        np.testing.assert_allclose(built(given), np.float32(x) @ np.float32(weight), rtol=1e-5)
