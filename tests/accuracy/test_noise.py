"""The four views of an output's noise, on errors whose size is known."""

import numpy as np
import pytest

import relayq
from relayq.tuning.constants import MEAN_DB, PART_DB
from relayq.tuning.noise import Signal, measure, pooled

SAMPLES, ROWS, COLUMNS = 16, 64, 4


def normal(seed):
    return np.random.default_rng(seed).normal(size=(SAMPLES, ROWS, COLUMNS))


def estimate(expected, actual, cautious=False):
    signals = [Signal(relayq.var("y", shape=(ROWS, COLUMNS)), expected)]
    rows = [measure(signals, [a], [b]) for a, b in zip(expected, actual, strict=True)]
    return pooled(1, rows, cautious).sqnr_db


def test_even_noise_gives_the_plain_sqnr():
    assert estimate(normal(0), normal(0) + 0.01 * normal(1)) == pytest.approx(40, abs=0.3)


def test_an_offset_is_no_signal():
    kelvins = 288 + normal(0)
    assert estimate(kelvins, kelvins + 0.1 * normal(1)) == pytest.approx(20, abs=0.3)


def test_a_smaller_mean_hides_only_so_much():
    y = 10 + normal(0)
    assert estimate(y, y + 0.1 * normal(1)) == pytest.approx(20 + MEAN_DB, abs=0.3)


def test_a_small_column_counts():
    y = normal(0) * [1000, 1000, 1000, 1]
    # One column in four at 20 dB has a root mean square of 23 dB.
    assert estimate(y, y + 0.1 * normal(1)) == pytest.approx(23 + PART_DB, abs=0.5)


def test_a_column_of_few_values_is_not_measured_alone():
    expected, noise = (np.random.default_rng(n).normal(size=(3, 1, 1000)) for n in (0, 1))
    signals = [Signal(relayq.var("y", shape=(1, 1000)), expected)]
    rows = [measure(signals, [y], [y + 0.01 * e]) for y, e in zip(expected, noise, strict=True)]
    assert pooled(1, rows).sqnr_db == pytest.approx(40, abs=0.5)


def test_a_quiet_sample_counts():
    y = normal(0)
    y[5] /= 1000
    assert estimate(y, y + 1e-4 * normal(1)) == pytest.approx(26 + PART_DB, abs=0.7)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf, np.nan, np.finfo("f").min])
def test_masked_entries_are_left_out(mask):
    hidden = normal(2) > 1
    expected, actual = (np.where(hidden, mask, y) for y in (normal(0), normal(0) + 0.1 * normal(1)))
    assert estimate(expected, actual) == pytest.approx(20, abs=0.3)


def test_a_result_of_nan_is_ruin():
    actual = normal(0)
    actual[3, 0, 0] = np.nan
    assert estimate(normal(0), actual) < 0


def test_caution_costs_more_where_samples_differ():
    even, uneven = 0.01 * normal(1), 0.01 * normal(1)
    uneven[:2] *= 3
    margins = [
        estimate(normal(0), normal(0) + noise) - estimate(normal(0), normal(0) + noise, True)
        for noise in (even, uneven)
    ]
    assert 0 < margins[0] < 0.2 and 0.8 < margins[1] < 2
