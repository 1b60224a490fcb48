"""The norms, GELU and attention are found however they are spelled, and only where they are."""

import math

import numpy as np
import pytest

import relayq as r
from relayq import nn, ops
from relayq.ir import IRModule, Origin
from relayq.passes.bind import BindParams
from relayq.passes.simplification import Simplify
from support import zoo_model
from support.graphs import op_names, random_inputs, simplified

LOWEST = float(np.finfo(np.float32).min)
SLOPE = math.sqrt(2 / math.pi)
x = r.var("x", shape=("n", 5, 8))
gain, bias = (r.const(np.random.default_rng(seed).normal(size=8), "float32") for seed in (0, 1))


def ops_after(*outputs):
    return op_names(simplified(IRModule.from_expr(outputs)))


def mean(value, axis=-1):
    return r.mean(value, axis, keepdims=True)


half, centred = x * 0.5, x - mean(x)
variance = mean(centred * centred)
inverse = r.rsqrt(variance + 1e-3) * gain


@pytest.mark.parametrize(
    "y",
    [
        x * (r.erf(x / 2**0.5) + 1) * 0.5,
        0.5 * x * (1 + r.erf(0.5**0.5 * x)),
        (0.5 * (1 + r.erf(x / 2**0.5))) * x,
        (x + x * r.erf(x / 2**0.5)) / 2,
        half + half * r.erf(x / 2**0.5),
        0.5 * x * (1 + r.tanh(SLOPE * (x + 0.044715 * r.power(x, 3)))),
        0.5 * x * (1 + r.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        x * (0.5 + 0.5 * r.tanh(x * (SLOPE + 0.044715 * SLOPE * x * x))),
    ],
)
def test_gelu(y):
    assert ops_after(y) == ["nn.gelu"]


def test_other_factors_stay_around_a_gelu():
    assert ops_after(x * (1 + r.erf(x * 0.3))) == ["multiply", "nn.gelu", "multiply"]


def test_a_gelu_keeps_its_half_from_the_next_layer():
    y = nn.dense(x * (r.erf(x / 2**0.5) + 1) * 0.5, r.const(np.ones((2, 8), np.float32)))
    assert ops_after(y) == ["nn.gelu", "nn.dense"]


@pytest.mark.parametrize(
    "outputs",
    [
        [0.5 * x * (2 + r.erf(x / 2**0.5))],
        [0.5 * x * (1 + r.tanh(SLOPE * x))],
        [0.5 * x * (1 + r.tanh(SLOPE * (x + 0.05 * x * x * x)))],
        [0.5 * r.exp(x) * (1 + r.erf(x / 2**0.5))],
        [0.5 * x * (1 + r.erf(x / 2**0.5)), r.erf(x / 2**0.5)],
    ],
)
def test_not_gelu(outputs):
    assert "nn.gelu" not in ops_after(*outputs)


@pytest.mark.parametrize(
    "y",
    [
        centred / r.sqrt(variance + 1e-3) * gain + bias,
        gain * (x - mean(x)) / r.sqrt(1e-3 + mean(r.power(x - mean(x), 2))) + bias,
        r.power(variance + 1e-3, -0.5) * centred * gain + bias,
        centred * r.expand_dims(r.rsqrt(r.variance(x, -1) * 1.1 + 1e-3), -1) * gain + bias,
        x * inverse + (bias - mean(x) * inverse),
        centred * r.rsqrt(r.maximum(mean(x * x) - mean(x) * mean(x), 0) + 1e-3) * gain + bias,
        centred / r.sqrt(r.sum(centred * centred, -1, keepdims=True) / 7 + 1e-3) * gain + bias,
    ],
)
def test_layer_norm(y):
    assert ops_after(y) == ["nn.layer_norm", "multiply", "add"]


@pytest.mark.parametrize(("axes", "view"), [(1, "transpose"), ((1, 2), "reshape")])
def test_layer_norm_along_other_axes(axes, view):
    y = (x - mean(x, axes)) / r.sqrt(r.variance(x, axes, keepdims=True) + 1e-3)
    assert ops_after(y) == [view, "nn.layer_norm", view]


@pytest.mark.parametrize(
    "outputs",
    [
        [x / r.sqrt(variance + 1e-3)],
        [x / r.sqrt(mean(x * x) + 1e-3)],
        [centred / r.sqrt(mean(x * x) + 1e-3)],
        [centred / (r.sqrt(variance) + 1e-3)],
        [centred / r.sqrt(mean(centred * centred, 1) + 1e-3)],
        [centred / r.sqrt(variance + gain * gain)],
        [centred / r.sqrt(variance + 1e-3), centred],
    ],
)
def test_not_layer_norm(outputs):
    assert "nn.layer_norm" not in ops_after(*outputs)


@pytest.mark.parametrize(
    "y",
    [
        x / r.sqrt(mean(x * x) + 1e-3) * gain,
        gain * (x * r.rsqrt(1e-3 + mean(r.power(x, 2)))),
        3 * r.power(mean(x * x) + 1e-3, -0.5) * x,
    ],
)
def test_rms_norm(y):
    assert ops_after(y) == ["nn.rms_norm", "multiply"]


@pytest.mark.parametrize(
    "outputs",
    [
        [x / (r.sqrt(mean(x * x)) + 1e-3)],
        [x / r.sqrt(mean(x * x, 1) + 1e-3)],
        [x / r.sqrt(2 * mean(x * x) + 1e-3)],
        [x / r.sqrt(mean(x * r.abs(x)) + 9)],
        [r.exp(x) / r.sqrt(mean(x * x) + 1e-3)],
        [x / r.sqrt(mean(x * x) + 1e-3), mean(x * x)],
    ],
)
def test_not_rms_norm(outputs):
    assert "nn.rms_norm" not in ops_after(*outputs)


n = x.shape[0]
q, k, v = (r.var(name, shape=(n, 2, size, 4)) for name, size in [("q", 5), ("k", 6), ("v", 6)])
keep = r.var("keep", shape=(n, 1, 1, 6), dtype="bool")
offsets = r.var("offsets", shape=(2, 5, 6))
causal = r.const(np.tri(5, 6, dtype=bool))
scores = nn.batch_matmul(q, k)
padding = (1 - r.cast(keep, "float32")) * LOWEST


def attend(logits, after=lambda weights: weights):
    return nn.matmul(after(nn.softmax(logits)), v)


def nan_guard(weights):
    return r.where(r.not_equal(weights, weights), 0, weights)


def flat(value):
    return r.reshape(value, (-3, -2))


def attention_ops(*outputs):
    """Checked with one sample wholly hidden, and with scores that -1e9 does not absorb."""
    before = IRModule.from_expr(outputs)
    inputs = dict(zip(before.main.params, random_inputs(before.main), strict=True))
    if keep in inputs:
        inputs[keep][0] = False
    inputs[q][0] *= 30
    return op_names(simplified(before, inputs=list(inputs.values())))


@pytest.mark.parametrize(
    "y",
    [
        attend(scores),
        attend(scores / 2 + padding),
        attend(padding + nn.batch_matmul(q * 0.25, k * 0.5)),
        attend((scores + offsets) * 0.5 + padding),
        attend(scores - offsets),
        attend(r.where(keep, scores * 0.5, LOWEST)),
        attend(r.where(keep, scores + offsets, -math.inf)),
        attend(r.where(r.logical_not(keep), -1e9, scores)),
        attend(r.where(causal, scores, LOWEST) + padding),
        attend(r.where(keep, scores, -1e4)),
        attend(r.where(keep, scores, -1e9) + offsets),
        attend(r.where(causal, scores + padding, -1e9)),
        attend(r.maximum(scores + padding + padding, LOWEST)),
        attend(r.maximum(scores, -1.0)),
        attend(scores + r.where(keep, r.const(0.0), -math.inf), nan_guard),
        attend(scores + padding, nan_guard),
        attend(scores, nan_guard),
        nn.matmul(nn.softmax(nn.batch_matmul(flat(q), flat(k))), flat(v)),
        nn.matmul(
            nn.softmax(flat(r.reshape(nn.batch_matmul(flat(q), flat(k)), scores.shape) + padding)),
            flat(v),
        ),
        nn.matmul(r.reshape(nn.softmax(r.reshape(scores, (-1, 6))), scores.shape), v),
    ],
)
def test_attention(y):
    names = attention_ops(y)
    assert names.count("nn.attention") == 1
    assert not {"nn.softmax", "nn.matmul"} & set(names)


@pytest.mark.parametrize(
    "outputs",
    [
        [attend(scores), scores],
        [attend(scores), nn.softmax(scores)],
        [nn.matmul(nn.softmax(scores, 2), v)],
        [attend(r.tanh(scores))],
        [attend(scores * offsets)],
        [attend(r.where(keep, scores, offsets))],
        [attend(r.maximum(scores, -1.0) + offsets)],
        [
            attend(
                r.reshape(r.reshape(scores, (0, 0, 6, 5)) + r.const([1.0] * 4 + [2]), scores.shape)
            )
        ],
    ],
)
def test_not_attention(outputs):
    assert "nn.attention" not in attention_ops(*outputs)


@pytest.mark.parametrize("source", ["normalised zero", "cleared value", "cleared token"])
def test_a_mask_still_replaces_nan_scores(source):
    real = np.arange(5) < 3
    weight = r.const(np.random.default_rng(0).normal(size=(8, 8)), "float32")
    query = r.var("query", shape=x.shape)
    key, value, rows = nn.dense(x, weight), nn.dense(x, -weight), r.const(real[:, None])
    tokens = np.random.default_rng(1).normal(size=(2, 5, 8)).astype(np.float32)
    padded = np.where(real[:, None], tokens, np.float32(0 if "zero" in source else np.nan))
    key, value = {
        "normalised zero": (key / r.sqrt(r.sum(key * key, -1, keepdims=True)), value),
        "cleared value": (key, r.where(rows, value, 0)),
        "cleared token": (key, nn.dense(r.where(rows, x, 0), weight)),
    }[source]
    weights = nn.softmax(r.where(r.const(real), nn.batch_matmul(query, key), -math.inf))
    before = IRModule.from_expr(nn.matmul(weights, value))
    expected, actual = (
        r.build(mod, target="reference")(query=tokens, x=padded)
        for mod in (before, Simplify()(before))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_attention_takes_the_factors_and_both_origins():
    first, second = Origin("scores", "MatMul", "first"), Origin("context", "MatMul")
    product = nn.batch_matmul(q * 0.5, k * 0.25).replace(origin=first)
    y = attend(product).replace(name="context", origin=second)
    (node,) = simplified(IRModule.from_expr(y)).main.outputs
    assert (node.op, node.inputs, node.attrs["scale"]) == (ops.attention, (q, k, v), 0.125)
    assert (node.name, node.origin, node.attrs["second_origin"]) == ("context", first, second)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "blocks"), [("minilm", 6), ("distilbert", 6), ("vit", 12)])
def test_every_block_of_a_transformer_is_recognised(name, blocks):
    mod, params = r.frontend.from_onnx(zoo_model(name))
    names = op_names(Simplify()(BindParams(params)(mod)))
    counts = [names.count(op) for op in ("nn.attention", "nn.gelu", "nn.layer_norm")]
    assert counts == [blocks, blocks, 2 * blocks + 1]
