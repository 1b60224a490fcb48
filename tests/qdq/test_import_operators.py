"""Single quantized operators, and the corners where being integer could mean being wrong."""

import numpy as np
import onnx
import onnx.reference
import pytest

import relayq
from support import run_onnxruntime
from support.onnx_models import normal, one_node, op_names, parse_onnx

F = np.float32


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([len(shape), *shape])
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def run(model, feed, target="reference"):
    mod, params = relayq.frontend.from_onnx(model)
    return mod, relayq.build(mod, params, target=target, threads=1)(**feed)


def by_definition(model, feed):
    return onnx.reference.ReferenceEvaluator(model).run(None, feed)[0]


def microsoft_cases(t):
    """Operands and attributes, with codes of type `t`."""
    x, a, b, y = codes(t, 2, 4, 6, 6), (F(0.031), t(9)), (F(0.017), t(100)), (F(0.047), t(20))
    matrix, weight = codes(t, 5, 12), (codes(np.int8, 7, 12), normal(7) ** 2 / 999 + F(1e-4))
    gemm = (matrix, *a, *weight, np.zeros(7, np.int8), codes(np.int16, 7).astype(np.int32))
    probability = F(1 / 256), t(np.iinfo(t).min)
    return [
        ("QLinearAdd", (x, *a, codes(t, 4, 1, 1), *b, *y), {}),
        ("QLinearMul", (x, *a, codes(t, 2, 4, 1, 1), *b, F(0.1), t(60)), {}),
        ("QLinearSigmoid", (x, *a, *probability), {}),
        ("QLinearLeakyRelu", (x, *b, *y), {"alpha": 0.2}),
        ("QLinearSoftmax", (x, *a, *probability), {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", (x, *a, *probability), {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", (x, *a, *y), {"channels_last": 0}),
        ("QLinearGlobalAveragePool", (x, *a, *y), {"channels_last": 1}),
        ("QLinearAveragePool", (x, *a, *y), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QGemm", (*gemm, *y), {"transB": 1, "alpha": 0.5}),
        ("QGemm", gemm, {"transB": 1}),
        ("MatMulIntegerToFloat", (matrix, weight[0].T, a[0], weight[1], a[1], None, normal(7)), {}),
        ("DynamicQuantizeMatMul", (normal(5, 12), weight[0].T, weight[1], None, normal(7)), {}),
    ]


def in_microsoft_domain(model):
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def assert_nearly_the_codes_of_onnxruntime(model, feed):
    (expected,), (_, actual) = run_onnxruntime(model, feed).values(), run(model, feed)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.ptp(expected.astype(F)) > 0
    if expected.dtype == F:
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    else:
        differences = np.abs(actual.astype(int) - expected)
        assert differences.max() <= 1
        assert differences.mean() <= 0.02


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs"), [*microsoft_cases(np.uint8), *microsoft_cases(np.int8)]
)
def test_microsoft_operators(op_type, operands, attrs):
    model, feed = one_node(op_type, *operands)
    model.graph.node[0].attribute.extend(map(onnx.helper.make_attribute, attrs, attrs.values()))
    assert_nearly_the_codes_of_onnxruntime(in_microsoft_domain(model), feed)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearConcat <axis = -1> (s, z, x, s, z, x, t, z, other, t, z)",
        "QLinearWhere(mask, x, s, z, other, t, z, s, z)",
    ],
)
def test_microsoft_operators_whose_data_does_not_come_first(node):
    x = codes(np.uint8, 3, 8)
    stored = {"s": 0.03, "t": 0.0171, "z": np.uint8(77), "other": x[::-1], "mask": normal(3, 8) > 0}
    model = parse_onnx(f"g (uint8[3, 8] x) => (uint8[3, ?] y) {{ y = {node} }}", **stored)
    assert_nearly_the_codes_of_onnxruntime(in_microsoft_domain(model), {"x": x})


