"""int16 codes at their limits, on every instruction set."""

import numpy as np
import pytest

from relayq.ir import const
from relayq.ops import qnn
from support.int16 import BOUNDS, LAYERS, hard_floats, worst_case
from support.kernels import check, on_every_target, var

pytestmark = on_every_target


@pytest.mark.parametrize(("bounds", "zero_point"), BOUNDS)
def test_rounding_to_int16(target, bounds, zero_point):
    x = hard_floats(np.random.default_rng(0))
    y = qnn.quantize(var("x", x.shape), const(0.5), const(zero_point, "int16"), bounds=bounds)
    check(y, None, target, {"x": x})


@pytest.mark.parametrize("layer", LAYERS)
def test_the_largest_sums_that_fit(target, layer):
    y, x = worst_case(layer)
    check(y, None, target, {"x": x})
