"""Odd attributes, sizes and values, against results taken from MXNet 1.9.1. It is not needed."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_mxnet
from support.mxnet_models import write_checkpoint

HALVING = {"kernel": (2, 2), "stride": (2, 2)}
RESIZE = "_contrib_BilinearResize2D"


def built(folder, op, attrs, **shapes):
    path = write_checkpoint(folder, [(op, "y", list(shapes), attrs)])
    return relayq.build(*from_mxnet(path, shapes, arg_params={}), target="reference")


@pytest.mark.parametrize(
    ("op", "attrs", "x", "expected"),
    [
        ("Pooling_v1", {**HALVING, "pad": (1, 1)}, -np.ones((1, 1, 2, 2)), np.zeros((1, 1, 2, 2))),
        (
            "Pooling_v1",
            {**HALVING, "pool_type": "avg", "pooling_convention": "full"},
            np.ones((1, 1, 2, 3)),
            [[[[1, 0.5]]]],
        ),
        (RESIZE, {"align_corners": False}, 1 + np.arange(9).reshape(1, 1, 3, 3), [[[[1]]]]),
        (RESIZE, {"width": 3, "scale_width": 2}, np.ones((1, 1, 4, 4)), np.ones((1, 1, 1, 3))),
        ("round", {}, [np.inf, -np.inf, -2.5], [np.inf, -np.inf, -3]),
        ("norm", {}, [3e30, 4e30], [5e30]),
        ("_hypot_scalar", {"scalar": 4e30}, [3e30], [5e30]),
    ],
)
def test_a_corner(op, attrs, x, expected, tmp_path):
    y = built(tmp_path, op, attrs, x=np.shape(x))(np.float32(x))
    assert y.shape == np.shape(expected)
    np.testing.assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        (RESIZE, {"scale_height": 2}, "no scale_width"),
        ("clip", {"a_min": 1, "a_max": -1}, "not supported"),
    ],
)
def test_attributes_that_have_no_sound_meaning(op, attrs, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        built(tmp_path, op, attrs, x=(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("op", "attrs", "good", "bad"),
    [
        ("SliceChannel", {"num_outputs": 2}, [(2, 6)], [(2, 7)]),
        ("SliceChannel", {"num_outputs": 2, "squeeze_axis": True}, [(2, 2)], [(2, 4)]),
        ("squeeze", {"axis": 1}, [(2, 1)], [(2, 3)]),
        ("pick", {}, [(3, 4), (3,)], [(3, 4), (2,)]),
        ("_contrib_box_decode", {}, [(1, 2, 4), (1, 2, 4)], [(1, 2, 4), (1, 2, 5)]),
    ],
)
def test_a_symbolic_size_that_does_not_fit_is_refused(op, attrs, good, bad, tmp_path):
    shapes = {f"x{n}": (None,) * len(shape) for n, shape in enumerate(good)}
    model = built(tmp_path, op, attrs, **shapes)
    assert np.isfinite(model(*map(np.ones, good))).all()
    with pytest.raises(relayq.Error):
        model(*map(np.ones, bad))


@pytest.mark.parametrize("stored", ["float32", "float64"])
def test_float64_lasts_until_the_first_layer(stored, tmp_path):
    layers = [
        ("elemwise_sub", "d", ["b", "a"], {}),
        ("FullyConnected", "fc", ["d", "w"], {"num_hidden": 2, "no_bias": True}),
    ]
    path = write_checkpoint(tmp_path, layers, {"w": np.eye(2, dtype=stored)})
    mod, params = from_mxnet(path, {"a": (1, 2), "b": (1, 2)}, "float64")
    assert [node.dtype for node in mod.main.nodes if node.op.name == "nn.dense"] == ["float32"]
    start = np.full((1, 2), 1.7e9)
    assert relayq.build(mod, params)(start, start + np.array([3, 40])).tolist() == [[3, 40]]
