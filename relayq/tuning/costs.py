"""The time that a layer takes in each format, in multiply-adds of uint8.

They are the same for every processor, so that a recipe does not depend on where it was made.
"""

from __future__ import annotations

from collections.abc import Iterable

from relayq import ops
from relayq.ir import Function, Node, Sizes
from relayq.ops.formats import FLOAT32, ROW_UINT8, SAMPLE_UINT8, STATIC_INT16, STATIC_UINT8, Format
from relayq.passes.quantization.layers import channel_axis, count, nested_nodes, node_macs
from relayq.passes.quantization.traits import is_depthwise, is_float32

# Of one multiply-add, and of one value of the input: making it, storing it and reading it again.
_COSTS = {
    STATIC_UINT8: (1.0, 0.0),
    SAMPLE_UINT8: (1.0, 40.0),
    ROW_UINT8: (1.0, 20.0),
    STATIC_INT16: (1.7, 4.0),
    FLOAT32: (3.2, 8.0),
}
_ROW, _ROW_RESULT = 550.0, 4.0  # finding one row's scale, and undoing it in one result
# A depthwise layer shares no input among its products, so loads bound it, in every format.
_DEPTHWISE = {"uint8": 4.0, "int16": 4.5, "float32": 5.0}
_FLOAT_WEIGHT = 10.0  # three more bytes to fetch, and to keep in the file
_VALUE, _KERNEL, _COMPILE = 10.0, 2e4, 1e8


def layer_cost(nodes: Iterable[Node], input: Format, sizes: Sizes) -> float:
    """`nodes` are those of one layer, or the reader of one table."""
    each, value = _COSTS[input]
    total = 0.0
    for node in nodes:
        weights = sum(x.value.size for x in node.inputs if x.is_const)
        total += _FLOAT_WEIGHT * weights * (input == FLOAT32)
        if node.op is ops.take:
            continue
        x = node.inputs[0]
        values = count(x.tensor.size, sizes)
        total += node_macs(node, sizes) * (_DEPTHWISE[input.dtype] if is_depthwise(node) else each)
        total += values * value
        if input == ROW_UINT8 and node.op in (ops.conv, ops.dense):
            total += _ROW * values / max(count(x.shape[channel_axis(node)], sizes), 1)
            total += _ROW_RESULT * count(node.tensor.size, sizes)
    return total


def tensor_cost(nodes: Iterable[Node], stored: Format, sizes: Sizes) -> float:
    """What it takes to keep tensors that are not only read by layers in float."""
    return sum(count(node.tensor.size, sizes) for node in nodes) * _COSTS[stored][1]


def run_cost(nodes: Iterable[Node], input: Format, sizes: Sizes) -> float:
    """Of running some nodes once, roughly, with every layer in one format."""
    computed = [node for node in nodes if node.inputs and is_float32(node)]
    values = sum(count(node.tensor.size, sizes) for node in computed)
    macs = sum(node_macs(node, sizes) for node in computed)
    return max(macs * _COSTS[input][0] + _VALUE * values + _KERNEL * len(computed), 1.0)


def compile_cost(function: Function) -> float:
    return _COMPILE * sum(bool(node.inputs) for node, _ in nested_nodes(function))
