"""The anchors, box decoding and suppression that end SSD and YOLO, and pooling from boxes."""

import math

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.builder import Builder
from relayq.frontend.mxnet.converters.arithmetic import masked
from relayq.frontend.mxnet.registry import Floats, Ints, converts, supports
from relayq.frontend.relay import tensors
from relayq.ir import Dim, Node, const, dims
from relayq.ir.types import require
from relayq.ops import detection, indexing


def _halves(boxes: Node) -> list[Node]:
    """The reshape refuses a symbolic size that turns out not to be 4."""
    return compose.split(compose.reshape(boxes, (*boxes.shape[:-1], 4)), -1, (2, 2))


def _as_corners(boxes: Node, layout: str = "center") -> Node:
    supports(layout in ("corner", "center"), f"the box format {layout!r}")
    if layout == "corner":
        return boxes
    centre, size = _halves(boxes)
    return compose.concatenate([centre - size * 0.5, centre + size * 0.5], -1)


def _as_centres(boxes: Node, layout: str = "corner") -> Node:
    supports(layout in ("corner", "center"), f"the box format {layout!r}")
    if layout == "center":
        return boxes
    start, end = _halves(boxes)
    return compose.concatenate([(start + end) * 0.5, end - start], -1)


@converts("_contrib_MultiBoxPrior")
def multibox_prior(
    x: Node,
    *,
    sizes: Floats = (1.0,),
    ratios: Floats = (1.0,),
    clip: bool = False,
    steps: Floats = (-1.0, -1.0),
    offsets: Floats = (0.5, 0.5),
) -> Node:
    """At each pixel, every size at the first ratio and then the first size at the other ratios."""
    rows, columns = x.shape[2:]
    height, width = (compose.size_scalar(size, "float32") for size in (rows, columns))
    pairs = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    strides = [const(step) for step in steps] if min(steps) > 0 else [1 / height, 1 / width]
    ys, xs = (
        (compose.cast(ops.iota(size=count), "float32") + offset) * stride
        for count, offset, stride in zip((rows, columns), offsets, strides, strict=True)
    )
    widths = const([size * math.sqrt(ratio) for size, ratio in pairs]) * height / width
    heights = const([size / math.sqrt(ratio) for size, ratio in pairs])
    parts = (compose.along(xs, 1, 3), compose.along(ys, 0, 3), widths, heights)
    grid = [compose.broadcast_to(part, (rows, columns, len(pairs))) for part in parts]
    boxes = compose.reshape(
        _as_corners(compose.stack(grid, 3)), (1, rows * columns * len(pairs), 4)
    )
    return tensors.clip(boxes, 0, 1) if clip else boxes


@converts("_contrib_box_decode")
def box_decode(
    x: Node,
    anchors: Node,
    *,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: str = "center",
) -> Node:
    centre, size = _halves(_as_centres(anchors, format))
    shift, growth = _halves(x * const([std0, std1, std2, std3], x.dtype))
    growth = tensors.minimum(growth, clip) if clip > 0 else growth
    return _as_corners(compose.concatenate([shift * size + centre, ops.exp(growth) * size], -1))


def _column(rows: Node, index: int) -> Node:
    return compose.narrow(rows, 2, index, 1)


def _first_rows(rows: Node, keys: Node, count: Dim) -> Node:
    """For each image, the rows with the largest keys. Equal keys keep their order."""
    order = compose.squeeze(indexing.top_k(keys, k=count, axis=1), 2)
    return compose.gather(rows, [compose.positions(order, 0), order], trusted=(0, 1))


def _best(rows: Node, scores: Node, valid: Node, most: int) -> tuple[Node, Node]:
    """The best rows in order, and a score for each that is minus infinity unless it is valid."""
    keys, (_, count, width) = masked(scores, valid, -math.inf), rows.shape
    count = dims.minimum(count, most) if most > 0 else count
    best = _first_rows(compose.concatenate([rows, keys], 2), keys, count)
    return compose.narrow(best, 2, 0, width), compose.narrow(best, 2, width, 1)


