"""Operators that move or pick values, and tensors that are made of sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from relayq import ops
from relayq.export.onnx import codes, pools, windows
from relayq.export.onnx.graph import Graph, Step, Tensor
from relayq.export.onnx.writer import Writer, emits, fuses, ints, like
from relayq.ir import Node, Op, Role
from relayq.ops import detection, dynamic, indexing

Mover = Callable[..., Tensor]


def emits_on_floats(op: Op) -> Callable[[Mover], Mover]:
    """`emits`, for an operator that may be given codes: one whose role is SAME_SCALE or JOIN.

    `mover(writer, node, *data)` gets them dequantized, and its result is quantized, as QDQ has it.
    """

    def register(mover: Mover) -> Mover:
        @emits(op)
        def emit(w: Writer, node: Node) -> Tensor:
            data = node.inputs if op.quantization is Role.JOIN else node.inputs[:1]
            qparams = codes.qparams_of(w, node)
            if qparams is None or all(x.is_const for x in data):
                return mover(w, node, *map(w.tensor, data))
            floats = [codes.dequantized(w, x, qparams) for x in data]
            return codes.quantized(w, mover(w, node, *floats), qparams, node.name)

        return mover

    return register


emits_on_floats(ops.max_pool)(pools.pool)


@emits_on_floats(ops.reshape)
def reshape(w: Writer, node: Node, x: Tensor) -> Tensor:
    return w.sizes.reshape(x, node.shape)


@emits_on_floats(ops.transpose)
def transpose(w: Writer, node: Node, x: Tensor) -> Tensor:
    return w.op("Transpose", x, perm=node.attrs["axes"])


@emits_on_floats(ops.broadcast_to)
def broadcast_to(w: Writer, node: Node, x: Tensor) -> Tensor:
    return w.op("Expand", x, w.sizes.vector(node.shape))


@emits_on_floats(ops.concatenate)
def concatenate(w: Writer, node: Node, *parts: Tensor) -> Tensor:
    return w.op("Concat", *parts, axis=node.attrs["axis"])


@emits_on_floats(ops.take)
def take(w: Writer, node: Node, x: Tensor) -> Tensor:
    return w.op("Gather", x, node.inputs[1], axis=node.attrs["axis"])


@fuses(ops.take)
def upsample(w: Writer, node: Node) -> Tensor | None:
    """Rows and columns that each repeat, which Resize does in a runtime's own layout."""
    inner = node.inputs[0]
    if inner.op is not ops.take or (node.dtype, node.rank) != ("float32", 4):
        return None
    factors = {each.attrs["axis"]: _repeats(each) for each in (node, inner)}
    if not (factors.get(2) and factors.get(3)):
        return None
    scales = np.array([1, 1, factors[2], factors[3]], np.float32)
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.op("Resize", inner.inputs[0], None, scales, mode="nearest", **attrs)


def _repeats(node: Node) -> int:
    """How often a take has each index in turn, if that is a power of two: its inverse is exact."""
    x, indices = node.inputs
    size = x.shape[node.attrs["axis"]]
    if not (indices.is_const and isinstance(size, int) and size):
        return 0
    count = indices.value.size // size
    repeats = np.array_equal(indices.value, np.arange(size).repeat(count))
    return count if repeats and count.bit_count() == 1 else 0


@emits_on_floats(ops.strided_slice)
def strided_slice(w: Writer, node: Node, x: Tensor) -> Tensor:
    spans = []
    each = zip(
        node.inputs[0].shape, node.attrs["begin"], node.shape, node.attrs["steps"], strict=True
    )
    for axis, (size, begin, count, step) in enumerate(each):
        if (begin, count, step) != (0, size, 1):
            # Counted from the end where it goes backwards: there -1 is no end before the first.
            spans.append((begin, begin + count * step - (size if step < 0 else 0), axis, step))
    return w.op("Slice", x, *map(w.sizes.vector, zip(*spans, strict=True))) if spans else x


@emits_on_floats(ops.pad)
def pad(w: Writer, node: Node, x: Tensor) -> Tensor:
    value = like(node, node.attrs["pad_value"])
    if x is not w.tensor(node.inputs[0]) and (qparams := codes.qparams_of(w, node)):
        value = np.array((int(value) - qparams.zero_point) * qparams.scale, np.float32)
    return windows.padded(w, x, node.attrs["pad_width"], value) if node.rank else x


