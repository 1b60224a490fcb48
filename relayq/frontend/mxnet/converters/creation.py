"""Tensors made from attributes and sizes."""

import math

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.registry import CONVERTERS, Ints, computed_as, converts, supports
from relayq.frontend.relay import tensors
from relayq.ir import Dim, Node, const
from relayq.ir.types import require


@converts("_full")
def full(*, shape: Ints, value: float, dtype: str = "float32") -> Node:
    """An unknown size, such as the batch of an initial state, is 1 here and broadcasts."""
    return tensors.full(value, [max(size, 1) for size in shape], computed_as(dtype))


@converts("_zeros")
def zeros(*, shape: Ints, dtype: str = "float32") -> Node:
    return full(shape=shape, value=0, dtype=dtype)


@converts("_ones")
def ones(*, shape: Ints, dtype: str = "float32") -> Node:
    return full(shape=shape, value=1, dtype=dtype)


CONVERTERS["zeros_like"] = lambda x: tensors.zeros(x.shape, x.dtype)
CONVERTERS["ones_like"] = lambda x: tensors.ones(x.shape, x.dtype)
CONVERTERS["shape_array"] = lambda x: compose.size_tensor(x.shape)
CONVERTERS["size_array"] = lambda x: compose.size_tensor([x.tensor.size])


def _progression(count: Dim, start: float, step: float, repeat: int, dtype: str) -> Node:
    require(repeat > 0, "repeat must be positive")
    return compose.cast(ops.iota(size=count) / repeat, dtype) * step + start


@converts("_arange")
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: str = "float32",
) -> Node:
    supports(not infer_range, "infer_range")
    start, stop = (0, start) if stop is None else (start, stop)
    count = max(math.ceil((stop - start) / step), 0) * repeat
    return _progression(count, start, step, repeat, computed_as(dtype))


@converts("_contrib_arange_like")
def arange_like(
    x: Node, *, start: float = 0, step: float = 1, repeat: int = 1, axis: int | None = None
) -> Node:
    if axis is not None:
        return _progression(x.shape[axis], start, step, repeat, x.dtype)
    return compose.reshape(_progression(x.tensor.size, start, step, repeat, x.dtype), x.shape)


@converts("one_hot")
def one_hot(
    indices: Node, *, depth: int, on_value: float = 1, off_value: float = 0, dtype: str = "float32"
) -> Node:
    hot = ops.equal(compose.unsqueeze(compose.cast(indices, "int64"), -1), ops.iota(size=depth))
    return ops.where(hot, *(const(value, computed_as(dtype)) for value in (on_value, off_value)))
