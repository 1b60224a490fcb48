"""Elementwise operators, reductions, products and movement, against ONNX Runtime and loops."""

import math

import numpy as np
import pytest

from relayq import Error, build, ops, parse
from support.graphs import module, run
from support.oracles import apply, assert_close, normal, onnx_result

X = normal(2, 3, 4) * 3


@pytest.mark.parametrize(
    "name",
    ["Sqrt", "Exp", "Log", "Erf", "Tanh", "Sin", "Cos", "Floor", "Ceil", "Relu", "Sigmoid", "Gelu"],
)
def test_unary(name):
    assert_close(apply(getattr(ops, name.lower()), X), onnx_result(name, X))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (ops.add, "Add"),
        (ops.subtract, "Sub"),
        (ops.multiply, "Mul"),
        (ops.divide, "Div"),
        (ops.maximum, "Max"),
        (ops.minimum, "Min"),
        (ops.equal, "Equal"),
        (ops.less, "Less"),
        (ops.less_equal, "LessOrEqual"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_binary(op, name, dtype):
    a, b = np.arange(-7, 8, dtype=dtype)[:, None], np.array([-3, 2, 5], dtype)
    actual, expected = apply(op, a, b), onnx_result(name, a, b)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("op", "attrs", "name", "theirs"),
    [
        (ops.gelu, {"approximate": True}, "Gelu", {"approximate": "tanh"}),
        (ops.leaky_relu, {"alpha": 0.2}, "LeakyRelu", {"alpha": 0.2}),
        (ops.softmax, {"axis": 1}, "Softmax", {"axis": 1}),
        (ops.log_softmax, {"axis": 0}, "LogSoftmax", {"axis": 0}),
        (ops.transpose, {"axes": [1, 2, 0]}, "Transpose", {"perm": [1, 2, 0]}),
    ],
)
def test_attributes(op, attrs, name, theirs):
    assert_close(apply(op, X, **attrs), onnx_result(name, X, **theirs))


@pytest.mark.parametrize("name", ["Sum", "Prod", "Max", "Min", "Mean"])
def test_reductions(name):
    op = getattr(ops, f"reduce_{name.lower()}", ops.mean)
    assert_close(apply(op, X, axes=[0, 2]), onnx_result(f"Reduce{name}", X, np.int64([0, 2])))


def test_norms():
    expected = onnx_result("LayerNormalization", X, np.ones(4, np.float32), epsilon=0.1)
    assert_close(apply(ops.layer_norm, X, epsilon=0.1), expected)
    expected = X / np.sqrt(np.square(X).mean(-1, keepdims=True) + 0.1)
    assert_close(apply(ops.rms_norm, X, epsilon=0.1), expected)
    statistics = [np.abs(normal(3, seed=seed)) for seed in range(4)]
    expected = onnx_result("BatchNormalization", X, *statistics, epsilon=0.1)
    assert_close(apply(ops.batch_norm, X, *statistics, epsilon=0.1), expected)


def test_products():
    weight = normal(5, 4)
    assert_close(apply(ops.dense, X, weight), onnx_result("MatMul", X, weight.T.copy()))
    other = normal(6, 1, 4, 2)
    assert_close(apply(ops.matmul, X, other), onnx_result("MatMul", X, other))


def test_attention_against_loops():
    query, key, value, mask = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 6), normal(3, 5)
    expected = np.zeros((2, 3, 6))
    for head, row in np.ndindex(2, 3):
        weights = [math.exp(query[head, row] @ key[head, i] / 2 + mask[row, i]) for i in range(5)]
        expected[head, row] = sum(w * v for w, v in zip(weights, value[head], strict=True))
        expected[head, row] /= sum(weights)
    assert_close(apply(ops.attention, query, key, value, mask, scale=0.5), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add(uint8[](200), uint8[](100))", 44),
        ("multiply(int32[](2147483647), 2)", -2),
        ("divide(int32[2](-7, 7), int32[2](2, 0))", [-3, 0]),
        ("power(int32[3](2, 2, -1), int32[3](3, -1, -3))", [8, 0, -1]),
        ("right_shift(int32[](-5), 1)", -3),
        ("rint(float32[4](0.5, 1.5, 2.5, -2.5))", [0, 2, 2, -2]),
        ('cast(float32[2](-1.7, 1.7), dtype="int32")', [-1, 1]),
        ('saturate(int32[3](-5, 7, 300), dtype="uint8")', [0, 7, 255]),
        ("clip(float32[3](-2, nan, 2), a_min=-1.0, a_max=1.0)", [-1, np.nan, 1]),
        ("nn.softmax(float32[3](1e30, 1e30, -inf), axis=0)", [0.5, 0.5, 0]),
        ("sigmoid(float32[2](-1000, 1000))", [0, 1]),
        ("max(float32[0](), axes=[0])", [-np.inf]),
        ("strided_slice(iota(size=6), begin=[4], shape=[3], steps=[-2])", [4, 2, 0]),
        ("take(iota(size=6), int32[1, 2](-1, 2), axis=0)", [[5, 2]]),
        ("nn.pad(iota(size=2), pad_width=[[1, 2]], pad_value=9)", [9, 0, 1, 9, 9]),
    ],
)
def test_edges(body, expected):
    np.testing.assert_array_equal(run(module("", body)), expected)


def test_symbols_take_their_values_from_the_inputs():
    mod = module("%x: float32[n], %y: float32[n]", "sizes(values=[<2*n + 1>], shape=[])")
    assert run(mod, normal(3), normal(3)) == 7
    with pytest.raises(Error, match="has the shape"):
        run(mod, normal(3), normal(4))


def test_an_error_at_run_time_names_its_tensor():
    mod = module("%i: int64[]", "%word = take(float32[2](1, 2), %i, axis=0) return %word")
    with pytest.raises(Error, match=r"'word'.*out of range"):
        run(mod, np.int64(2))


@pytest.mark.parametrize("rows", ["1000000000", "n"])
def test_the_interpreter_refuses_a_result_larger_than_memory(rows):
    mod = parse(
        f"""def @main(%x: float32[n, 1]) {{
            %huge = broadcast_to(sum(%x, axes=[0]), shape=[<{rows}>, 1000000000000])
            return sum(%huge, axes=[0, 1]) }}"""
    )
    with pytest.raises(Error, match=r"'huge': its result needs .* MiB"):
        build(mod, target="reference")(np.ones((1000, 1), np.float32))
