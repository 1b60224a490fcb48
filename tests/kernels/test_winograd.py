"""Winograd's method gives the direct method's sums, and is used only where it can."""

from unittest import mock

import numpy as np
import pytest

from relayq import ops
from relayq.backend.targets import instruction_set
from relayq.ir import const
from relayq.kernels.cpu import winograd
from relayq.ops import qnn
from support.kernels import check, draw, on_every_target, rescaled, var, weights_for

WINOGRAD = "conv int8, winograd"


def at_any_cost():
    return mock.patch.object(winograd, "_is_faster", lambda conv, isa: True)


@on_every_target
@pytest.mark.parametrize("seed", range(12))
def test_odd_shapes(target, seed):
    rng = np.random.default_rng(seed)
    channels, columns = int(rng.choice([32, 34, 70, 130])), int(rng.choice([7, 71]))
    x = var("x", (rng.integers(1, 4), channels, *rng.integers(3, 24, 2)), "uint8")
    weights, padding = (
        weights_for(rng, (columns, channels, 3, 3), "uint8"),
        rng.integers(0, 3, (2, 2)),
    )
    y = qnn.conv(x, weights, zero_point=int(rng.integers(256)), padding=padding.tolist())
    if seed % 2:
        y = rescaled(
            rng, y + ops.cast(var("residual", y.shape, "uint8"), dtype="int32"), (columns, 1, 1)
        )
    with at_any_cost():
        assert WINOGRAD in check(y, rng, target)


@on_every_target
@pytest.mark.parametrize("zero_point", [0, 255])
@pytest.mark.parametrize(("channels", "is_used"), [(114, True), (116, False)])
def test_the_largest_sums_are_exact_or_go_the_direct_way(target, zero_point, channels, is_used):
    """114 * 9 * 128 * 255 is just under 2**25. Random signs reach the largest points."""
    rng = np.random.default_rng(0)
    weights = rng.choice([-128, 127], (7, channels, 3, 3))
    weights[0], weights[1] = -128, 127
    x = 255 * draw(rng, (4, 1, 40, 40), "bool").repeat(channels, 1).astype(np.uint8)
    x[0], x[1] = 0, 255
    y = qnn.conv(var("x", x.shape, "uint8"), const(weights, "int8"), zero_point=zero_point)
    with at_any_cost():
        assert (WINOGRAD in check(y, rng, target, {"x": x})) == is_used


@pytest.mark.parametrize(
    ("side", "channels", "suits"),
    [
        (60, 64, True),
        (2, 64, False),
        (60, 3, False),
        (60, 600, False),
        (28, 256, True),
        (14, 256, False),
    ],
)
def test_it_suits_large_maps_with_weights_of_a_middling_size(side, channels, suits):
    weights = const(np.ones((channels, channels, 3, 3), np.int8))
    x = var("x", (1, side + 2, side + 2, channels), "uint8")
    conv = qnn.conv(x, weights, zero_point=0, channels_last=True)
    assert winograd.Winograd.is_preferred(conv, instruction_set("cpu:generic")) == suits
