"""The interpreter's int16 arithmetic, against Python's integers."""

import math

import numpy as np
import pytest

import relayq
from relayq.ir import const
from relayq.ops import qnn
from support.int16 import BOUNDS, hard_floats, worst_case
from support.kernels import module_of, var


def evaluate(y, x):
    return relayq.build(module_of(y), target="reference")(x)


@pytest.mark.parametrize(("bounds", "zero_point"), BOUNDS)
def test_ties_go_to_even_and_nan_counts_as_zero(bounds, zero_point):
    x, (low, high) = hard_floats(np.random.default_rng(0)), bounds
    y = qnn.quantize(var("x", x.shape), const(0.5), const(zero_point, "int16"), bounds=bounds)
    steps = (
        0 if math.isnan(value) else round(min(max(2 * value, -1e6), 1e6)) for value in x.tolist()
    )
    assert evaluate(y, x).tolist() == [min(max(n + zero_point, low), high) for n in steps]


def test_sums_are_exact_up_to_the_end_of_int32():
    expected = [[511 * code * weight for weight in (-128, 127)] for code in (-32768, 32767)]
    assert evaluate(*worst_case("dense"))[:, :2].tolist() == expected
