"""The kernels of detectors."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ops import detection
from support.kernels import check, module_of, on_every_target, var

pytestmark = on_every_target


@pytest.mark.parametrize(("samples", "largest"), [(0, False), (2, False), (0, True)])
@pytest.mark.parametrize("shape", [(2, 1, 1, 9), (2, 77, 13, 10)])
def test_roi_align_of_boxes_inside_outside_and_inside_out(target, shape, samples, largest):
    rng, x = np.random.default_rng(0), var("x", shape)
    boxes, images = var("boxes", (40, 4)), var("images", (40,), "int64")
    channels_last = ops.max_pool(x, window=(1, 2))
    outputs = [
        detection.roi_align(pixels, boxes, images, size=size, samples=samples, largest=largest)
        for pixels, size in ((x, (3, 2)), (channels_last, (1, 1)))
    ]
    corners = rng.uniform(-4, 9, (40, 2))
    drawn = np.float32(np.hstack([corners, corners + rng.uniform(-1, 12, (40, 2))]))
    check(outputs, rng, target, {"boxes": drawn, "images": rng.integers(-2, 2, 40)})


@pytest.mark.parametrize(("right", "image"), [(np.nan, 0), (np.inf, 0), (1e20, 0), (3, 2), (3, -3)])
def test_a_box_that_cannot_be_pooled_is_an_error(target, right, image):
    inputs = var("x", (2, 3, 4, 4)), var("boxes", (1, 4)), var("images", (1,), "int64")
    model = relayq.build(module_of(detection.roi_align(*inputs, size=(2, 2))), target=target)
    with pytest.raises(relayq.Error, match="a box is not finite, its image is out of range"):
        model(np.ones((2, 3, 4, 4), np.float32), np.float32([[0, 0, right, 3]]), [image])
