"""Fused attention hides and clears NaN and infinity as the graph that it replaces did."""

import numpy as np
import pytest

import relayq
from relayq import nn, ops
from relayq.passes.simplification import Simplify
from support import run_onnxruntime, sqnr_db
from support.attention import SPELLINGS, assert_same_as_unfused, attention_with_odd_values
from support.guards import guard_pages
from support.kernels import kernels_of, on_every_target

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@every_spelling
def test_the_operator_and_its_export(spelling, tmp_path):
    mod, feed = attention_with_odd_values(spelling)
    fused = relayq.parse(str(Simplify()(mod)))
    assert fused.main.outputs[0].op is ops.attention
    assert_same_as_unfused(mod, feed, relayq.build(fused, target="reference"))
    relayq.export.to_onnx(fused, tmp_path / "m.onnx")
    again = relayq.build(*relayq.frontend.from_onnx(tmp_path / "m.onnx"), target="reference")
    assert_same_as_unfused(mod, feed, again)
    (theirs,) = run_onnxruntime(tmp_path / "m.onnx", feed).values()
    np.testing.assert_allclose(theirs[0], again(**feed)[0], atol=1e-5)


@on_every_target
@pytest.mark.parametrize("spelling", ["two wheres", "guarded where", "floor"])
@pytest.mark.parametrize(("coarse", "tolerance"), [(False, 1e-5), (True, 5e-3)])
def test_the_kernels(spelling, coarse, tolerance, target):
    mod, feed = attention_with_odd_values(spelling, keys=75)
    fused = Simplify()(mod).main
    fused = fused.with_outputs([fused.outputs[0].with_attrs(coarse=coarse)])
    with guard_pages():
        model = relayq.build(fused, target=target)
    assert f"attention {'int16' if coarse else 'float32'}" in kernels_of(model, feed)
    assert_same_as_unfused(mod, feed, model, tolerance)


@every_spelling
@pytest.mark.parametrize("queries", [3, 5])
def test_the_default_build(spelling, queries):
    mod, feed = attention_with_odd_values(spelling, queries)
    assert_same_as_unfused(mod, feed, relayq.build(mod))


def test_a_mask_of_whole_queries():
    q, k = relayq.var("q", shape=(3, 4)), relayq.var("k", shape=(5, 4))
    shown = relayq.const(np.array([[True], [False], [True]]))
    weights = nn.softmax(relayq.where(shown, nn.batch_matmul(q, k), -1e9))
    mod = relayq.IRModule.from_expr(nn.matmul(weights, k))
    feed = {"q": np.ones((3, 4), np.float32), "k": np.eye(5, 4, dtype=np.float32)}
    feed["q"][1] = np.nan
    assert_same_as_unfused(mod, feed, relayq.build(mod))


def test_a_quantized_model_hides_a_nan_key():
    rng = np.random.default_rng(0)
    x, k = relayq.var("x", shape=("n", 6, 16)), relayq.var("k", shape=("n", 6, 16))
    q, v = (nn.dense(x, relayq.const(rng.normal(0, 0.25, (16, 16)), "float32")) for _ in range(2))
    scores = relayq.where(relayq.const(np.arange(6) < 5), nn.batch_matmul(q, k) * 0.25, -1e9)
    mod = relayq.IRModule.from_expr(relayq.Function([x, k], nn.matmul(nn.softmax(scores), v)))
    feed = {name: rng.normal(size=(8, 6, 16)).astype(np.float32) for name in "xk"}
    model = relayq.build(relayq.quantize(mod, dataset=[feed]))
    feed["k"][:, 5] = np.nan
    assert "attention int16" in kernels_of(model, feed)
    assert sqnr_db(relayq.build(mod, target="reference")(**feed), model(**feed)) > 30
