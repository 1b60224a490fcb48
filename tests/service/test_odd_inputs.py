"""Empty batches, NaN and infinity give what `docs/runtime.md` says, in every kind of kernel."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.ops import qnn, recurrent
from support.files import digits_data, quantized_digits
from support.guards import guard_pages
from support.kernels import TARGETS, draw, module_of, var, weights_for

SHAPE = (3, 8, 6, 20)


def weights(*shape):
    return weights_for(np.random.default_rng(0), shape, "float32")


def rnn(x):
    steps = ops.transpose(ops.reshape(x, shape=(x.shape[0], 48, 20)), axes=(1, 0, 2))
    lengths = ops.broadcast_to(const(48), shape=x.shape[:1])
    state = ops.broadcast_to(const(0.0), shape=(x.shape[0], 20))
    return recurrent.rnn(steps, const(weights(20, 20).value / 9), lengths, state)[1]


LAYERS = {
    "conv": lambda x: ops.relu(ops.conv(x, weights(5, 8, 3, 3), padding=[[1, 1]] * 2)),
    "depthwise": lambda x: ops.conv(x, weights(8, 1, 3, 3), groups=8),
    "dense": lambda x: ops.dense(x, weights(7, 20)),
    "matmul": lambda x: ops.matmul(x, ops.transpose(x, axes=(0, 1, 3, 2))),
    "attention": lambda x: ops.attention(x, x, x, scale=0.1),
    "max_pool": lambda x: ops.max_pool(x, window=(2, 2)),
    "avg_pool": lambda x: ops.avg_pool(x, window=(2, 2)),
    "mean": lambda x: ops.mean(x, axes=(3,)),
    "reduce_max": lambda x: ops.reduce_max(x, axes=(3,)),
    "softmax": lambda x: ops.softmax(x, axis=3),
    "log_softmax": lambda x: ops.log_softmax(x, axis=3),
    "layer_norm": lambda x: ops.layer_norm(x, epsilon=1e-3),
    "take": lambda x: ops.take(x, const([5, 0, 2]), axis=1),
    "rnn": rnn,
}
on_these_targets = pytest.mark.parametrize(
    "target", [TARGETS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in TARGETS[1:])]
)


def built(layer, target):
    """The compiled model, with guard pages, and the interpreter's."""
    mod = module_of(layer(var("x", ("n", *SHAPE[1:]))))
    with guard_pages():
        return relayq.build(mod, target=target, threads=2), relayq.build(mod, target="reference")


def spoiled(clean, value):
    x = clean.copy()
    x[1, 2, 3, 4] = value
    return x


@on_these_targets
@pytest.mark.parametrize("name", LAYERS)
def test_float_layers(name, target):
    model, reference = built(LAYERS[name], target)
    clean = draw(np.random.default_rng(0), SHAPE)
    assert model(clean[:0]).shape == reference(clean[:0]).shape == (0, *model(clean).shape[1:])
    for value in (np.nan, np.inf, -np.inf):
        got = model(spoiled(clean, value))
        np.testing.assert_allclose(got, reference(spoiled(clean, value)), rtol=1e-3, atol=1e-4)
        np.testing.assert_array_equal(got[::2], model(clean)[::2])


@on_these_targets
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_int16_attention_hides_no_such_value_and_spoils_no_other_head(value, target):
    model, reference = built(lambda x: ops.attention(x, x, x, scale=0.1, coarse=True), target)
    clean = draw(np.random.default_rng(0), SHAPE)
    got, want = model(spoiled(clean, value)), reference(spoiled(clean, value))
    assert not np.isfinite(got[~np.isfinite(want)]).any()
    unchanged = (got == model(clean)).all((2, 3))
    assert np.argwhere(~unchanged).tolist() == [[1, 2]]
    assert model(clean[:0]).shape == (0, *SHAPE[1:])


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_static_scale_takes_nan_as_zero_and_infinity_as_the_end_of_its_range(target):
    with guard_pages():
        model = relayq.build(quantized_digits(), target=target)
    clipping = relayq.build(relayq.IRModule.from_expr(quantized_digits().main), target=target)
    clean = digits_data()["images"][:3]
    for odd, meant in ((np.nan, 0), (np.inf, 1e6), (-np.inf, -1e6)):
        x, y = clean.copy(), clean.copy()
        x[1, ..., 4], y[1, ..., 4] = odd, meant
        # The whole model gives NaN to its fallback.
        result = (clipping if np.isnan(odd) else model)(x)
        np.testing.assert_array_equal(result, clipping(y))
        assert np.isfinite(result).all()
    assert model(clean[:0]).shape == (0, 10)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_scale_for_each_row_spoils_that_row_alone(value):
    def through_codes(x):
        codes, scale, zero_point = qnn.quantize_rows(x)
        return (ops.cast(codes, dtype="float32") - ops.cast(zero_point, dtype="float32")) * scale

    x = spoiled(draw(np.random.default_rng(0), SHAPE), value)
    for model in built(through_codes, "cpu"):
        assert np.argwhere(~np.isfinite(model(x))).tolist() == [[1, 2, 3, i] for i in range(20)]
        assert model(x[:0]).shape == (0, *SHAPE[1:])


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_model_fixed_at_one_sample_refuses_none(target):
    model = relayq.build(module_of(ops.relu(var("x", (1, 3)))), target=target)
    with pytest.raises(relayq.Error, match=r"has shape \(0, 3\)"):
        model(np.zeros((0, 3)))


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_token_beyond_an_int8_vocabulary_is_an_error(target):
    words = ops.take(weights(100, 32), var("ids", ("n",), "int64"), axis=0)
    mod = module_of(ops.dense(words, weights(8, 32)))
    qmod = relayq.quantize(mod, calibrate_mode="global_scale")
    assert "int8" in {node.dtype for node in qmod.main.nodes if node.op is ops.take}
    with guard_pages():
        model = relayq.build(qmod, target=target)
    for token in (100, -101, 2**32):
        with pytest.raises(relayq.Error, match=r"at '(ids|take)': an index is out of range"):
            model([0, token])
    np.testing.assert_array_equal(*model([99, -1]))
