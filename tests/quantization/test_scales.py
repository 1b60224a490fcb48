"""Statistics, calibration modes, and the scales that come of them."""

import itertools

import numpy as np
import pytest

import relayq
from relayq.ops.bounds import accumulator_bounds
from relayq.passes.quantization.calibration.modes import MODES, SquaredError
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.scales import QParams, activation_qparams
from relayq.passes.quantization.weights import fitted

LARGEST = float(np.finfo(np.float32).max)
CONFIGS = [QConfig(), QConfig(symmetric=True), QConfig(weight_scale="power2", nbit_input=4)]


def statistics(values):
    return Statistics.of(np.asarray(values, np.float32)[None])


def laplace(size=400_000):
    return np.random.default_rng(0).laplace(size=size).astype(np.float32)


def squared_error(values, limits, config):
    qparams = activation_qparams(limits, config)
    return np.square(
        (qparams.encode(values).astype(int) - qparams.zero_point) * qparams.scale - values
    ).sum()


@pytest.mark.parametrize("zero_point", [0, 77, 255])
@pytest.mark.parametrize(("dtype", "least"), [(np.int8, -128), (np.int32, -256)])
def test_accumulator_bounds_are_reached(zero_point, dtype, least):
    weight = np.random.default_rng(0).integers(least, -least, (5, 2, 3), dtype)
    weight[0, 0, 0] = least
    corners = np.array(list(itertools.product([0, 255], repeat=6))) - zero_point
    sums = corners @ weight.reshape(5, 6).T
    np.testing.assert_array_equal(
        accumulator_bounds(weight, zero_point), (sums.min(0), sums.max(0))
    )


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    "limits",
    [
        (0, 0),
        (np.nan, np.nan),
        (-np.inf, np.inf),
        (-LARGEST, LARGEST),
        (0, 1e-44),
        (3, 4),
        (-4, -3),
    ],
)
def test_every_range_gives_usable_qparams(limits, config):
    qparams = activation_qparams(limits, config)
    assert np.isfinite(
        [np.float32(qparams.scale), 1 / np.float32(qparams.scale), *qparams.range]
    ).all()
    assert qparams.bounds[0] <= qparams.zero_point <= qparams.bounds[1]


def test_qparams():
    assert activation_qparams((-0.5, 31.375), QConfig()) == QParams(0.125, 4)
    assert activation_qparams((-1, 63.5), QConfig(symmetric=True)) == QParams(0.5, 128)
    assert activation_qparams((0, 6), QConfig(weight_scale="power2")) == QParams(1 / 32, 0)


def test_weight_scales():
    weight = np.array([[127, -1], [0.1, -190.5], [0, 0]], np.float32)
    layer = relayq.nn.dense(relayq.var("x", shape=(1, 2)), relayq.const(weight))
    assert fitted(weight, layer, QConfig(per_channel=False)).scale == 1.5
    power2 = QConfig(weight_scale="power2", per_channel=True)
    by_channel = fitted(weight, layer, power2).scale.ravel()
    assert by_channel[:2].tolist() == [1, 2]
    assert 0 < by_channel[2] < 1e-30


def test_histograms_merge_exactly_whatever_the_ranges():
    parts = [laplace(size) * gain for size, gain in [(10, 1e-6), (300_000, 1), (5000, 1e9)]]
    whole = statistics(np.concatenate(parts))
    for a, b, c in itertools.permutations(map(statistics, parts)):
        merged = a.merge(b).merge(c)
        assert (merged.range, merged.size) == (whole.range, whole.size)
        np.testing.assert_array_equal([merged.bins, merged.counts], [whole.bins, whole.counts])


@pytest.mark.parametrize("mode", MODES)
def test_masks_set_no_range(mode):
    masked = statistics([*laplace(1000), np.nan, np.inf, -np.inf, -LARGEST])
    assert MODES[mode](masked, QConfig()) == MODES[mode](statistics(laplace(1000)), QConfig())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("values", [[], [0], [np.nan], [5] * 9, [-2], [0] * 500_000 + [3]])
def test_a_tensor_of_one_value_keeps_it(mode, values):
    low, high = MODES[mode](statistics(values), QConfig())
    value = np.nan_to_num(values[-1:]).sum()
    assert (low, high) == pytest.approx((min(value, 0), max(value, 0)), rel=0.01)


def test_percentile_clips_one_value_in_100_000():
    values = laplace()
    threshold = np.sort(np.abs(values))[int(0.99999 * len(values))]
    limits = MODES["percentile"](statistics(values), QConfig())
    assert max(np.abs(limits)) == pytest.approx(threshold, rel=0.01)


def test_kl_divergence_drops_a_far_outlier_and_keeps_a_flat_distribution():
    low, high = MODES["kl_divergence"](statistics([*laplace(), 80]), QConfig())
    assert -16 < low < -6 and 6 < high < 20
    spiky = [*np.tile(np.linspace(0.01, 0.1, 9), 9000), *np.linspace(0, 6, 20_000)]
    assert MODES["kl_divergence"](statistics(spiky), QConfig())[1] > 5
    flat = np.random.default_rng(0).uniform(0, 1, 100_000)
    assert MODES["kl_divergence"](statistics(flat), QConfig())[1] > 0.98


@pytest.mark.parametrize("config", CONFIGS)
def test_the_estimate_of_the_error_is_the_real_error(config):
    values = np.maximum(laplace(), -2)
    for limits in [(-2, 3), (-1, 8), (-2, 14)]:
        [estimate] = SquaredError(statistics(values), config)([limits[0]], [limits[1]])
        assert estimate == pytest.approx(squared_error(values, limits, config), rel=0.15)


@pytest.mark.parametrize("config", CONFIGS)
def test_mse_has_the_least_error(config):
    values = laplace()
    errors = {
        name: squared_error(values, mode(statistics(values), config), config)
        for name, mode in MODES.items()
    }
    assert errors["mse"] <= 1.01 * min(errors.values())
    assert errors["auto"] <= errors["max"]
