"""`F.interpolate`, where ONNX's Resize would read other pixels than PyTorch does.

Each function returns `NotImplemented` where the two agree.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

# How many pixels each kernel reaches on either side.
_RADIUS = {"linear": 1, "cubic": 2}


def _nearest(
    x: Any, sizes: Sequence[Any], scales: Sequence[float | None], *, offset: float = 0.0
) -> Any:
    """Resize divides by the scale. PyTorch multiplies by its inverse, which rounds otherwise."""
    if not offset and all(scale in (1, 2, 4, 8, 16) for scale in scales):
        return NotImplemented
    for axis, size, scale in reversed(list(zip(range(2, x.ndim), sizes, scales, strict=True))):
        old, new = _real(x.shape[axis]), _real(size)
        step = old / new
        if scale is not None:
            # PyTorch's kernel for small images ignores the scale of an axis that stays or doubles.
            small = _real(sum(sizes) if len(sizes) == 2 and not offset else math.inf) <= 128
            step = torch.where(small & ((new == old) | (new == 2 * old)), step, 1 / scale)
        x = _pixels(x, axis, (torch.arange(size, dtype=torch.float32) + offset) * step)
    return x


def _smooth(
    x: Any,
    sizes: Sequence[Any],
    align_corners: bool,
    scales: Sequence[float | None],
    *,
    kernel: str,
    antialias: bool = False,
) -> Any:
    """Resize takes sizes or scales. PyTorch uses both, and they differ where a size was rounded."""
    whole = all(scale is None or scale == int(scale) for scale in scales)
    if whole and not (antialias and align_corners):
        return NotImplemented
    for axis, size, scale in reversed(list(zip(range(2, x.ndim), sizes, scales, strict=True))):
        old, new = _real(x.shape[axis]), _real(size)
        if align_corners:
            step = torch.where(new > 1, (old - 1) / (new - 1).clamp(min=1), 0.0)
        else:
            step = old / new if scale is None else _real(1 / scale)
        if antialias or kernel == "linear":  # these copy an axis that keeps its size
            step = torch.where(old == new, 1.0, step)
        index = torch.arange(size, dtype=torch.float32)
        at = index * step if align_corners and not antialias else (index + 0.5) * step - 0.5
        reach = _RADIUS[kernel]
        if antialias:  # the kernel widens by as much as the axis shrinks
            reach *= _greatest_step(x.shape[axis], size, None if align_corners else scale)
        x = _interpolate(x, axis, at, reach, kernel, step.clamp(min=1) if antialias else None)
    return x


def _greatest_step(old: Any, new: Any, scale: float | None) -> Any:
    return math.ceil(1 / scale) if scale else old // torch.sym_max(new - 1, 1) + 1


def _interpolate(x: Any, axis: int, at: Any, reach: Any, kernel: str, widening: Any) -> Any:
    pixels = at.floor() + torch.arange(1 - reach, reach + 1, dtype=torch.float32)[:, None]
    if widening is None:
        weights = _weight((pixels - at).abs(), kernel, -0.75)
    else:
        inside = (pixels >= 0) & (pixels < _real(x.shape[axis]))
        weights = _weight((pixels - at).abs() / widening, kernel, -0.5) * inside
        total = weights.sum(0)
        weights = weights / torch.where(total == 0, 1.0, total)
    weights = weights.to(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    if widening is None:
        taps = (_pixels(x, axis, pixels[tap]) * weights[tap] for tap in range(2 * reach))
        return functools.reduce(torch.add, taps)
    return (_pixels(x, axis, pixels.flatten()).unflatten(axis, pixels.shape) * weights).sum(axis)


def _weight(d: Any, kernel: str, a: float) -> Any:
    if kernel == "linear":
        return (1 - d).relu()
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d <= 1, near, torch.where(d < 2, far, 0.0))


def _pixels(x: Any, axis: int, at: Any) -> Any:
    return x.index_select(axis, torch.minimum(at.relu(), _real(x.shape[axis] - 1)).long())


def _real(number: Any) -> Any:
    return torch.scalar_tensor(number, dtype=torch.float32)


def _overloads(name: str, resize: Callable[..., Any], options: int) -> dict[str, Any]:
    """One overload takes the sizes and a scale for each axis; the other, a list of either."""

    def by_axis(x: Any, sizes: Any, *rest: Any, **named: Any) -> Any:
        scales = [*rest[options:], *[None] * len(sizes)][: len(sizes)]
        for key, scale in named.items():
            scales[{"scales_d": -3, "scales_h": -2}.get(key, -1)] = scale
        return resize(x, sizes, *rest[:options], [scale or None for scale in scales])

    def by_list(x: Any, sizes: Any, *rest: Any) -> Any:
        scales = rest[options] or [None] * len(sizes)
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes = sizes or [torch.sym_int(size * scale) for size, scale in pairs]
        return resize(x, sizes, *rest[:options], scales)

    return {f"aten::{name}": by_axis, f"aten::{name}.vec": by_list}


RESIZINGS: dict[str, Callable[..., Any]] = {}
for rank in (1, 2, 3):
    RESIZINGS |= _overloads(f"upsample_nearest{rank}d", _nearest, 0)
    exact = functools.partial(_nearest, offset=0.5)
    RESIZINGS |= _overloads(f"_upsample_nearest_exact{rank}d", exact, 0)
for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    smooth = functools.partial(_smooth, kernel="cubic" if "cubic" in name else "linear")
    RESIZINGS |= _overloads(f"upsample_{name}", smooth, 1)
    if name.endswith("2d"):
        RESIZINGS |= _overloads(
            f"_upsample_{name}_aa", functools.partial(smooth, antialias=True), 1
        )
