"""Weights of few bits in blocks. Those of four bits stay packed."""

import numpy as np
from onnx import NodeProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts_microsoft, supports
from relayq.frontend.onnx.precision import FOUR_BITS
from relayq.ir import Array, Node, const, fixed
from relayq.ir.types import require
from relayq.ops import int4
from relayq.ops.blocks import Blocks


def _weights(codes: Array, scales: Array, zero_points: Array, size: int, bits: int = 4) -> Node:
    """From unsigned codes, and a scale and a zero point for each block of a filter."""
    rows, zero_points = codes.reshape(len(codes), -1), np.broadcast_to(zero_points, scales.shape)
    require(scales.shape == (len(rows), -(-rows.shape[1] // size)), "its scales miss blocks")
    scales = np.ascontiguousarray(scales, np.float32)
    if bits > 4:
        zeros, steps = (int4.Groups(x, size).spread(codes.shape) for x in (zero_points, scales))
        return const(np.subtract(codes, zeros, dtype=np.float32) * steps)
    if bits < 4:  # centred, so that symmetric ones stay so
        shift = int4.OFFSET - 2 ** (bits - 1)
        rows, zero_points = rows + shift, zero_points + shift
    zero_points = np.array(zero_points, np.float32 if zero_points.dtype.kind == "f" else np.uint8)
    return Blocks(int4.pack(rows), scales, zero_points, codes.shape, size).node()


def dequantized(
    call: Call, x: Node, scale: Node, zero_point: Node, axis: int, block_size: int
) -> Node | None:
    """A DequantizeLinear, if it is that of a layer's stored int4 or uint4 weights."""
    kind = call.scope.declared.get(call.proto.input[0], "")
    if kind not in FOUR_BITS or x.rank < 2 or scale.dtype != "float32" or x.tensor.size == 0:
        return None
    codes, scales, zeros = map(call.builder.number, (x, scale, zero_point))
    if codes is None or scales is None or zeros is None:
        return None
    require(zeros.size == 1 or zeros.shape == scales.shape, "each scale needs one zero point")
    codes, zeros = ((each - FOUR_BITS[kind][0]).astype(np.uint8) for each in (codes, zeros))
    readers = [node for node in call.scope.nodes if call.proto.output[0] in node.input]
    if scales.size == 1:  # either axis would do, and a MatMul sums along the first
        along, block_size = int(any(map(_sums_along_rows, readers))), 0
    else:
        axis = compose.from_front(axis, x.rank)
        along = axis if block_size else 1 - axis
    if x.rank > 2:  # a block must be one run of a filter
        is_run = along == 1 and (not block_size or codes[0, 0].size == 1)
        if not (is_run and all(node.op_type == "Conv" for node in readers)):
            return None
    codes, scales, zeros = (each if along else each.T for each in (codes, scales, zeros))
    scales, zeros = (x.reshape(len(x) if x.size > 1 else 1, -1) for x in (scales, zeros))
    if not block_size:
        scales, block_size = np.broadcast_to(scales, (len(codes), 1)), codes[0].size
    weights = _weights(codes, scales, zeros, block_size)
    return weights if along else compose.transpose(weights, (1, 0))


def _sums_along_rows(reader: NodeProto) -> bool:
    is_gemm = any(attr.name == "transB" and attr.i for attr in reader.attribute)
    return is_gemm or reader.op_type in ("Conv", "Gather", "Transpose")


def _fields(stored: Array, rows: int, bits: int) -> Array:
    """Each row's codes, from bytes that have the first in their low bits."""
    require(stored.dtype == np.uint8, f"packed codes must be uint8, not {stored.dtype}")
    supports(bits in (2, 4, 8), f"a width of {bits} bits")
    parts = [stored.reshape(rows, -1) >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, 2).reshape(rows, -1)


def _zero_points(call: Call, given: Node | None, shape: tuple[int, ...], bits: int) -> Array:
    if given is None:
        return np.array(2 ** (bits - 1), np.uint8)
    if compose.is_float(given):
        return call.array(given).reshape(shape)
    return _fields(call.array(given), shape[0], bits)[:, : shape[1]]


@converts_microsoft("MatMulNBits")
def matmul_n_bits(
    call: Call,
    x: Node,
    weight: Node,
    scales: Node,
    zero_points: Node | None = None,
    block_indices: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """`accuracy_level` only allows a runtime to round the input."""
    supports(not weight_prepacked, "a weight that is packed for a GPU")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    shape = N, -(-K // block_size)
    codes = _fields(call.array(weight), N, bits)
    require(codes.shape[1] == shape[1] * block_size, f"its weight does not hold {N} by {K} codes")
    codes, zeros = codes[:, :K], _zero_points(call, zero_points, shape, bits)
    steps = call.array(scales).reshape(shape)
    if block_indices is not None:  # sorted by them, the inputs fall into ordinary blocks
        owners = call.array(block_indices)[:K]
        order = np.argsort(owners, kind="stable")
        is_even = np.array_equal(owners[order], np.arange(K) // block_size)
        supports(is_even, "a g_idx that makes blocks of other sizes")
        if (order != np.arange(K)).any():
            call.require(x.shape[-1], "equal", K, "takes K features")
            x, codes = ops.take(x, const(order, "int64"), axis=x.rank - 1), codes[:, order]
    y = ops.dense(x, _weights(codes, steps, zeros, block_size, bits))
    return y if bias is None else y + bias


@converts_microsoft("GatherBlockQuantized")
def gather_blocks(
    call: Call,
    table: Node,
    indices: Node,
    scales: Node,
    zero_points: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    axes = [compose.from_front(axis, table.rank) for axis in (gather_axis, quantize_axis)]
    supports(table.rank == 2 and axes == [0, 1], "any table but a matrix with blocks in its rows")
    require(block_size > 0, "block_size must be positive")
    if call.scope.declared.get(call.proto.input[0]) in FOUR_BITS:
        supports(scales.tensor.size != 1, "a table of one block")
        rows = dequantized(call, table, scales, zero_points or const(0), 1, block_size)
        supports(rows, "a table that is computed at run time")
    else:
        shape = fixed(scales.shape)
        codes = _fields(call.array(table), shape[0], bits)
        zeros = _zero_points(call, zero_points, shape, bits)
        rows = _weights(codes, call.array(scales), zeros, block_size, bits)
    assert rows is not None
    return ops.take(rows, indices, axis=0)