@emits(ops.sizes, dynamic.WAITING[ops.sizes])
def sizes(w: Writer, node: Node) -> Tensor:
    return w.sizes.reshape(w.sizes.vector(node.attrs["values"]), node.shape)


@emits(ops.iota, dynamic.WAITING[ops.iota])
def iota(w: Writer, node: Node) -> Tensor:
    return w.op("Range", *map(w.sizes.scalar, (0, node.shape[0], 1)))


@emits(dynamic.after)
def after(w: Writer, node: Node) -> Tensor:
    return w.tensor(node.inputs[0])


@emits(dynamic.measure)
def measure(w: Writer, node: Node) -> Sequence[Tensor]:
    values, false = (
        w.op("Reshape", *node.inputs, ints(-1)),
        numpy_helper.from_array(np.zeros(1, bool)),
    )
    found = (w.op("Gather", values, ints(index)) for index in range(len(node.attrs["symbols"])))
    return [w.op("ConstantOfShape", w.op("Concat", ints(0), n, axis=0), value=false) for n in found]


@emits(indexing.scatter)
def scatter(w: Writer, node: Node) -> Tensor:
    attrs = node.attrs
    return w.op("ScatterElements", *node.inputs, axis=attrs["axis"], reduction=attrs["combine"])


@emits(indexing.scatter_nd)
def scatter_nd(w: Writer, node: Node) -> Tensor:
    x, indices, updates = node.inputs
    return w.op("ScatterND", x, w.cast(indices, "int64"), updates, reduction=node.attrs["combine"])


@emits(indexing.top_k)
def top_k(w: Writer, node: Node) -> Tensor:
    attrs, count = node.attrs, w.sizes.vector([node.attrs["k"]])
    options = {"axis": attrs["axis"], "largest": int(attrs["largest"])}
    return w.op_with_results("TopK", 2, *node.inputs, count, **options)[1]


@emits(indexing.argmax, indexing.argmin)
def search(w: Writer, node: Node) -> Tensor:
    return w.op("ArgMax" if node.op is indexing.argmax else "ArgMin", *node.inputs, **node.attrs)


@emits(indexing.nonzero)
def nonzero(w: Writer, node: Node) -> Tensor:
    return w.op("NonZero", *node.inputs)


@emits(indexing.cumsum)
def cumsum(w: Writer, node: Node) -> Tensor:
    return w.op("CumSum", *node.inputs, np.int64(node.attrs["axis"]))


@emits(indexing.cumprod)
def cumprod(w: Writer, node: Node) -> Tensor:
    """As a Scan, because CumProd is newer than most runtimes."""
    axis = node.attrs["axis"]
    row = node.tensor.with_shape(node.shape[:axis] + node.shape[axis + 1 :])
    before, factor, product, copy = map(Tensor, ("before", "factor", "product", "row"))
    steps = [Step("Mul", [before, factor], [product]), Step("Identity", [product], [copy])]
    body = Graph([(before, row), (factor, row)], [(product, row), (copy, row)], steps)
    ones = w.op("Expand", like(node, 1), w.sizes.vector(row.shape))
    axes: dict[str, Any] = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return w.op_with_results("Scan", 2, ones, *node.inputs, body=body, num_scan_inputs=1, **axes)[1]


@emits(detection.non_max_suppression)
def non_max_suppression(w: Writer, node: Node) -> Tensor:
    types = ("float32", "float32", "int64", "float32", "float32")
    return w.op("NonMaxSuppression", *map(w.cast, node.inputs, types))


@emits(detection.roi_align)
def roi_align(w: Writer, node: Node) -> Tensor:
    """Half-pixel coordinates are the ones that ONNX does not widen, so the boxes move to them."""
    (x, boxes, images), (height, width) = node.inputs, node.attrs["size"]
    return w.op(
        "RoiAlign",
        x,
        w.op("Add", boxes, like(boxes, 0.5)),
        w.cast(images, "int64"),
        output_height=height,
        output_width=width,
        sampling_ratio=node.attrs["samples"],
        mode="max" if node.attrs["largest"] else "avg",
    )
