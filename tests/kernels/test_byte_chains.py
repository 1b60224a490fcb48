"""AVX2's sums in 16 bits are exact, on inputs made to sit at the edge of what they hold."""

import numpy as np
import pytest

from relayq.ir import const
from relayq.kernels.cpu.avx2_chains import Chains
from relayq.ops import qnn
from support.kernels import TARGETS, check, var

TARGET = "cpu:avx2"
pytestmark = pytest.mark.skipif(TARGET not in TARGETS, reason="the processor has no AVX2")


@pytest.fixture
def packed(monkeypatch):
    """The microkernels of chains that were chosen."""
    found, pack = set(), Chains.pack
    monkeypatch.setattr(Chains, "pack", lambda self, *rest: found.add(self) or pack(self, *rest))
    return found


def weights_of(rng, shape, kind):
    if kind == "extreme":
        return rng.choice([-128, 127], shape).astype(np.int8)
    spread = {"small": 18, "usual": 40}[kind]
    return rng.normal(0, spread, shape).clip(-128, 127).astype(np.int8)


def along_weights(rng, weights, rows, centre):
    """Each chain is a multiple of its largest weights, which is where the bound is reached."""
    padded = np.pad(weights.astype(float), [(0, 0), (0, -weights.shape[1] % 16)])
    chains = padded.reshape(len(weights), -1, 16)
    largest = chains[np.square(chains).sum(2).argmax(0), np.arange(chains.shape[1])]
    squares = np.square(largest).sum(1, keepdims=True) / 2
    shares = rng.uniform(0.7, 1.4, (rows, *squares.shape)) * rng.choice([-1, 1], (rows, 1, 1))
    codes = (centre + largest * shares * 2**15 / squares).reshape(rows, -1)[:, : weights.shape[1]]
    outliers = rng.random(codes.shape) < 0.02
    return np.where(outliers, rng.choice([0, 255], codes.shape), codes.clip(0, 255)).astype("uint8")


@pytest.mark.parametrize("kind", ["small", "usual", "extreme"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "zero_point"),
    [(200, 128, 64, 0), (1, 139, 70, 0), (200, 160, 64, 9), (75, 16, 77, 128), (9, 27, 600, 191)],
)
def test_dense(packed, kind, rows, depth, columns, zero_point):
    rng = np.random.default_rng(depth)
    weights = weights_of(rng, (columns, depth), kind)
    x = along_weights(rng, weights, rows, zero_point)
    x[1::9], x[2::9] = 255, 0
    y = qnn.dense(var("x", x.shape, "uint8"), const(weights), zero_point=zero_point)
    check(y, None, TARGET, {"x": x})
    assert {each.is_signed for each in packed} == {zero_point > 0}


def test_a_pair_of_products_never_saturates(packed):
    """Every pair of inputs meets the largest pairs of weights, among zeros that pass the bound."""
    weights = np.zeros((64, 16), np.int8)
    weights[:3, :2] = [(127, 20), (20, 127), (74, 73)]
    x = np.full((256 * 256, 16), 128, np.uint8)
    x[:, 0], x[:, 1] = np.divmod(np.arange(len(x)), 256)
    y = qnn.dense(var("x", x.shape, "uint8"), const(weights), zero_point=128)
    check(y, None, TARGET, {"x": x})
    assert packed


@pytest.mark.parametrize("rows", [1, 44])
def test_rows_with_zero_points_of_their_own(packed, rows):
    rng = np.random.default_rng(rows)
    x = rng.standard_t(3, (rows, 389)) + rng.normal(0, 9, (rows, 1))
    x[::3] = x[::3].clip(0)
    codes = qnn.quantize_rows(var("x", x.shape))[0]
    y = qnn.dense(codes, const(weights_of(rng, (390, 389), "usual")), zero_point=0)
    check(y, None, TARGET, {"x": x.astype(np.float32)})
    assert {each.finds_centres for each in packed} == {True}


@pytest.mark.parametrize("zero_point", [0, 30, 255])
@pytest.mark.parametrize("size", [(1, 1), (7, 7), (12, 5)])
def test_padded_convolution(packed, zero_point, size):
    rng = np.random.default_rng(zero_point)
    x = rng.normal(zero_point, 45, (2, 32, *size)).clip(0, 255).astype(np.uint8)
    weights = const(weights_of(rng, (70, 32, 3, 2), "usual"))
    attrs = {"zero_point": zero_point, "padding": [(1, 4), (2, 1)], "strides": [2, 1]}
    y = qnn.conv(var("x", x.shape, "uint8"), weights, **attrs)
    check(y, None, TARGET, {"x": x})
    assert packed
