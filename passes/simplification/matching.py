"""What the rules ask about nodes, and how they make new ones."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relayq import ops
from relayq.ir import CONST, Array, Function, Node, Op, Shape, dims

WEIGHTED = (ops.conv, ops.conv_transpose, ops.dense)
VIEWS = (ops.reshape, ops.transpose)
# Rules look back through no more nodes than this, which keeps a pass linear.
REACH = 6


def constant(array: Any, dtype: str) -> Node:
    """A constant that takes over an array which nobody else can write to, without a copy."""
    value = np.asarray(array, dtype, order="C")
    value.flags.writeable = False
    return CONST(value=value)


def transposed_weight(matrix: Array) -> Node:
    """A view, so that a large model is not held twice. Layers pack their weights in any case."""
    return CONST(value=matrix.T)


def rebuilt(node: Node, *inputs: Node) -> Node:
    """The same operation on other inputs. It has another value, so it loses its name."""
    return node.replace(inputs=inputs, name=None)


def reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else ops.reshape(node, shape=shape)


def is_float(node: Node) -> bool:
    return node.dtype.startswith("float")


def is_pure(node: Node) -> bool:
    inner = (value for value in node.attrs.values() if isinstance(value, Function))
    return node.op.pure and all(is_pure(n) for f in inner for n in f.nodes[len(f.params) :])


def after_measured_sizes(function: Function) -> set[Node]:
    """The nodes that descend from one whose run gives a symbol its value.

    None of them may lose an operand: it could be what keeps that node alive and running first.
    """
    given = _symbols(function.params)
    found: set[Node] = set()
    for node in function.nodes[len(function.params) :]:
        if not found.isdisjoint(node.inputs) or (not node.op.pure and _symbols([node]) - given):
            found.add(node)
    return found


def _symbols(nodes: Iterable[Node]) -> set[str]:
    types = (t for n in nodes for t in (n.type if isinstance(n.type, tuple) else (n.type,)))
    return {name for t in types for size in t.shape for name in dims.symbols(size)}


def scalar(node: Node) -> float | None:
    """The one value that fills a constant, if there is one and it is not NaN."""
    if not node.is_const or not node.value.size:
        return None
    first = node.value.flat[0]
    return float(first) if first == node.value.flat[-1] and (node.value == first).all() else None


def scalar_operand(node: Node) -> float | None:
    """The scalar on the right of a binary operation, if it leaves the left side's shape alone."""
    return scalar(node.inputs[1]) if node.inputs[0].shape == node.shape else None


def has_constant(node: Node, *kinds: Op) -> bool:
    """Whether this is one of the float operations `kinds`, with a constant on the right."""
    return node.op in kinds and node.inputs[1].is_const and is_float(node)


def aligned(array: Array, rank: int) -> Array:
    """The array with the leading axes that broadcasting would give it."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def channel_axis(layer: Node) -> int:
    """Where a layer's data and its result have their channels."""
    return layer.rank - 1 if layer.attrs.get("channels_last", True) else 1


def per_channel(array: Array, tensor: Node, axis: int) -> Array | None:
    """One value for each index along `axis`, if that is all that the array varies with."""
    channels = tensor.shape[axis]
    if array.ndim > tensor.rank or not isinstance(channels, int):
        return None
    if array.size != aligned(array, tensor.rank).shape[axis] or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.reshape(-1), (channels,))


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped so that it broadcasts along `axis`."""
    return vector.reshape(-1, *(1,) * (rank - axis - 1))
