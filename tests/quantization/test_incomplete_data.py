"""Calibration data that is absent, corrupt, or does not show all that a model does."""

import numpy as np
import pytest

import relayq
from relayq import nn
from support import sqnr_db
from support.comparing import chain, rows, run


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def constant(seed, *shape):
    return relayq.const(normal(seed, *shape) / np.float32(np.sqrt(np.prod(shape[1:]))))


def module(inputs, y):
    return relayq.IRModule.from_expr(relayq.Function(inputs, y))


def has_run_time_scales(qmod):
    return [row.precision == "int8" and row.input_scale is None for row in relayq.layers(qmod)]


@pytest.mark.parametrize("size", [0.01, 1, 1000])
def test_with_no_data_inputs_of_any_size_are_right(size):
    qmod, x = relayq.quantize(chain()), rows() * np.float32(size)
    assert has_run_time_scales(qmod) == [True] * 4
    assert sqnr_db(run(chain(), x), run(qmod, x)) > 30


def test_a_state_that_was_always_zero_is_not_clipped():
    x, state = relayq.var("x", shape=(4, 16)), relayq.var("state", shape=(4, 16))
    new = nn.dense(x, constant(0, 16, 16)) + nn.dense(state, constant(1, 16, 16))
    mod = module([x, state], nn.dense(new, constant(2, 8, 16)))
    data = [(normal(seed, 4, 16), np.zeros((4, 16), np.float32)) for seed in range(24)]
    qmod = relayq.quantize(mod, None, data)
    assert has_run_time_scales(qmod) == [False, True, True]
    feed = normal(30, 4, 16), 20 * normal(31, 4, 16)
    assert sqnr_db(*(relayq.build(m, target="reference")(*feed) for m in (mod, qmod))) > 30


def test_a_gate_that_never_opened_in_calibration_opens_later():
    x = relayq.var("x", shape=("n", 8, 6, 6))
    features = nn.conv2d(x, constant(0, 8, 8, 1, 1))
    pooled = nn.global_avg_pool2d(features)
    # Noise averages out, so only a picture of one colour passes this threshold.
    hidden = nn.relu(nn.conv2d(pooled, constant(1, 4, 8, 1, 1)) - relayq.const(0.3))
    gate = relayq.sigmoid(nn.conv2d(hidden * relayq.const(8.0), constant(2, 8, 4, 1, 1)))
    mod = module([x], nn.conv2d(features * gate, constant(3, 8, 8, 1, 1)))
    qmod = relayq.quantize(mod, None, normal(4, 32, 8, 6, 6))
    assert has_run_time_scales(qmod) == [False, True, True, False]
    plain = np.broadcast_to(normal(5, 16, 8, 1, 1) * np.float32(0.6), (16, 8, 6, 6))
    assert sqnr_db(run(mod, plain), run(qmod, plain)) > 25


@pytest.mark.parametrize("through_a_profile", [False, True])
def test_a_corrupt_sample_sets_no_range(through_a_profile, tmp_path):
    mod, data = chain(), rows(40)
    data[11] *= 255
    source = {"dataset": [row[None] for row in data]}
    if through_a_profile:
        relayq.profile(mod, None, **source).save(tmp_path / "p.yaml")
        source = {"profile": relayq.load_profile(tmp_path / "p.yaml")}
    named = "1 sample" if through_a_profile else "11"
    with pytest.warns(relayq.AccuracyWarning, match=f"{named}.* set no ranges"):
        qmod = relayq.quantize(mod, **source)
    assert sqnr_db(run(mod, rows(seed=1)), run(qmod, rows(seed=1))) > 25
    assert not any(has_run_time_scales(qmod))


def test_many_loud_samples_are_part_of_the_data():
    mod, data = chain(), rows(40)
    data[::4] *= 50
    loud = 50 * rows(seed=1)
    assert sqnr_db(run(mod, loud), run(relayq.quantize(mod, None, data), loud)) > 25
