"""Operators that we write in terms of others, because their translations are wrong or missing.

Each function takes the operator's arguments, and returns `NotImplemented` to leave it as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from relayq.errors import Error

aten, prims = torch.ops.aten, torch.ops.prims

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def _decomposes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update({n if "::" in n else f"aten::{n}": function for n in names})
        return function

    return register


def _floats(x: Any) -> Any:
    return x if x.is_floating_point() or x.is_complex() else x.float()


def _promoted(a: Any, b: Any) -> list[Any]:
    dtype = torch.result_type(a, b)
    return [
        x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype) for x in (a, b)
    ]


# Arithmetic


@_decomposes("log1p")
def _log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    x = _floats(x)
    total = 1 + x
    plain = (total == 1) | (x.abs() > 0.5)
    corrected = total.log() * torch.where(plain, 1.0, x / torch.where(plain, 1.0, total - 1))
    return torch.where(total == 1, x, corrected)


@_decomposes("expm1")
def _expm1(x: Any) -> Any:
    x = _floats(x)
    half = (x.clamp(-0.5, 0.5) / 2).tanh()
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)


@_decomposes("log_sigmoid")
def _log_sigmoid(x: Any) -> Any:
    return -functional.softplus(-x)


@_decomposes("logcumsumexp")
def _logcumsumexp(x: Any, dim: int) -> Any:
    """Each prefix has its own maximum: one for the whole axis would lose the small early terms."""
    if not x.ndim:
        return x.clone()
    index = torch.arange(x.shape[dim])
    prefixes = torch.where(index <= index[:, None], x.movedim(dim, -1).unsqueeze(-2), -math.inf)
    return prefixes.logsumexp(-1).movedim(-1, dim)


@_decomposes("signbit", "prims::signbit")
def _signbit(x: Any) -> Any:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x.long() < 0


@_decomposes("atan2")
def _atan2(y: Any, x: Any) -> Any:
    y, x = map(_floats, _promoted(y, x))
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise != 0).to(x.dtype), rise / run)
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(y.signbit(), -angle, angle)


@_decomposes("angle")
def _angle(x: Any) -> Any:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    x = _floats(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@_decomposes("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", "prims::remainder")
def _remainder(a: Any, b: Any) -> Any:
    """`a - floor(a / b) * b` is far off when the quotient is large."""
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _promoted(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@_decomposes("floor_divide")
def _floor_divide(a: Any, b: Any) -> Any:
    """The floor of the exact quotient, and not of the rounded one: 1 // 0.1 is 9."""
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _promoted(a, b)
    rest = a.fmod(b)
    whole = ((a - rest) / b).round() - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, a / b, whole)


@_decomposes("div.Tensor_mode", "div.Scalar_mode")
def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Integers must not pass through float32."""
    a, b = _promoted(a, b)
    if rounding_mode == "floor":
        return torch.floor_divide(a, b)
    if rounding_mode is None:
        return a / b
    return (a / b).trunc() if a.is_floating_point() else torch.floor_divide(a - a.fmod(b), b)


def _window(*terms: float) -> Callable[..., Any]:
    """A sum of cosines. ONNX's Hamming window has other coefficients."""

    def window(length: Any, periodic: bool = True, *given: float, **options: Any) -> Any:
        dtype = options.get("dtype") or torch.float32
        if statically_known_true(length == 1):
            return torch.ones(1, dtype=dtype)
        index = torch.arange(length, dtype=torch.float64)
        phase = index * (2 * math.pi) / (length if periodic else length - 1)
        factors = enumerate((*given, *terms[len(given) :]))
        waves = ((-1) ** k * factor * (k * phase).cos() for k, factor in factors)
        return functools.reduce(torch.add, waves).to(dtype)

    return window


_decomposes("hann_window", "hann_window.periodic")(_window(0.5, 0.5))
_decomposes("blackman_window", "blackman_window.periodic")(_window(0.42, 0.5, 0.08))
_decomposes(
    *(
        f"hamming_window{end}"
        for end in ("", ".periodic", ".periodic_alpha", ".periodic_alpha_beta")
    )
)(_window(0.54, 0.46))


@_decomposes(
    *(
        f"{name}.{kinds}"
        for name in ("linspace", "logspace")
        for kinds in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    )
)
def _spaced(*args: Any, dtype: Any = None, **options: Any) -> Any:
    """PyTorch's decomposition rounds integers otherwise than its kernel does."""
    if dtype is not None and not dtype.is_floating_point:
        raise Error("linspace and logspace between tensors give only floats: round those yourself")
    return NotImplemented


