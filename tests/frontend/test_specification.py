"""Corners of ONNX's specification that its node tests leave out."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from support.onnx_models import normal, one_node, parse_onnx

LARGEST = float(np.finfo(np.float32).max)


def result(*arguments, **attrs):
    model, feed = one_node(*arguments, **attrs)
    return relayq.build(*from_onnx(model), target="reference")(**feed)


def test_an_axis_that_keeps_its_size_under_an_aspect_ratio_is_still_resampled():
    x = np.tile(np.float32([0, 11]), (1, 1, 10, 1))
    attrs = {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger", "mode": "linear"}
    y = result("Resize", x, None, None, np.int64([11, 9]), **attrs)
    np.testing.assert_allclose(y, np.tile(np.float32([0, 9.5]), (1, 1, 11, 1)), atol=1e-4)


def test_resizing_keeps_the_digits_of_int32():
    x = np.full((1, 2), 2**24 + 1, np.int32)
    assert (result("Resize", x, None, None, np.int64([1, 4]), mode="linear") == 2**24 + 1).all()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("mask", [np.zeros((3, 1), np.float32), np.ones((3, 1), bool)])
def test_a_mask_of_one_key_broadcasts_in_opset_23_and_is_padded_in_24(mask, symbolic):
    q, k, v = normal(1, 1, 3, 4), normal(1, 1, 5, 4), normal(1, 1, 5, 6)
    old, new = (result("Attention", q, k, v, mask, opset=n, symbolic=symbolic) for n in (23, 24))
    np.testing.assert_allclose(old, result("Attention", q, k, v, opset=23), atol=1e-6)
    np.testing.assert_allclose(new, np.repeat(v[:, :, :1], 3, 2), atol=1e-6)


@pytest.mark.parametrize("stored", [0, 1, 3])
@pytest.mark.parametrize(
    ("dtype", "operands"),
    [
        ("int16", (-30000, 30000, 20000)),
        ("int32", (2 * 10**9, -2 * 10**9, -(10**9) - 1)),
        ("int64", (17 * 10**17, 17 * 10**17 + 7, 3)),
        ("int64", (-(2**63), 2**63 - 1, 2**62)),
        ("int64", (5, 2, 1)),
    ],
)
def test_a_range_of_integers_never_overflows(dtype, operands, stored):
    values = {name: np.array(n, dtype) for name, n in zip("abc", operands, strict=True)}
    fed = list(values)[: 3 - stored]
    inputs = ", ".join(f"{dtype} {name}" for name in fed)
    constants = {name: value for name, value in values.items() if name not in fed}
    model = parse_onnx(f"g ({inputs}) => ({dtype}[] y) {{ y = Range(a, b, c) }}", **constants)
    y = relayq.build(*from_onnx(model), target="reference")(*map(values.get, fed))
    assert y.tolist() == list(range(*operands))


@pytest.mark.parametrize(
    ("attrs", "expected"), [({"min": 0.0}, [LARGEST, 0]), ({}, [LARGEST, -LARGEST])]
)
def test_an_old_clip_has_finite_bounds(attrs, expected):
    assert result("Clip", np.float32([np.inf, -np.inf]), opset=7, **attrs).tolist() == expected


def test_a_sample_outside_the_image_is_zero_whatever_the_image_holds():
    image, grid = np.full((1, 1, 2, 2), np.nan, np.float32), np.full((1, 1, 1, 2), 5, np.float32)
    assert result("GridSample", image, grid).item() == 0


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("GridSample", [normal(1, 1, 1, 2)], {"padding_mode": "mirror"}),
        ("RoiAlign", [normal(1, 4), np.int64([0])], {"mode": "min"}),
        ("DepthToSpace", [], {"blocksize": 2, "mode": "RCD"}),
    ],
)
def test_an_unknown_mode_is_not_taken_for_another(op, operands, attrs):
    with pytest.raises(relayq.Error, match="mode"):
        result(op, normal(1, 4, 2, 2), *operands, **attrs)
