"""Operators on boxes."""

import math

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.frontend.onnx.converters.movement import whole_split
from relayq.ir import Node, const
from relayq.ir.types import require
from relayq.ops import detection


@converts("NonMaxSuppression")
def non_max_suppression(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    if center_point_box:
        centre, size = whole_split(call, boxes, 2, (2, 2))
        boxes = compose.concatenate([centre - size * 0.5, centre + size * 0.5], 2)
    given = (most or const(0, "int64"), overlap or const(0.0), least or const(-math.inf))
    limits = (compose.reshape(limit, ()) for limit in given)
    count = call.builder.data_symbol("selected")
    return detection.non_max_suppression(boxes, scores, *limits, count=count)


@converts("RoiAlign")
def roi_align(
    call: Call,
    x: Node,
    boxes: Node,
    images: Node,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    require(mode in ("avg", "max"), f"the mode {mode!r} is unknown")
    known = coordinate_transformation_mode in ("half_pixel", "output_half_pixel")
    require(known, f"the coordinate mode {coordinate_transformation_mode!r} is unknown")
    boxes = boxes * spatial_scale
    if call.opset >= 16 and coordinate_transformation_mode == "half_pixel":
        boxes = boxes - 0.5
    else:  # the older form makes a box at least one pixel wide
        start, end = whole_split(call, boxes, 1, (2, 2))
        boxes = compose.concatenate([start, ops.maximum(end, start + 1)], 1)
    size, samples = (output_height, output_width), max(sampling_ratio, 0)
    return detection.roi_align(x, boxes, images, size=size, samples=samples, largest=mode == "max")
