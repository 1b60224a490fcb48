"""One build of each indexing kernel serves every size, 0 and 1 among them."""

import pytest

import relayq
from support.sizes import agrees_at_random_sizes

HEADER = "def @main(%x: float32[a, b, c], %y: float32[d, b, c], %i: int64[d, b, c])"
BOXES = "reshape(concatenate(%x, %x, multiply(%x, %x), abs(%x), axis=2), shape=[<a>, <b*c>, 4])"
ROWS = "reshape(mod(iota(size=<d>), sizes(values=[<a>], shape=[])), shape=[<d>, 1])"
SIGNS = 'cast(less(%i, int64[](0)), dtype="int64")'
BODIES = [
    *(f"{op}(%x, axis={axis})" for op in ("cumsum", "argmax") for axis in range(3)),
    *(f"top_k(%x, k=<d>, axis={axis})" for axis in range(3)),
    "prod(%x, axes=[0, 2])",
    "nonzero(nn.relu(%x), count=<n>)",
    f'scatter(%x, {SIGNS}, %y, axis=0, combine="add")',
    f"scatter(%x, {SIGNS}, %y, axis=2)",
    "vision.roi_align(reshape(%x, shape=[<a>, 1, <b>, <c>]), float32[1, 4](0, 0.5, 3, 2), "
    "int64[1](0), size=[2, 3])",
    f"scatter_nd(%x, {ROWS}, %y)",
    f"vision.non_max_suppression({BOXES}, reshape(%x, shape=[<a>, 1, <b*c>]), int64[](5), "
    "float32[](0.2), float32[](-1), count=<n>)",
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.partition("(")[0])
def test_any_size(body):
    assert agrees_at_random_sizes(relayq.parse(f"{HEADER} {{ return {body} }}"), trials=40) >= 10
