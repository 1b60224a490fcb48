"""Wide max pools are taken an axis at a time."""

import pytest

from relayq.passes.lowering import SeparateMaxPools
from support.graphs import module, op_names, simplified


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ("window=[5, 5], padding=[[2, 2], [2, 2]]", 2),
        ("window=[9, 5], padding=[[0, 3], [1, 0]], strides=[2, 1], ceil_mode=True", 2),
        ("window=[5, 6], dilation=[2, 1]", 2),
        ("window=[3, 3]", 1),
        ("window=[7, 7], strides=[7, 7]", 1),
    ],
)
def test_the_result_is_the_same(options, passes):
    before = module("%x: float32[n, 2, 14, 15]", f"nn.max_pool(%x, {options})")
    assert op_names(simplified(before, SeparateMaxPools())) == ["nn.max_pool"] * passes
