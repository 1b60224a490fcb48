"""Operators whose results have a size that the data decides."""

import numpy as np
import pytest

from relayq import ops
from relayq.ir import const, symbol
from relayq.ops import detection, indexing
from support.kernels import check, on_every_target, var

pytestmark = on_every_target


@pytest.mark.parametrize("kind", ["bool", "float32", "int64"])
@pytest.mark.parametrize("shape", [(1,), (333,), (3, 1, 50), (4, 3, 2, 7), (2, 0)])
def test_nonzero(target, shape, kind):
    rng, x = np.random.default_rng(0), var("x", shape, kind)
    found = indexing.nonzero(x, count=symbol("found"))
    zeros, others = ([0, -0.0], [np.nan, 1e-45]) if kind == "float32" else ([0], [2**40, -1])
    for share in (0, 0.03, 0.5, 1):
        values = np.where(
            rng.random(shape) < share, *(rng.choice(v, shape) for v in (others, zeros))
        )
        check([found, found + 1], rng, target, {"x": values.astype(kind)})


def crowded_boxes(rng, images, classes, count, kind):
    """Corners in any order, on a grid, so that overlaps and scores tie; and a few that are wild."""
    corners = rng.integers(0, 9, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-4, 5, corners.shape)], 2).astype(kind)
    scores = np.float32(rng.integers(-3, 12, (images, classes, count))) / 10
    for array in (boxes, scores):
        wild = rng.random(array.shape) < 0.01
        array[wild] = rng.choice([np.nan, np.inf, -np.inf, -0.0], wild.sum())
    return {"boxes": boxes, "scores": scores}


@pytest.mark.parametrize("kind", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 3, 203), (1, 2, 0), (2, 0, 5)])
@pytest.mark.parametrize(
    ("most", "overlap", "least"), [(2**63 - 1, 0.5, -np.inf), (7, 0, 0), (99, 0.25, 1), (-1, 1, 0)]
)
def test_suppression(target, sizes, most, overlap, least, kind):
    feed = crowded_boxes(np.random.default_rng(0), *sizes, kind)
    boxes, scores = (var(name, x.shape, x.dtype.name) for name, x in feed.items())
    limits = {"most": np.int64(most), "overlap": np.float32(overlap), "least": np.float32(least)}
    fixed = detection.non_max_suppression(
        boxes, scores, *map(const, limits.values()), count=symbol("a")
    )
    # Detectors give the scores of a box next to each other.
    feed["by_box"] = np.ascontiguousarray(feed["scores"].transpose(0, 2, 1))
    spaced = ops.transpose(var("by_box", feed["by_box"].shape), axes=(0, 2, 1))
    given = (var(name, (), x.dtype.name) for name, x in limits.items())
    varying = detection.non_max_suppression(boxes, spaced, *given, count=symbol("b"))
    check([fixed, varying], None, target, feed | limits)
