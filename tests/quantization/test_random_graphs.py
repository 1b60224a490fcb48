"""Random mixes of operators: whatever Annotate decides, Realize computes what was simulated."""

import numpy as np
import pytest

import relayq
from relayq import nn, ops
from relayq.passes.quantization.realization.realize import Realize
from support.quantizing import agreement_db, calibrated, dataset, precisions

OPTIONS = [
    {},
    {"calibrate_mode": "max"},
    {"weight_scale": "power2", "calibrate_mode": "max"},
    {"calibrate_mode": "mse", "per_channel": False, "symmetric": True},
    {"calibrate_mode": "max", "weight_scale": "power2", "activation_scale": "max"},
]


def random_module(seed):
    rng = np.random.default_rng(seed)

    def constant(*shape, gain=1.0):
        return relayq.const(rng.normal(size=shape) * gain, "float32")

    def conv(x, channels=4):
        weight = constant(4, channels, 3, 3, gain=(9 * channels) ** -0.5)
        return nn.conv2d(x, weight, padding=(1, 1)) + constant(4, 1, 1, gain=0.3)

    def half(x, first):
        return ops.strided_slice(x, begin=(0, first, 0, 0), shape=(1, 4, 4, 4), steps=(1,) * 4)

    border = ((0, 0), (0, 0), (1, 0), (0, 1))
    steps = [
        *[lambda a, b: conv(a)] * 5,
        lambda a, b: nn.dense(a, constant(4, 4, gain=0.5)),
        lambda a, b: a + b,
        lambda a, b: a - b * 0.5,
        lambda a, b: 1 - a,
        lambda a, b: a * ops.sigmoid(b),
        lambda a, b: a * ops.tanh(conv(ops.mean(b, axes=(2, 3)))),
        lambda a, b: a + conv(ops.mean(b, axes=(2, 3))),
        lambda a, b: a * constant(4, 1, 1) + constant(4, 1, 1),
        lambda a, b: a + constant(4, 4),
        lambda a, b: ops.maximum(a, b),
        lambda a, b: nn.relu(a),
        lambda a, b: ops.clip(a, a_min=-0.5, a_max=2.0),
        lambda a, b: ops.layer_norm(a, epsilon=1.0),
        lambda a, b: ops.transpose(a, axes=(0, 2, 1, 3)),
        lambda a, b: ops.take(a, relayq.const([0, 0, 3, 1]), axis=2),
        lambda a, b: ops.max_pool(ops.pad(a, pad_width=border, pad_value=-np.inf), window=(2, 2)),
        lambda a, b: ops.avg_pool(ops.pad(a, pad_width=border, pad_value=1.5), window=(2, 2)),
        lambda a, b: conv(ops.concatenate(a, b, constant(1, 2, 4, 4), axis=1), 10),
        lambda a, b: half(ops.concatenate(a, b, axis=1), 2),
    ]
    values = [relayq.var("x", shape=(1, 4, 4, 4))]
    for index in rng.integers(len(steps), size=12):
        values.append(steps[index](values[-1], values[rng.integers(len(values))]))
    return relayq.IRModule.from_expr([conv(values[-1]), *values[6:7][: seed % 2]])


def check(seed):
    mod, options = random_module(seed), OPTIONS[seed % len(OPTIONS)]
    feeds = dataset(mod, 8)
    simulation = calibrated(mod, feeds, **options)
    qmod = relayq.parse(str(Realize(**options)(simulation)))
    assert options == {} or set(precisions(qmod)) == {"int8"}
    accuracy = agreement_db(mod, qmod, feeds)
    assert accuracy > 20
    assert accuracy > agreement_db(mod, simulation, feeds) - 4


@pytest.mark.parametrize("seed", range(25))
def test_random_graph(seed):
    check(seed)


@pytest.mark.slow
def test_many_random_graphs():
    for seed in range(25, 75):
        check(seed)
