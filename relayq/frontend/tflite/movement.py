"""Operators that move values, and resizing."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.tflite.call import Call, converts
from relayq.frontend.tflite.codes import REACH, centred, has_bytes, rounded, term
from relayq.host.limits import require_memory
from relayq.ir import Array, Dim, Node, const, dims, fixed
from relayq.ir.types import require

_WHOLE_SHARE = 1 << 10  # along each axis of an integer resize


@converts("SHAPE")
def shape_of(call: Call, x: Node) -> Node:
    return compose.size_tensor(x.shape)


@converts("RESHAPE")
def reshape(call: Call, x: Node, shape: Node | None = None) -> Node:
    is_given = shape is not None and shape.rank == 1
    sizes = call.sizes(shape) if shape and is_given else call.option("NewShape", [])
    known = dims.product(size for size in sizes if size != -1)
    return compose.reshape(x, [x.tensor.size // known if size == -1 else size for size in sizes])


@converts("SQUEEZE")
def squeeze(call: Call, x: Node) -> Node:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return compose.squeeze(x, *(call.option("SqueezeDims", []) or ones))


@converts("EXPAND_DIMS")
def expand_dims(call: Call, x: Node, axis: Node) -> Node:
    return compose.unsqueeze(x, *call.ints(axis))


@converts("TRANSPOSE")
def transpose(call: Call, x: Node, order: Node) -> Node:
    return compose.transpose(x, [compose.from_front(axis, x.rank) for axis in call.ints(order)])


@converts("CONCATENATION")
def concatenation(call: Call, *parts: Node) -> Node:
    return call.activated(compose.concatenate(parts, call.option("Axis")))


@converts("PACK")
def pack(call: Call, *parts: Node) -> Node:
    return compose.stack(parts, call.option("Axis"))


@converts("UNPACK")
def unpack(call: Call, x: Node) -> list[Node]:
    axis = call.option("Axis")
    parts = compose.split(x, axis, [1] * len(call.operator.outputs))
    return [compose.squeeze(part, axis) for part in parts]


@converts("SPLIT")
def split(call: Call, axis: Node, x: Node) -> list[Node]:
    (along,), count = call.ints(axis), len(call.operator.outputs)
    return compose.split(x, along, [x.shape[along] // count] * count)


@converts("SPLIT_V")
def split_unevenly(call: Call, x: Node, sizes: Node, axis: Node) -> list[Node]:
    (along,), given = call.ints(axis), call.sizes(sizes)
    rest = x.shape[along] - sum(size for size in given if size != -1)
    return compose.split(x, along, [rest if size == -1 else size for size in given])


@converts("SLICE")
def slice_of(call: Call, x: Node, begin: Node, size: Node) -> Node:
    spans = enumerate(zip(call.sizes(begin), call.sizes(size), x.shape, strict=True))
    return compose.window(x, {a: (b, whole - b if n == -1 else n, 1) for a, (b, n, whole) in spans})


@converts("STRIDED_SLICE")
def strided_slice(call: Call, x: Node, begin: Node, end: Node, strides: Node) -> Node:
    entries = list(zip(call.ints(begin), call.ints(end), call.ints(strides), strict=True))

    def has(mask: str, index: int) -> bool:
        return bool(call.option(f"{mask}Mask") >> index & 1)

    axis = 0
    for index, (first, last, step) in enumerate(entries):
        if has("Ellipsis", index):
            axis = x.rank - sum(not has("NewAxis", n) for n in range(index + 1, len(entries)))
        elif has("NewAxis", index):
            x, axis = compose.unsqueeze(x, axis), axis + 1
        elif has("ShrinkAxis", index):
            first = 0 if has("Begin", index) else first
            x = compose.pick(x, axis, first + x.shape[axis] if first < 0 else first)
        else:
            last += first * call.option("Offset")
            part = slice(
                None if has("Begin", index) else first, None if has("End", index) else last, step
            )
            x, axis = compose.narrow(x, axis, *_span(part, x.shape[axis])), axis + 1
    return x


def _span(part: slice, size: Dim) -> tuple[Dim, Dim, int]:
    if part in (slice(None, None, 1), slice(0, None, 1)):
        return 0, size, 1
    picked = range(*fixed([size]))[part]
    return max(picked.start, 0) if picked else 0, len(picked), picked.step


@converts("GATHER")
def gather(call: Call, x: Node, indices: Node) -> Node:
    require(not call.option("BatchDims"), "batch_dims is not supported")
    return ops.take(x, indices, axis=compose.from_front(call.option("Axis"), x.rank))


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call, indices: Node, table: Node) -> Node:
    return ops.take(table, indices, axis=0)


@converts("TILE")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    pairs = list(zip(call.sizes(repeats), x.shape, strict=True))
    spaced = compose.reshape(x, [n for size in x.shape for n in (1, size)])
    wide = compose.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return compose.reshape(wide, [count * size for count, size in pairs])


@converts("FILL")
def fill(call: Call, shape: Node, value: Node) -> Node:
    return compose.broadcast_to(value, call.sizes(shape))


@converts("BROADCAST_TO")
def broadcast_to(call: Call, x: Node, shape: Node) -> Node:
    return compose.broadcast_to(x, call.sizes(shape))


@converts("PAD", "PADV2")
def pad(call: Call, x: Node, widths: Node, value: Node | None = None) -> Node:
    border = 0 if value is None else call.numbers(value).item()
    return ops.pad(x, pad_width=call.numbers(widths).tolist(), pad_value=border)


@converts("MIRROR_PAD")
def mirror_pad(call: Call, x: Node, widths: Node) -> Node:
    for axis, pair in enumerate(call.numbers(widths).tolist()):
        if any(pair):
            (size,) = fixed([x.shape[axis]])
            require(max(pair) <= size, "its padding is wider than the data")
            places = np.pad(_places(size), pair, "symmetric" if call.option("Mode") else "reflect")
            x = ops.take(x, const(places, "int64"), axis=axis)
    return x


@converts("SPACE_TO_DEPTH")
def space_to_depth(call: Call, x: Node) -> Node:
    (batch, height, width, channels), n = x.shape, call.option("BlockSize")
    blocks = compose.reshape(x, (batch, height // n, n, width // n, n, channels))
    return compose.flatten(compose.move_axis(blocks, 2, 3), 3)


@converts("DEPTH_TO_SPACE")
def depth_to_space(call: Call, x: Node) -> Node:
    (batch, height, width, channels), n = x.shape, call.option("BlockSize")
    blocks = compose.reshape(x, (batch, height, width, n, n, channels // n**2))
    return compose.reshape(
        compose.move_axis(blocks, 2, 3), (batch, height * n, width * n, channels // n**2)
    )


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call, x: Node, block: Node, widths: Node) -> Node:
    sizes, end = call.ints(block), 1 + 2 * len(call.ints(block))
    x = ops.pad(x, pad_width=[(0, 0), *call.numbers(widths).tolist(), (0, 0)])
    split = [m for size, n in zip(x.shape[1:-1], sizes, strict=True) for m in (size // n, n)]
    blocks = compose.reshape(x, (x.shape[0], *split, x.shape[-1]))
    moved = compose.transpose(blocks, (*range(2, end, 2), 0, *range(1, end, 2), end))
    return compose.flatten(moved, 0, len(sizes) + 1)


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call, x: Node, block: Node, crops: Node) -> Node:
    sizes, count = call.ints(block), len(call.ints(block))
    blocks = compose.reshape(x, (*sizes, x.shape[0] // dims.product(sizes), *x.shape[1:]))
    pairs = (axis for n in range(count) for axis in (count + 1 + n, n))
    x = compose.transpose(blocks, (count, *pairs, 2 * count + 1))
    for axis, (before, after) in enumerate(call.numbers(crops).tolist(), 1):
        x = compose.flatten(x, axis, axis + 2)
        x = compose.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@converts("RESIZE_NEAREST_NEIGHBOR")
@converts("RESIZE_BILINEAR", takes_codes=has_bytes)
def resize(call: Call, x: Node, size: Node) -> Node:
    """Positions are worked out in float32, which decides the ties."""
    is_aligned, half = call.option("AlignCorners"), np.float32(call.option("HalfPixelCenters") / 2)
    is_coded = call.operator.kind == "RESIZE_BILINEAR" and has_bytes(call.operator)
    x, scale = centred(x, call.operator.inputs[0]) if is_coded else (x, 1)
    whole = _WHOLE_SHARE if is_coded else 1
    for axis, new in enumerate(call.ints(size), 1):
        (old,), ends = fixed([x.shape[axis]]), int(is_aligned and new > 1)
        places = (_places(new).astype(np.float32) + half) * (np.float32(old - ends) / (new - ends))

        def take(at: Array, x: Node = x, axis: int = axis, old: int = old) -> Node:
            return ops.take(x, const(at.clip(0, old - 1), "int64"), axis=axis)

        if call.operator.kind == "RESIZE_NEAREST_NEIGHBOR":
            x = take(np.floor(places + is_aligned / 2))
        else:
            low = np.floor(places - half)
            share = np.rint((places - half - low) * whole) if is_coded else places - half - low
            near, far = (
                compose.along(const(n, x.dtype), axis, x.rank) for n in (whole - share, share)
            )
            x = take(low) * near + take(low + 1) * far
    return rounded(call.operator, term(x, scale / whole**2, REACH * whole**2)) if is_coded else x


def _places(count: int) -> Array:
    require_memory(32 * count, "a table of positions")
    return np.arange(count)
