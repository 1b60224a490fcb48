"""Where a quantized graph can be set beside its float one, and the nodes that show both."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node, Role, TensorType, const, walk
from relayq.ops import qnn
from relayq.ops.formats import PRECISIONS, code_range
from relayq.ops.simulation import bias_correction, simulated_quantize
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.layers import bodies, find_layers, nested_nodes
from relayq.passes.quantization.scales import QParams
from relayq.passes.quantization.traits import is_float32

# The scale and zero point of each integer tensor. None is a value found at run time.
Encodings = Mapping[Node, tuple[Array | None, int | None]]


class Probe(NamedTuple):
    """One tensor in three versions. `expected` and `own` read the float graph's inputs."""

    expected: Node
    own: Node  # from exact inputs
    accumulated: Node  # as the quantized model computes it
    layers: tuple[str, ...]  # those that lie between the exact inputs and the tensor


class Rounding(NamedTuple):
    """Exact values, and the parameters with which they are rounded."""

    values: Node  # the float layer's input or, where that is rescaled first, the result
    qparams: QParams


class Pairing:
    """A float function and its quantized form. Tensors that share a name stand for equal values."""

    def __init__(self, reference: Function, quantized: Function, encodings: Encodings) -> None:
        self._quantized = quantized
        self._encodings = {
            node: (scale, zero_point)
            for node, (scale, zero_point) in encodings.items()
            if scale is not None and zero_point is not None
        }
        self._bounds = _code_bounds(quantized)
        self._counterparts = self._find_counterparts(reference)
        self._exact = dict(zip(quantized.params, reference.params, strict=True))
        self._exact |= {x: self._encoded(x) for x in self._counterparts if x.dtype != "int32"}
        self._alone: dict[Node, Node] = {}
        for node in quantized.nodes:
            operands = [self._exact.get(x, self._alone[x]) for x in node.inputs]
            self._alone[node] = node.with_inputs(operands)
        self._nearest = self._find_nearest_counterparts()
        self._layers_at = _layers_by_last_node(quantized)
        self._sites = {name: node for node, names in self._layers_at.items() for name in names}
        self._float_inputs, self._inputs = _layer_inputs(reference), _layer_inputs(quantized)
        self._probes: dict[Node, Probe] = {}

    def probe(self, layer: str) -> Probe | None:
        """At the layer's result or, if that has no float counterpart, at the next that has."""
        end = self._nearest.get(self._sites[layer])
        if end is None:
            return None
        if end not in self._probes:
            span = [*walk(end.inputs, self._exact), end]
            layers = tuple(name for node in span for name in self._layers_at.get(node, ()))
            own, accumulated = (self._unrounded(end, form) for form in (self._alone[end], end))
            self._probes[end] = Probe(self._counterparts[end], own, accumulated, layers)
        return self._probes[end]

    def float_input(self, layer: str) -> Node | None:
        return self._float_inputs.get(layer)

    def rounding(self, layer: str) -> Rounding | None:
        """How a layer's input is rounded, if its scale is static."""
        data, wanted = self._inputs.get(layer), self._float_inputs.get(layer)
        qparams = None if data is None else self._qparams(data)
        if data is None or wanted is None or qparams is None:
            return None
        if self._stands_for(data, wanted):
            return Rounding(wanted, qparams)
        if data.op not in (qnn.quantize, simulated_quantize):
            return None
        rescaled = data.inputs[0]
        return Rounding(self._exact.get(rescaled, self._alone[rescaled]), qparams)

    def real(self, node: Node, form: Node | None = None) -> Node:
        """The values that a tensor's integers stand for; `form` computes it another way."""
        form = node if form is None else form
        if node not in self._encodings or node.dtype.startswith("float"):
            return form
        scale, zero_point = self._encodings[node]
        return qnn.dequantize(form, const(scale, "float32"), zero_point=zero_point)

    def _qparams(self, node: Node) -> QParams | None:
        if node.dtype not in PRECISIONS or node not in self._encodings:
            return fake_quant.qparams_of(node)
        scale, zero_point = self._encodings[node]
        if scale.size != 1:
            return None
        return QParams(scale.item(), zero_point, self._bounds[node], node.dtype)

    def _stands_for(self, node: Node, wanted: Node) -> bool:
        """Follow roundings, and moves that the two graphs share, back to a tensor with a name."""
        while node not in self._counterparts:
            if node.op is wanted.op and node.op.quantization is Role.SAME_SCALE:
                wanted = wanted.inputs[0]
            elif node.op not in (qnn.quantize, simulated_quantize):
                return False
            node = node.inputs[0]
        return self._counterparts[node] is wanted

    def _find_counterparts(self, reference: Function) -> dict[Node, Node]:
        named = {node.name: node for node in reversed(reference.nodes)}
        outputs = dict(zip(self._quantized.outputs, reference.outputs, strict=True))
        counterparts = {}
        for node in self._quantized.nodes:
            counterpart = named.get(node.name) if node.name else outputs.get(node)
            if counterpart is None or node.is_const or not isinstance(node.type, TensorType):
                continue
            if not is_float32(counterpart) or counterpart.shape != node.shape:
                continue
            unfinished = any(_adds_bias(x, node) for x in self._quantized.readers[node])
            coded = node.dtype in (*PRECISIONS, "int32") and node in self._encodings
            if (is_float32(node) or coded) and not unfinished:
                counterparts[node] = counterpart
        return counterparts

    def _find_nearest_counterparts(self) -> dict[Node, Node]:
        nearest: dict[Node, Node] = {}
        for node in reversed(self._quantized.nodes):
            later = [nearest[x] for x in self._quantized.readers[node] if x in nearest]
            if node in self._counterparts or later:
                nearest[node] = node if node in self._counterparts else later[0]
        return nearest

    def _encoded(self, node: Node) -> Node:
        if node.dtype not in PRECISIONS:
            return self._counterparts[node]
        scale, zero_point = self._encodings[node]
        operands = (
            self._counterparts[node],
            const(scale, "float32"),
            const(zero_point, node.dtype),
        )
        return qnn.quantize(*operands, bounds=self._bounds[node])

    def _unrounded(self, node: Node, form: Node) -> Node:
        """A rescale's rounding and clipping are charged to the layers that read its codes."""
        if node.op is not qnn.requantize or not all(x.is_const for x in node.inputs[1::2]):
            return self.real(node, form)
        *operands, shift = form.inputs
        step = node.attrs["out_scale"] / np.exp2(shift.value.astype(np.float64))
        terms = []
        for x, factor, zero_point in zip(
            operands[::2], operands[1::2], node.attrs["zero_points"], strict=True
        ):
            times = factor.value.astype(np.float64)
            times = np.exp2(times) if node.attrs["method"] == "shift" else times
            terms.append(qnn.dequantize(x, const(times * step, "float32"), zero_point=zero_point))
        total, counterpart = functools.reduce(ops.add, terms), self._counterparts[node]
        clamps = []
        while counterpart.op.quantization is Role.CLAMP:
            clamps.append(counterpart)
            counterpart = counterpart.inputs[0]
        for clamp in reversed(clamps):
            total = clamp.op(total, **clamp.attrs)
        return total


