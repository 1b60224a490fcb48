"""A batch is run in parts only where no sample depends on another."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend import batches
from relayq.ir import const, dims
from relayq.ops import qnn
from relayq.passes.batching import batch_symbol
from support.kernels import draw, module_of, var, weights_for

N = dims.symbol("n")
RNG = np.random.default_rng(0)


def weights(*shape):
    return weights_for(RNG, shape, "float32")


def swapped(x):
    return ops.transpose(x, axes=(1, 0, 2))


def across(op):
    """`op` on (4, 6, n), with the samples moved back to the front."""
    return lambda x: ops.transpose(op(ops.transpose(x, axes=(1, 2, 0))), axes=(2, 0, 1))


APART = {
    "layers": lambda x: ops.dense(ops.relu(ops.conv(x, weights(5, 4, 3))), weights(3, 4)),
    "tokens as rows": lambda x: ops.reshape(
        ops.layer_norm(ops.reshape(x, shape=(N * 4, 6))), shape=(N, 24)
    ),
    "batch second": lambda x: swapped(ops.softmax(swapped(x), axis=2)),
    "attention": lambda x: ops.attention(x, x, x, weights(4, 4), scale=0.5),
    "a class token": lambda x: ops.concatenate(
        ops.broadcast_to(weights(1, 1, 6), shape=(N, 1, 6)), x, axis=1
    ),
    "a mean of each": lambda x: x - ops.mean(x, axes=(1, 2)),
    "picked rows": lambda x: ops.take(x, const(np.array([3, 0])), axis=1),
    "scales for rows": lambda x: qnn.quantize_rows(x * 2.0)[1],
}
MIXED = {
    "a mean of all": lambda x: x - ops.mean(x, axes=(0,)),
    "softmax": lambda x: ops.softmax(x, axis=0),
    "layer norm": across(ops.layer_norm),
    "scales": across(lambda x: ops.cast(qnn.quantize_rows(x * 2.0)[0], dtype="float32")),
    "convolution": across(lambda x: ops.conv(x, weights(6, 6, 3), padding=((1, 1),))),
    "attention": lambda x: swapped(ops.attention(*[swapped(x)] * 3, scale=0.5)),
    "reversed": lambda x: ops.strided_slice(
        x, begin=(N - 1, 0, 0), shape=x.shape, steps=(-1, 1, 1)
    ),
    "shifted": lambda x: ops.strided_slice(
        ops.pad(x, pad_width=((1, 0), (0, 0), (0, 0))),
        begin=(0,) * 3,
        shape=x.shape,
        steps=(1,) * 3,
    ),
    "dealt out": lambda x: ops.reshape(swapped(x), shape=x.shape),
    "joined": lambda x: ops.reshape(ops.concatenate(x, x, axis=0), shape=(N, 8, 6)),
    "a position": lambda x: (
        x + ops.reshape(ops.cast(ops.iota(size=N), dtype="float32"), shape=(N, 1, 1))
    ),
    "the count": lambda x: x * ops.cast(ops.sizes(values=(N,), shape=()), dtype="float32"),
    "a neighbour": lambda x: x + ops.take(x, const(np.array([1])), axis=0),
    "a value for each": lambda x: x + weights(5, 1, 1),
}


@pytest.mark.parametrize(
    ("build", "symbol"),
    [pytest.param(build, "n", id=name) for name, build in APART.items()]
    + [pytest.param(build, None, id=f"mixed: {name}") for name, build in MIXED.items()],
)
def test_parts_change_no_result(build, symbol, monkeypatch):
    mod, x = module_of(build(var("x", (N, 4, 6)))), draw(RNG, (5, 4, 6))
    assert batch_symbol(mod.main) == symbol
    model = relayq.build(mod, threads=1)
    whole = model(x)
    monkeypatch.setattr(batches, "PART_BYTES", 400)
    np.testing.assert_array_equal(model(x), whole)


def test_a_large_batch_takes_the_memory_of_a_part_and_profiles_as_one(monkeypatch):
    y = ops.dense(ops.relu(ops.dense(var("x", (N, 8)), weights(2000, 8))), weights(3, 2000))
    model, x = relayq.build(module_of(y), threads=1), draw(RNG, (9001, 8))
    asked = []
    allocate = relayq.runtime.executor.aligned_bytes
    monkeypatch.setattr(
        relayq.runtime.executor, "aligned_bytes", lambda n: asked.append(n) or allocate(n)
    )
    steps = model.profile({"x": x}, repeats=1).steps
    assert [step.macs for step in steps] == [9001 * 8 * 2000, 9001 * 2000 * 3]
    assert 0 < max(asked) < 1.01 * batches.PART_BYTES
