"""Tensors made from attributes and sizes."""

from typing import Any

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.frontend.onnx.loading import dtype_name
from relayq.frontend.onnx.precision import computed_array, declared_dtype
from relayq.ir import Array, Node, const, dims
from relayq.ir.types import require


def _constant(call: Call, value: Array) -> Node:
    call.computed_as(declared_dtype(value))
    return const(computed_array(value))


@converts("Constant")
def constant(call: Call, **attrs: Any) -> Node:
    require(len(attrs) == 1, "it needs exactly one value")
    ((kind, value),) = attrs.items()
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(kind.removesuffix("s"))
    return _constant(call, np.asarray(value, dtype))


@converts("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node, *, value: Array | None = None) -> Node:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return compose.broadcast_to(_constant(call, fill), call.sizes(shape))


@converts("Shape")
def shape(call: Call, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return compose.size_tensor(x.shape[start:end])


@converts("Size")
def size(call: Call, x: Node) -> Node:
    call.builder.arithmetic.assume_lengths((x.tensor.size,))
    return compose.size_scalar(x.tensor.size)


@converts("Range")
def range_(call: Call, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    start, limit, delta = (compose.reshape(x, ()) for x in (start, limit, delta))
    step = call.builder.number(delta)
    require(step != 0, "its step is zero")
    if compose.is_float(start):
        span, stride = (compose.cast(x, "float64") for x in (limit - start, delta))
        (count,) = call.sizes(ops.ceil(span / stride), signed=True)
    else:
        (low,), (high,) = map(call.builder.elements, (start, limit))
        if step is None or low is None or high is None:
            (count,) = call.sizes(_integer_count(start, limit, delta))
        else:
            count = dims.ceildiv(high - low if step > 0 else low - high, abs(int(step)))
    count = call.builder.arithmetic.maximum(count, 0)
    values = compose.cast(ops.iota(size=count), start.dtype)
    values = values if step == 1 else values * delta
    return values if call.builder.number(start) == 0 else values + start


def _integer_count(*operands: Node) -> Node:
    """The distance is unsigned, since it may be twice what the operands' type holds."""
    start, limit, delta = (compose.cast(x, "int64") for x in operands)
    rises = ops.less(const(0, "int64"), delta)
    low, high = ops.where(rises, start, limit), ops.where(rises, limit, start)
    distance, stride = (compose.cast(x, "uint64") for x in (high - low, ops.absolute(delta)))
    count = compose.cast((distance - 1) / stride, "int64") + 1
    return ops.where(ops.less(low, high), count, const(0, "int64"))


@converts("EyeLike")
def eye_like(call: Call, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    diagonal = ops.equal(compose.positions(x, 0) + k, compose.positions(x, 1))
    return compose.cast(diagonal, call.computed_as(dtype_name(dtype)) if dtype else x.dtype)


@converts("Trilu")
def trilu(call: Call, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    above = compose.positions(x, -1) - compose.positions(x, -2)
    limit = const(0, "int64") if k is None else compose.reshape(k, ())
    kept = ops.less_equal(limit, above) if upper else ops.less_equal(above, limit)
    return ops.where(kept, x, compose.scalar(0, x))


@converts("OneHot")
def one_hot(call: Call, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,) = call.sizes(depth)
    index = (
        compose.from_start(indices, count) if call.opset >= 11 else compose.cast(indices, "int64")
    )
    index = compose.unsqueeze(index, axis)
    hot = ops.equal(index, compose.along(ops.iota(size=count), axis, index.rank))
    return ops.where(hot, compose.pick(values, 0, 1), compose.pick(values, 0, 0))