def _adds_bias(reader: Node, node: Node) -> bool:
    """A layer is measured with its bias, which may hold a correction of its error."""
    is_product = node.op.quantization in (Role.LAYER, Role.PRODUCT)
    is_bias = is_product and reader.op is ops.add and reader.inputs[1].is_const
    return is_bias or reader.op is bias_correction


def _code_bounds(function: Function) -> dict[Node, tuple[int, int]]:
    """The least and the greatest code that each tensor of codes can hold."""
    bounds: dict[Node, tuple[int, int]] = {}
    for node in function.nodes:
        if not isinstance(node.type, TensorType) or node.dtype not in PRECISIONS:
            continue
        moved = [bounds[x] for x in node.inputs if x in bounds]
        if node.op is qnn.lookup and (table := node.inputs[1]).is_const:
            bounds[node] = int(table.value.min()), int(table.value.max())
        elif moved and node.op.quantization in (Role.SAME_SCALE, Role.JOIN):
            bounds[node] = min(low for low, _ in moved), max(high for _, high in moved)
        else:
            bounds[node] = node.attrs.get("bounds", code_range(node.dtype))
    return bounds


def _layers_by_last_node(function: Function) -> dict[Node, list[str]]:
    """A branch or a loop stands for the layers inside it."""
    holders = {
        inner: node
        for node in function.nodes
        for body in bodies(node)
        for inner, _ in nested_nodes(body)
    }
    found: dict[Node, list[str]] = {}
    for layer in find_layers(function):
        found.setdefault(holders.get(layer.nodes[-1], layer.nodes[-1]), []).append(layer.name)
    return found


def _layer_inputs(function: Function) -> dict[str, Node]:
    return {
        layer.name: data
        for layer in find_layers(function)
        if layer.function is function and not (data := layer.nodes[0].inputs[0]).is_const
    }
