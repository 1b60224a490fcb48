"""Resize and Upsample, one axis at a time. The indices and weights depend on sizes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.ir import Dim, Node, const
from relayq.ir.types import require

# How many pixels each kernel reaches on either side.
RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True)
class _Axis:
    index: int
    size: Dim
    new_size: Dim
    scale: Node
    # The part of the axis to crop, as fractions of it.
    region: tuple[Node, Node] | None


def kernel_weight(distance: Node, mode: str, a: float = -0.75) -> Node:
    d = ops.absolute(distance)
    if mode == "linear":
        return ops.relu(1 - d)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    one, two, zero = (compose.scalar(n, d) for n in (1, 2, 0))
    return ops.where(ops.less_equal(d, one), near, ops.where(ops.less(d, two), far, zero))


def _real(size: Dim) -> Node:
    return compose.size_scalar(size, "float32")


def _present(x: Node | None) -> Node | None:
    return None if x is None or x.tensor.size == 0 else x


@converts("Upsample")
def upsample(call: Call, x: Node, scales: Node, *, mode: str = "nearest") -> Node:
    mode = "linear" if mode == "bilinear" else mode
    legacy: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "legacy",
    }
    return _resize(call, x, None, scales, mode=mode, **legacy)


@converts("Resize")
def resize(call: Call, x: Node, *inputs: Node, **attrs: Any) -> Node:
    if call.opset < 11:
        return upsample(call, x, *inputs, **attrs)
    return _resize(call, x, *map(_present, (*inputs, None, None, None)[:3]), **attrs)


def _resize(
    call: Call,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str = "nearest",
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    **kernel: Any,
) -> Node:
    supports(mode == "nearest" or mode in RADIUS, f"the mode {mode!r}")
    which = [compose.from_front(axis, x.rank) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in which]
    new, factors = _targets(call, old, scales, sizes, keep_aspect_ratio_policy)
    crop = roi is not None and coordinate_transformation_mode == "tf_crop_and_resize"
    real = "float32" if np.dtype(x.dtype).itemsize <= 2 else "float64"  # holds the integers
    y = x if mode == "nearest" or compose.is_float(x) else compose.cast(x, real)
    stretches = sizes is not None and keep_aspect_ratio_policy == "stretch"
    outside = []
    # The last axis goes first, while there is least to move one element at a time.
    for n in reversed(range(len(which))):
        region = None
        if crop and roi is not None:
            ends = compose.cast(call.frozen(roi), "float32")
            region = compose.pick(ends, 0, n), compose.pick(ends, 0, n + len(which))
        elif new[n] == old[n] and (stretches or call.builder.number(factors[n]) == 1):
            continue
        axis = _Axis(which[n], old[n], new[n], factors[n], region)
        at = _source_positions(axis, coordinate_transformation_mode)
        if mode == "nearest":
            y = _take(y, _nearest(at, axis, nearest_mode), axis)
        else:
            y = _interpolate(call, y, at, axis, mode, **kernel)
        if crop:
            beyond = ops.bitwise_or(ops.less(at, const(0.0)), ops.less(_real(axis.size - 1), at))
            outside.append(compose.along(beyond, axis.index, x.rank))
    for beyond in outside:
        y = ops.where(beyond, compose.scalar(extrapolation_value, y), y)
    if y.dtype != x.dtype:
        limits = np.iinfo(x.dtype)
        y = ops.clip(ops.rint(y), a_min=float(limits.min), a_max=float(limits.max))
    return compose.cast(y, x.dtype)


def _targets(
    call: Call, old: list[Dim], scales: Node | None, sizes: Node | None, policy: str
) -> tuple[list[Dim], list[Node]]:
    """The new size and the scale of each axis."""
    given = sizes or scales
    if given is None or given.shape != (len(old),):
        raise Error(f"it needs scales or sizes for {len(old)} axes")
    if sizes is None:
        factors, rounding = [call.frozen(compose.pick(given, 0, n)) for n in range(len(old))], 0.0
    else:
        new = list(call.sizes(sizes))
        factors = [_real(a) / _real(b) for a, b in zip(new, old, strict=True)]
        if policy == "stretch":
            return new, factors
        choose = {"not_larger": ops.reduce_min, "not_smaller": ops.reduce_max}[policy]
        common = compose.squeeze(choose(compose.stack(factors, 0), axes=[0]), 0)
        factors, rounding = [common] * len(old), 0.5
    exact = [_real(size) * factor + rounding for size, factor in zip(old, factors, strict=True)]
    return list(call.sizes(compose.stack(exact, 0))), factors


def _source_positions(axis: _Axis, mode: str) -> Node:
    """Where each new pixel lies among the old ones."""
    index = compose.cast(ops.iota(size=axis.new_size), "float32")
    size, new_size, one = _real(axis.size), _real(axis.new_size), const(1.0)
    several, steps = ops.less(one, new_size), ops.maximum(new_size - 1, one)
    centred = (index + 0.5) / axis.scale - 0.5
    if axis.region is not None:
        start, end = axis.region
        spread = start * (size - 1) + index * (end - start) * (size - 1) / steps
        return ops.where(several, spread, (start + end) * 0.5 * (size - 1))
    positions = {
        "half_pixel": centred,
        "half_pixel_symmetric": size * 0.5 * (1 - new_size / (axis.scale * size)) + centred,
        "pytorch_half_pixel": ops.where(several, centred, const(0.0)),
        "align_corners": index * (size - 1) / steps,
        "asymmetric": index / axis.scale,
        # An axis that keeps its size stays as it is, even where only a run can tell.
        "tf_half_pixel_for_nn": ops.where(
            ops.equal(axis.scale, one), index, (index + 0.5) / axis.scale
        ),
    }
    require(mode in positions, f"the coordinate mode {mode!r} is unknown, or lacks its `roi`")
    return positions[mode]


def _nearest(at: Node, axis: _Axis, mode: str) -> Node:
    return {
        "round_prefer_floor": ops.ceil(at - 0.5),
        "round_prefer_ceil": ops.floor(at + 0.5),
        "floor": ops.floor(at),
        "ceil": ops.ceil(at),
        "legacy": ops.where(ops.less(axis.scale, const(1.0)), ops.ceil(at), ops.floor(at)),
    }[mode]


def _take(x: Node, pixels: Node, axis: _Axis) -> Node:
    inside = compose.clamp(pixels, const(0.0), _real(axis.size - 1))
    return ops.take(x, compose.cast(inside, "int64"), axis=axis.index)


def _interpolate(
    call: Call,
    x: Node,
    at: Node,
    axis: _Axis,
    mode: str,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> Node:
    # Antialiasing widens the kernel by as much as the axis shrinks.
    shrink = ops.minimum(axis.scale, const(1.0)) if antialias else const(1.0)
    (reach,) = call.sizes(ops.ceil(RADIUS[mode] / shrink))
    offsets = compose.cast(ops.iota(size=2 * reach), "float32") - _real(reach - 1)
    pixels = compose.unsqueeze(offsets, 1) + ops.floor(at)
    weights = kernel_weight((pixels - at) * shrink, mode, cubic_coeff_a)
    if exclude_outside:
        inside = ops.equal(compose.clamp(pixels, const(0.0), _real(axis.size - 1)), pixels)
        weights = ops.where(inside, weights, const(0.0))
    if exclude_outside or antialias:
        weights = weights / ops.reduce_sum(weights, axes=[0])
    trailing = (1,) * (x.rank - axis.index - 1)
    weights = compose.reshape(compose.cast(weights, x.dtype), weights.shape + trailing)
    if reach != RADIUS[mode]:
        total = ops.reduce_sum(_take(x, pixels, axis) * weights, axes=[axis.index])
        return compose.squeeze(total, axis.index)
    first, *others = (
        _take(x, compose.pick(pixels, 0, tap), axis) * compose.pick(weights, 0, tap)
        for tap in range(2 * RADIUS[mode])
    )
    return sum(others, first)
