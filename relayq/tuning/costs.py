"""The time that a layer takes in each format, in multiply-adds of uint8.

They are the same for every processor, so that a recipe does not depend on where it was made.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from relayq import ops
from relayq.ir import Function, Node, Sizes
from relayq.ops import qnn
from relayq.ops.formats import (
    FLOAT32,
    ROW_UINT8,
    SAMPLE_UINT8,
    STATIC_INT16,
    STATIC_UINT8,
    TENSOR_UINT8,
    Format,
)
from relayq.passes.quantization.layers import (
    channel_axis,
    choice_name,
    count,
    is_layer,
    nested_nodes,
    node_macs,
)
from relayq.passes.quantization.traits import has_rows, is_convolution, is_depthwise, is_float32

_FLOAT_WEIGHT = 10.0  # three more bytes to fetch, and to keep in the file
_VALUE, _KERNEL, _COMPILE = 10.0, 2e4, 1e8
_FAN_IN = 4  # of the many layers that a residual sum adds up, the last ones count


class Price(NamedTuple):
    """Of a layer in one format."""

    product: float  # one multiply-add
    depthwise: float  # the same where no input is shared among products, so that loads bound it
    value: float = 0  # of the input: making it, storing it and reading it again
    result: float = 0  # undoing a run-time scale
    row: float = 0  # finding one


class Border(NamedTuple):
    """Two layers, and what it costs if one is integer and the other is not."""

    first: str
    second: str
    price: float


@dataclass(frozen=True)
class Prices:
    """Of one runtime's kernels."""

    formats: Mapping[Format, Price]
    unrounded: float  # one value of a tensor that stays float between integer layers
    # Of one value that passes between an integer and a float convolution, whose layouts differ.
    conversion: float = 0

    def layer(self, nodes: Iterable[Node], input: Format, sizes: Sizes) -> float:
        """`nodes` are those of one layer, or the reader of one table."""
        price, total = self.formats[input], 0.0
        for node in nodes:
            weights = sum(x.value.size for x in node.inputs if x.is_const)
            total += _FLOAT_WEIGHT * weights * (input == FLOAT32)
            if node.op is ops.take:
                continue
            x, each = node.inputs[0], price.depthwise if is_depthwise(node) else price.product
            values = count(x.tensor.size, sizes)
            total += node_macs(node, sizes) * each + values * price.value
            if has_rows(node) or node.op is qnn.dense:
                total += price.row * values / max(count(x.shape[channel_axis(node)], sizes), 1)
                total += price.result * count(node.tensor.size, sizes)
        return total

    def tensor(self, nodes: Iterable[Node], stored: Format, sizes: Sizes) -> float:
        """What it takes to keep tensors that are not only read by layers in float."""
        values = sum(count(node.tensor.size, sizes) for node in nodes)
        return values * (0 if stored.is_integer else self.unrounded)

    def borders(self, function: Function, sizes: Sizes) -> list[Border]:
        """Each convolution, with each one whose result reaches it through no other layer."""
        sources: dict[Node, list[Node]] = {}
        found = []
        for node in function.nodes if self.conversion else ():
            before = list(dict.fromkeys(y for x in node.inputs for y in sources[x]))[-_FAN_IN:]
            sources[node] = [node] * is_convolution(node) if is_layer(node) else before
            for source in before if is_convolution(node) else ():
                price = self.conversion * count(node.inputs[0].tensor.size, sizes) / len(before)
                found.append(Border(choice_name(source), choice_name(node), price))
        return found


OWN = Prices(
    {
        STATIC_UINT8: Price(1, 4),
        SAMPLE_UINT8: Price(1, 4, value=40),
        ROW_UINT8: Price(1, 4, value=20, result=4, row=550),
        STATIC_INT16: Price(1.7, 4.5, value=4),
        FLOAT32: Price(3.2, 5, value=8),
    },
    unrounded=8,
)
# On AVX2, where its integer kernels gain least. Each float step there is a pass over memory.
ONNX_RUNTIME = Prices(
    {
        STATIC_UINT8: Price(1, 8),
        TENSOR_UINT8: Price(1, 8, value=10),
        SAMPLE_UINT8: Price(3, 100, value=100),
        ROW_UINT8: Price(1, 8, value=40, result=50),
        STATIC_INT16: Price(2.5, 30, value=100),
        FLOAT32: Price(1.9, 12),
    },
    unrounded=120,
    conversion=70,
)


def run_cost(nodes: Iterable[Node], input: Format, sizes: Sizes) -> float:
    """Of running some nodes once, roughly, with every layer in one format."""
    computed = [node for node in nodes if node.inputs and is_float32(node)]
    values = sum(count(node.tensor.size, sizes) for node in computed)
    macs = sum(node_macs(node, sizes) for node in computed)
    return max(macs * OWN.formats[input].product + _VALUE * values + _KERNEL * len(computed), 1.0)


def compile_cost(function: Function) -> float:
    return _COMPILE * sum(bool(node.inputs) for node, _ in nested_nodes(function))
