"""What a mask's sizes settle is not computed at run time."""

import pytest

from relayq.passes.lowering import NarrowMasks
from support.graphs import assert_becomes

COUNT, SIZE = "iota(size=<n>)", "sizes(shape=[], values=[<n>])"
QKV = "%q: float32[b, 2, n, 4], %m: bool[b, 1, 1, n]"
WIDE = "shape=[<b>, 1, <n>, <n>]"


@pytest.mark.parametrize(
    ("test", "chosen"),
    [
        (f"less({COUNT}, {SIZE})", "%x"),
        (f"less_equal(int64[](0), {COUNT})", "%x"),
        (f"less({COUNT}, int64[](0))", "%y"),
        (f"less_equal({SIZE}, {COUNT})", "%y"),
        (f"less(int64[](0), {COUNT})", None),
        (f"less_equal({COUNT}, int64[](0))", None),
        (f"less({COUNT}, sizes(shape=[], values=[<n - 1>]))", None),
        (f"less({COUNT}, int64[](2))", None),
    ],
)
def test_a_counter_is_in_range_at_every_size(test, chosen):
    params = "%x: float32[n], %y: float32[n]"
    assert_becomes(params, f"where({test}, %x, %y)", chosen, NarrowMasks())


def attention(*masks):
    return f"nn.attention({', '.join(['%q'] * 3 + list(masks))}, scale=0.5)"


def test_a_padding_mask_stays_one_row():
    hides = "float32[](0), float32[](-100)"
    shown = f"bitwise_and(broadcast_to(bool[](True), {WIDE}), %m)"
    narrow = attention(f"where(%m, {hides})")
    assert_becomes(QKV, attention(f"where({shown}, {hides})"), narrow, NarrowMasks())


def test_a_mask_of_zeros_goes():
    zeros = f"broadcast_to(float32[](0), {WIDE})"
    assert_becomes(QKV, attention(zeros), attention(), NarrowMasks())


def test_a_mask_that_widens_the_result_stays():
    zeros = "broadcast_to(float32[](0), shape=[3, 1, 1, <n>, <n>])"
    assert_becomes(QKV, attention(zeros), None, NarrowMasks())