# Reductions


def _axes(x: Any, dim: Any) -> list[int]:
    return list(range(x.ndim)) if dim is None else [dim] if isinstance(dim, int) else list(dim)


def _count_true(x: Any, dim: Any, keepdim: bool) -> Any:
    axes, ones = _axes(x, dim), x.bool().long()
    return ones.sum(axes, keepdim) if axes and x.ndim else ones


@_decomposes("any", "any.dim", "any.dims")
def _any(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    found = _count_true(x, dim, keepdim) > 0
    return found.byte() if x.dtype == torch.uint8 else found


@_decomposes("all", "all.dim", "all.dims")
def _all(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    found = _count_true(x.logical_not(), dim, keepdim) == 0
    return found.byte() if x.dtype == torch.uint8 else found


def _over_all_axes(op: Any) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return op(x).reshape([1] * x.ndim) if dim is None and keepdim else NotImplemented

    return reduce


_decomposes("argmax")(_over_all_axes(torch.argmax))
_decomposes("argmin")(_over_all_axes(torch.argmin))


@_decomposes("linalg_vector_norm")
def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
    if x.is_complex():
        return aten.linalg_vector_norm(x.abs(), ord, dim, keepdim)
    if not x.ndim:
        return aten.linalg_vector_norm(x.reshape(1), ord, [0], **rest)
    if not dim:
        return aten.linalg_vector_norm(x, ord, _axes(x, None), keepdim, **rest)
    return NotImplemented


@_decomposes("mean.dim")
def _mean(x: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype is not None or (x.ndim and not dim):
        return x.to(dtype or x.dtype).mean(dim or _axes(x, None), keepdim)
    return NotImplemented


@_decomposes("sort.stable")
def _stable_sort(x: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK is stable."""
    return aten.sort.default(x, dim, descending)


# Movement


@_decomposes("copy")
def _copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    same = source.ndim == x.ndim and all(
        statically_known_true(a == b) for a, b in zip(source.shape, x.shape, strict=True)
    )
    return NotImplemented if same else aten.copy(x, source.expand(x.shape))


@_decomposes("cat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """A tensor of shape (0,) joins any other, as an empty cache does."""
    kept = [t for t in tensors if not (t.ndim == 1 and statically_known_true(t.shape[0] == 0))]
    if len(kept) == len(tensors):
        return NotImplemented
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return torch.cat(kept, dim).to(dtype) if kept else torch.zeros(0, dtype=dtype)


@_decomposes("diagonal")
def _diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """By index: a product with a mask would let infinities off the diagonal through."""
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = x.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - top, columns - left), 0)
    index = torch.arange(length) * (columns + 1) + (top * columns + left)
    return x.reshape(*x.shape[:-2], rows * columns).index_select(-1, index)


@_decomposes("as_strided")
def _as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Strides count in memory, where a view's elements have another order and another start."""
    order = sorted(range(x.ndim), key=lambda axis: x.stride(axis), reverse=True)
    in_memory = x if x.is_contiguous() else x.permute(order)
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    last = start + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    outside = statically_known_true(start < 0) or statically_known_true(last >= x.numel())
    if not in_memory.is_contiguous() or outside:
        raise Error("as_strided reads memory outside its tensor: call .clone() on that first")
    index = torch.scalar_tensor(start, dtype=torch.int64)
    for n, step in zip(size, stride, strict=True):
        index = index.unsqueeze(-1) + torch.arange(n) * step
    return in_memory.reshape(-1).index_select(0, index.reshape(-1)).reshape(size)


def _as_large_as(index: Any, source: Any) -> Any:
    """PyTorch scatters the corner of the source that the index covers."""
    for axis, size in enumerate(index.shape[: source.ndim]):
        if not statically_known_true(source.shape[axis] == size):
            source = aten.slice(source, axis, 0, size)
    return source


def _scatter(op: Any) -> Callable[..., Any]:
    def scatter(x: Any, dim: int, index: Any, source: Any) -> Any:
        if statically_known_true(index.numel() == 0):
            return x.clone()
        part = _as_large_as(index, source)
        return NotImplemented if part is source else op(x, dim, index, part)

    return scatter


_decomposes("scatter.src")(_scatter(aten.scatter.src))
_decomposes("scatter_add")(_scatter(aten.scatter_add.default))


@_decomposes("scatter_reduce.two")
def _scatter_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if statically_known_true(index.numel() == 0):
        return x.clone()
    part = _as_large_as(index, source)
    if reduce == "mean":
        total = x.scatter_reduce(dim, index, part, "sum", include_self=include_self)
        ones = torch.ones_like(x), dim, index, torch.ones_like(part)
        count = torch.scatter_reduce(*ones, "sum", include_self=include_self)
        return total / count if x.is_floating_point() else total // count
    if not include_self and reduce in ("amax", "amin"):
        # Any one of the values that meet at a place is a right start for it.
        return x.scatter(dim, index, part).scatter_reduce(dim, index, part, reduce)
    if part is source:
        return NotImplemented
    return x.scatter_reduce(dim, index, part, reduce, include_self=include_self)


# Layers


@_decomposes("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Without a loop over the bags. The three other results serve only the backward pass."""
    starts = offsets[:-1] if include_last_offset else offsets
    bags, count = starts.shape[0], indices.shape[0]
    ones = torch.ones(bags, dtype=torch.int64)
    bag = ones.new_zeros(count + 1).scatter_add(0, starts.long(), ones).cumsum(0)[:-1] - 1
    # Rows that belong to no bag go to a spare one.
    if include_last_offset:
        bag = torch.where(torch.arange(count) < offsets[-1], bag, bags)
    if padding_idx >= 0:
        bag = torch.where(indices == padding_idx, bags, bag)
    rows = weight.index_select(0, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    start, places = rows.new_zeros(bags + 1, weight.shape[1]), bag[:, None].expand_as(rows)
    kind = ("sum", "mean", "max")[mode]
    if kind == "max":
        pooled = start.scatter_reduce(0, places, rows, "amax", include_self=False)
    else:
        pooled = start.scatter_add(0, places, rows)
    if kind == "mean":
        sizes = ones.new_zeros(bags + 1).scatter_add(0, bag, torch.ones_like(bag))
        pooled = pooled / sizes.clamp(min=1)[:, None]
    return pooled[:-1], *(offsets.new_zeros(0) for _ in range(3))


@_decomposes("fake_quantize_per_channel_affine")
def _fake_quantize(x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int) -> Any:
    """An embedding table's zero points are floats, which no integer code can stand for."""
    if not zero_point.is_floating_point():
        return NotImplemented
    scale, zero_point = (p.reshape(-1, *[1] * (x.ndim - axis - 1)) for p in (scale, zero_point))
    return ((x * scale.reciprocal() + zero_point).round().clamp(low, high) - zero_point) * scale


@_decomposes("_fake_quantize_learnable_per_tensor_affine")
def _learnt_per_tensor(x: Any, scale: Any, zero_point: Any, low: int, high: int, *_: float) -> Any:
    zero_point = zero_point.round().clamp(low, high).int()
    return aten.fake_quantize_per_tensor_affine.tensor_qparams(x, scale, zero_point, low, high)


@_decomposes("_fake_quantize_learnable_per_channel_affine")
def _learnt_per_channel(
    x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int, *_: float
) -> Any:
    zero_point = zero_point.round().clamp(low, high).int()
    return aten.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)


def _average_pool(rank: int) -> Callable[..., Any]:
    """With a divisor: pad until every window is whole, so that a mean is a known part of a sum."""

    def pool(
        x: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        given = kernel_size, stride or kernel_size, padding
        kernel, steps, pads = ([*values] * (rank // len(values)) for values in given)
        op = getattr(aten, f"avg_pool{rank}d")
        if divisor_override is None:
            if all(len(values) == rank for values in given[:2]):
                return NotImplemented
            return op(x, kernel, steps, pads, ceil_mode, count_include_pad)
        margins: list[Any] = []
        for size, width, step, pad in zip(x.shape[-rank:], kernel, steps, pads, strict=True):
            # No window starts in the padding at the end.
            last = torch.sym_min(size + 2 * pad - width + step - 1, size + pad - 1) // step * step
            after = torch.sym_max(last + width - size - pad, 0) if ceil_mode else pad
            margins = [pad, after, *margins]
        mean = op(functional.pad(x, margins), kernel, steps)
        return mean * (math.prod(kernel) / divisor_override)

    return pool


_decomposes("avg_pool2d")(_average_pool(2))
_decomposes("avg_pool3d")(_average_pool(3))
