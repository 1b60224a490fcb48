"""Weights that several layers read are stored once, in memory and in the file."""

import numpy as np
import pytest

import relayq
from relayq import nn, ops
from relayq.ir import symbol
from relayq.passes.quantization.layers import nested_nodes
from support import sqnr_db
from support.onnx_models import parse_onnx

RNG = np.random.default_rng(0)
WEIGHT = (RNG.normal(size=(256, 256)) / 16).astype(np.float32)
ROWS = (RNG.normal(size=(64, 8)) @ RNG.normal(size=(8, 256)) / 3).astype(np.float32)
GAIN = np.geomspace(0.2, 5, 256, dtype=np.float32)


def applied_twice():
    x, weight = relayq.var("x", shape=(symbol("N"), 256)), relayq.const(WEIGHT)
    return relayq.IRModule.from_expr(nn.dense(nn.relu(nn.dense(x, weight)), weight)), ROWS


def tied_embedding():
    ids, table = relayq.var("ids", shape=(symbol("N"), 8), dtype="int64"), relayq.const(WEIGHT)
    hidden = ops.layer_norm(ops.take(table, ids, axis=0)) * relayq.const(GAIN) + relayq.const(GAIN)
    logits = ops.matmul(hidden, ops.transpose(table, axes=(1, 0)))
    return relayq.IRModule.from_expr(logits), RNG.integers(256, size=(64, 8))


def in_both_branches():
    text = """g (float[N,256] x) => (float[N,256] y) {
        total = ReduceSum<keepdims=0>(x) zero = Constant<value=float {0}>() c = Less(total, zero)
        y = If(c) <then_branch = a () => (float[N,256] p) { p = MatMul(x, W) },
            else_branch = b () => (float[N,256] q) { n = Abs(x) q = MatMul(n, W) }>
    }"""
    mod, params = relayq.frontend.from_onnx(parse_onnx(text, W=WEIGHT))
    return relayq.transform.BindParams(params)(mod), list(ROWS[:, None])


@pytest.mark.parametrize("make", [applied_twice, tied_embedding, in_both_branches])
def test_they_are_stored_once(make, tmp_path):
    mod, data = make()
    qmod = relayq.quantize(mod, dataset=data)
    relayq.save(qmod, tmp_path / "model.rq")
    assert (tmp_path / "model.rq").stat().st_size < 1.25 * WEIGHT.size
    large = [x for x, _ in nested_nodes(qmod.main) if x.is_const and x.value.size == WEIGHT.size]
    assert len({id(x.value) for x in large}) == 1
    x = np.reshape(data[:1], (1, -1))
    assert sqnr_db(relayq.build(mod)(x), relayq.build(relayq.load(tmp_path / "model.rq"))(x)) > 25
