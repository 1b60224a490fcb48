"""Packed weights and the Hadamard transform, against values worked out by hand."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.ops import int4, rotation
from support.kernels import var


def test_the_layout_of_a_word():
    weights = np.array([[-8, -7, 0, 1, 2, 3, 6, 7, 5]], np.int8)
    groups = int4.Groups(np.array([[1, -15, 3]], np.int8), 4)
    codes = weights * groups.spread(weights.shape)
    assert codes.tolist() == [[-8, -7, 0, 1, -30, -45, -90, -105, 15]]
    node = int4.packed(codes, groups)
    assert node.inputs[0].value.tobytes().hex() == "a0b1e8f98d888888"
    np.testing.assert_array_equal(int4.codes_of(node), codes)


@pytest.mark.parametrize(
    ("packed", "multipliers", "attrs", "message"),
    [
        ((2, 7), (2, 1), {}, "packed weights must be"),
        ((2, 8), (2, 2), {}, "multipliers must have"),
        ((2, 8), (2, 1), {"group_size": 0}, "filters that have weights"),
        ((2, 8), (2, 1), {"shape": (2,)}, "filters that have weights"),
    ],
)
def test_parts_that_do_not_fit_are_refused(packed, multipliers, attrs, message):
    operands = const(np.zeros(packed, np.uint8)), const(np.ones(multipliers, np.int8))
    with pytest.raises(relayq.Error, match=message):
        int4.unpack(*operands, **{"shape": (2, 16), "group_size": 16, **attrs})


@pytest.mark.parametrize("size", rotation.SIZES)
def test_a_rotation_keeps_products_and_spreads_a_peak_and_a_mean(size):
    matrix = rotation.matrix(size)
    np.testing.assert_array_equal(matrix @ matrix.T, size * np.eye(size))
    assert (np.abs(matrix) == 1).all()
    assert np.abs(matrix.sum(1)).max() <= (2 * size) ** 0.5


@pytest.mark.parametrize(("length", "size"), [(40, 16), ("n", 16), (48, 24)])
def test_a_rotation_takes_whole_blocks(length, size):
    length = relayq.ir.symbol(length) if length == "n" else length
    with pytest.raises(relayq.Error, match=str(size)):
        ops.hadamard(var("x", (2, length)), size=size)