def _survivors(
    builder: Builder, boxes: Node, scores: Node, classes: Node | None, overlap: float
) -> Node:
    """A column of 1 for each box that no better one of its class overlaps, and 0 for the others."""
    batch, count, _ = boxes.shape
    start, end = _halves(compose.cast(boxes, "float64"))
    boxes = compose.concatenate([start, ops.maximum(start, end)], 2)  # one inside out is empty
    if classes is not None:  # each class moves to a place of its own; float64 has room for that
        counted = masked(boxes, tensors.less(ops.absolute(boxes), math.inf), 0)
        extent = ops.reduce_max(ops.absolute(counted), axes=(1, 2))
        boxes = boxes + compose.cast(classes, "float64") * (2 * extent + 1)
    limits = (compose.size_scalar(count), const(overlap), const(-math.inf))
    kept = detection.non_max_suppression(
        boxes, compose.move_axis(scores, 1, 2), *limits, count=builder.data_symbol("selected")
    )
    places = compose.pick(kept, 1, 0) * compose.size_scalar(count) + compose.pick(kept, 1, 2)
    blank, ones = tensors.zeros([batch * count]), compose.cast(places * 0 + 1, "float32")
    return compose.reshape(indexing.scatter(blank, places, ones, axis=0), scores.shape)


def _filled(rows: Node, count: Dim) -> Node:
    missing = count - rows.shape[1]
    return (
        ops.pad(rows, pad_width=[(0, 0), (0, missing), (0, 0)], pad_value=-1) if missing else rows
    )


@converts("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
def box_nms(
    x: Node,
    *,
    builder: Builder,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
) -> list[Node]:
    """The rows that survive, best first, and then rows of -1."""
    supports(in_format == out_format, "changing the box format")
    supports(topk != 0, "topk=0")
    require(x.rank >= 2, "it takes rows of boxes")
    rows = compose.flatten(x, 0, x.rank - 2)
    scores = _column(rows, score_index)
    valid = tensors.greater(scores, valid_thresh)
    if id_index >= 0:
        valid = ops.bitwise_and(valid, tensors.not_equal(_column(rows, id_index), background_id))
    best, scores = _best(rows, scores, valid, topk)
    boxes = _as_corners(compose.narrow(best, 2, coord_start, 4), in_format)
    by_class = id_index >= 0 and not force_suppress
    classes = compose.cast(_column(best, id_index), "int64") if by_class else None
    kept = _survivors(builder, boxes, scores, classes, overlap_thresh)
    survivors = _first_rows(masked(best, kept, -1), kept, best.shape[1])
    return [compose.reshape(_filled(survivors, rows.shape[1]), x.shape)]


@converts("_contrib_MultiBoxDetection")
def multibox_detection(
    probabilities: Node,
    offsets: Node,
    anchors: Node,
    *,
    builder: Builder,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Floats = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> Node:
    """Rows of class, score and corners, best first. The class of a dropped row is -1."""
    supports(background_id == 0, "a background_id other than 0")
    supports(0 < nms_threshold <= 1, "an nms_threshold outside (0, 1]")
    batch, kinds, count = probabilities.shape
    objects = compose.move_axis(compose.narrow(probabilities, 1, 1, kinds - 1), 1, 2)
    scores = ops.reduce_max(objects, axes=[2])
    classes = compose.cast(indexing.argmax(objects, axis=2), scores.dtype)
    offsets = compose.reshape(offsets, (batch, count, 4)) * const(variances, offsets.dtype)
    boxes = box_decode(offsets, anchors, format="corner")
    boxes = tensors.clip(boxes, 0, 1) if clip else boxes
    rows = compose.concatenate([classes, scores, boxes], 2)
    best, scores = _best(rows, scores, tensors.greater_equal(scores, threshold), nms_topk)
    best = masked(best, tensors.greater(scores, -math.inf), -1)
    classes, rest = compose.split(best, 2, (1, 5))
    # Here an overlap that equals the threshold suppresses too.
    overlap = float(np.nextafter(np.float32(nms_threshold), np.float32(0)))
    boxes = compose.narrow(best, 2, 2, 4)
    kept = _survivors(builder, boxes, scores, None if force_suppress else classes, overlap)
    return _filled(compose.concatenate([masked(classes, kept, -1), rest], 2), count)


@converts("_contrib_ROIAlign")
def roi_align(
    x: Node,
    regions: Node,
    *,
    pooled_size: Ints,
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Node:
    """A region is an image's index and then corners. One with a negative index gives zeros."""
    supports(not position_sensitive, "position_sensitive")
    images = compose.cast(compose.pick(regions, 1, 0), "int64")
    start, end = _halves(compose.narrow(regions, 1, 1, 4) * spatial_scale - 0.5 * aligned)
    boxes = compose.concatenate([start, end if aligned else ops.maximum(end, start + 1)], 1)
    samples = max(sample_ratio, 0)
    y = detection.roi_align(x, boxes, ops.relu(images), size=pooled_size, samples=samples)
    return masked(y, compose.along(tensors.greater_equal(images, 0), 0, 4), 0)