def test_a_standard_name_in_another_domain_is_not_taken_for_the_standard_operator():
    model, _ = one_node("Pad", normal(3), opset=20)
    with pytest.raises(relayq.Error, match=r"unsupported operators: com\.microsoft\.Pad"):
        relayq.frontend.from_onnx(in_microsoft_domain(model))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_weights_with_any_zero_point_are_exact(groups, target):
    weight, zero_points = codes(np.uint8, 4, 4 // groups, 3, 3), np.uint8([0, 255, 128, 37])
    weight[:, 0, 0, :2] = 0, 255
    x = codes(np.int8, 1, 4, 5, 5)
    attrs = {"group": groups, "pads": [1, 0, 1, 2]}
    model, feed = one_node("ConvInteger", x, weight, np.int8(-5), zero_points, **attrs)
    centred = x.astype(F) + 5, weight.astype(F) - zero_points[:, None, None, None]
    mod, actual = run(model, feed, target)
    np.testing.assert_array_equal(actual, by_definition(*one_node("Conv", *centred, **attrs)))
    assert [row.precision for row in relayq.layers(mod)] == ["int8"]


def dense_model(weight, scale, zero_point, axis=1, input_zero=np.uint8(128)):  # noqa: B008
    text = f"""g (float[4, {len(weight)}] x) => (float[4, ?] y) {{
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        w = DequantizeLinear <axis = {axis}> (codes, scale, zero_point)
        y = MatMul(d, w)
    }}"""
    stored = {"codes": weight, "scale": scale, "zero_point": zero_point}
    return parse_onnx(text, 21, s=0.02, z=input_zero, **stored), {"x": normal(4, len(weight))}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (
            dense_model(codes(np.int8, 6, 6), normal(6) ** 2, np.zeros(6, np.int8), 0),
            "varies within",
        ),
        (dense_model(codes(np.int16, 6, 3), 0.001, np.int16(3)), "more than 8 bits"),
        (dense_model(codes(np.int8, 6, 3), 0.1, np.int8(0), 1, np.int16(5)), "its input 8 bits"),
        (dense_model(np.full((70_000, 1), -128, np.int8), 0.1, np.int8(127)), "overflow"),
    ],
)
def test_a_layer_that_integers_cannot_compute_stays_float(case, reason):
    model, feed = case
    # A second, ordinary layer makes the module a quantized one, which has reasons.
    other, _ = dense_model(codes(np.int8, feed["x"].shape[1], 2) // 16, 0.1, np.int8(0))
    other = onnx.compose.add_prefix(other, "other/", rename_inputs=False)
    model.graph.node.extend(other.graph.node)
    model.graph.initializer.extend(other.graph.initializer)
    model.graph.output.extend(other.graph.output)
    mod, (actual, _) = run(model, feed)
    expected = by_definition(model, feed)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    first, second = relayq.layers(mod)
    assert (first.precision, second.precision) == ("float32", "int8")
    assert reason in first.reason


@pytest.mark.parametrize("scale", [0.5, 0.02, 2 / 255])
def test_inputs_on_ties_round_as_onnx_says(scale):
    x = (np.arange(-300, 300, dtype=F) / 2) * F(scale)
    model, feed = one_node("QuantizeLinear", x, scale, np.int8(3))
    np.testing.assert_array_equal(run(model, feed, "cpu")[1], by_definition(model, feed))


def qlinear_matmul(x_scale, weight_scale, y_scale):
    x, weight = codes(np.uint8, 64, 9), codes(np.int8, 9, 33) // 32
    operands = (x_scale, np.uint8(128), weight, weight_scale, np.int8(0), y_scale, np.uint8(100))
    model, feed = one_node("QLinearMatMul", x, *operands)
    ratio = np.float64(F(x_scale) * F(weight_scale) / F(y_scale))
    return model, feed, np.clip(np.rint((x.astype(int) - 128) @ weight * ratio) + 100, 0, 255)


@pytest.mark.parametrize(
    "scales",
    [(0.5, 0.25, 1.0), (0.013, 0.7, 0.11), (1e-6, 1e-6, 1e-11), (1.0, 1.0, 1e-7), (1, 0, 1)],
)
def test_a_rescale_is_exact_and_rounds_ties_to_even(scales):
    model, feed, expected = qlinear_matmul(*map(float, scales))
    np.testing.assert_array_equal(run(model, feed, "cpu")[1], expected)


def test_ordinary_scales_need_no_floats():
    mod, _ = relayq.frontend.from_onnx(qlinear_matmul(0.013, 0.7, 0.11)[0])
    assert op_names(mod) == {"var", "const", "qnn.dense", "qnn.requantize"}


def test_a_border_between_codes_keeps_its_value():
    text = """g (uint8[4] x) => (float[6] y) {
        d = DequantizeLinear(x, s)
        y = Pad(d, pads, value)
    }"""
    model = parse_onnx(text, s=1.0, pads=[1, 1], value=0.4)
    assert run(model, {"x": np.uint8([1, 2, 3, 4])})[1].tolist() == [F(0.4), 1, 2, 3, 4, F(0.4)]


@pytest.mark.parametrize("scale", [F(0.1), normal(20) ** 2])
def test_an_embedding_table_stays_in_bytes(scale):
    text = """g (int64[3] x) => (float[3, 8] y) {
        table = DequantizeLinear <axis = 0> (codes, s)
        y = Gather(table, x)
    }"""
    model, feed = (
        parse_onnx(text, 19, codes=codes(np.int8, 20, 8), s=scale),
        {"x": np.int64([3, 0, -1])},
    )
    mod, actual = run(model, feed)
    np.testing.assert_array_equal(actual, by_definition(model, feed))
    assert {node.dtype for node in mod.main.nodes if node.is_const and node.shape == (20, 8)} == {
        "uint8"
    }


def test_layers_inside_a_branch_are_integer():
    text = """g (float[4, 6] x, bool c) => (float[4, 6] y) {
        y = If (c) <
            then_branch = t () => (float[4, 6] a) {
                q = QuantizeLinear(x, s)
                d = DequantizeLinear(q, s)
                w = DequantizeLinear(codes, s)
                a = MatMul(d, w)
            },
            else_branch = e () => (float[4, 6] b) { b = Neg(x) }
        >
    }"""
    model = parse_onnx(text, 19, s=0.02, codes=codes(np.int8, 6, 6))
    feed = {"x": normal(4, 6), "c": np.array(True)}
    mod, actual = run(model, feed)
    np.testing.assert_allclose(actual, by_definition(model, feed), atol=1e-5)
    assert [row.precision for row in relayq.layers(mod)] == ["int8"]
