"""Realization, for a graph that ONNX's conversions annotate."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node, const, map_functions
from relayq.ops import qnn
from relayq.ops.blocks import Blocks, blocks_of
from relayq.ops.bounds import INT32_MAX, accumulator_bounds
from relayq.ops.formats import code_range
from relayq.ops.int4 import Groups, packed
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.imported import operators
from relayq.passes.quantization.imported.constants import Stored
from relayq.passes.quantization.imported.four_bits import exact_codes
from relayq.passes.quantization.imported.integer_layers import fits_eight_bits, integer_layer
from relayq.passes.quantization.imported.operators import dequantize_linear, quantize_linear
from relayq.passes.quantization.layers import bodies, channel_shape, choice_name, is_layer
from relayq.passes.quantization.realization.given_rescale import nearest_codes, rescale
from relayq.passes.quantization.realization.realize import Realization
from relayq.passes.quantization.realization.values import UNLIMITED, Codes, Sum, Term, Value, Wide
from relayq.passes.quantization.scales import QParams
from relayq.passes.simplification.rounding import decisive_nodes

_MOVES = (ops.reshape, ops.transpose, ops.strided_slice, ops.broadcast_to, ops.take, ops.max_pool)


class GivenScales(Realization):
    """One function in integer form, with codes wherever its file has them.

    Weights are rounded already, so a layer is a plain term of a sum. `reasons` collects why the
    other layers stay float.
    """

    def __init__(
        self,
        function: Function,
        stored: Mapping[Node, Stored],
        reasons: dict[str, str],
        ties_to_even: bool,
    ) -> None:
        self._stored, self._reasons, self._ties_to_even = stored, reasons, ties_to_even
        self._decisive = decisive_nodes(function)
        # The uint8 form of each int8 tensor that has one without being converted.
        self._unsigned: dict[Node, Node] = {}
        super().__init__(function, QConfig())

    def _realized(self, node: Node) -> Value:
        if node.op in (quantize_linear, dequantize_linear):
            return self._converted(node)
        if node.op in (ops.dense, ops.conv) and (blocks := blocks_of(node.inputs[1])):
            return self._four_bit_layer(node, blocks)
        if is_layer(node) and "weight_scale" not in node.attrs:
            return self._best_layer(node, self._stored.get(node.inputs[1]))
        if bodies(node):
            return map_functions(
                self._in_float(node),
                lambda body: (
                    GivenScales(body, self._stored, self._reasons, self._ties_to_even).function
                ),
            )
        if node.op is ops.take and (rows := self._rows_of_table(node)):
            return rows
        if node.op is ops.pad and not self._border_has_a_code(node):
            return self._in_float(node)
        if node.op in _MOVES and (codes := self._unsigned.get(node.inputs[0])):
            moved = node.with_inputs([codes, *map(self.as_float, node.inputs[1:])])
            return self._signed(node, self._adopt(moved.replace(name=None), node))
        return super()._realized(node)

    def _in_float(self, node: Node) -> Node:
        return node.with_inputs([self.as_float(operand) for operand in node.inputs])

    def _signed(self, node: Node, codes: Node) -> Node:
        self._unsigned[node] = codes
        return operators.signed(codes)

    def _converted(self, node: Node) -> Value:
        if wide := operators.wide_qparams_of(node):
            return self._converted_wide(node, wide)
        x, qparams = node.inputs[0], operators.qparams_of(node)
        if qparams is None:
            return operators.as_arithmetic(self._in_float(node))
        if node.op is dequantize_linear:
            return Codes(self._unsigned.get(x) or operators.unsigned(self.as_float(x)), qparams)
        codes = self.as_codes(x, qparams).node
        if codes.name is None and not isinstance(self._values[x], Codes):  # a QLinear result
            codes = self._adopt(codes.replace(name=node.name), node)
        return self._signed(node, codes) if node.dtype == "int8" else codes

    def _converted_wide(self, node: Node, qparams: QParams) -> Value:
        """A clip before the rounding bounds the codes, which may be what keeps sums in range."""
        x = node.inputs[0]
        if node.op is dequantize_linear:
            codes = self.as_float(x)
            bounds = codes.attrs["bounds"] if codes.op is qnn.quantize else qparams.bounds
            return Wide(codes, qparams._replace(bounds=bounds))
        if x.op is ops.clip:
            low, high = qparams.encode(x.op.evaluate(np.array(UNLIMITED), **x.attrs)).tolist()
            x, qparams = x.inputs[0], qparams._replace(bounds=(low, high))
        if x in self._decisive:
            return nearest_codes(self.as_float(x) / qparams.scale, qparams)
        return self._quantized(x, qparams)

    def next_qparams(self, node: Node) -> QParams | None:
        readers = self._readers[node]
        only = len(readers) == self._uses[node] == 1 and readers[0].op is quantize_linear
        return operators.qparams_of(readers[0]) if only else None

    def as_codes(self, node: Node, qparams: QParams) -> Codes:
        value = self._values[node]
        if isinstance(value, Codes) and value.qparams != qparams:
            value = Sum(terms=(Term.of(value),))
        if isinstance(value, Sum):
            return Codes(self._adopt(rescale(value, qparams, self._ties_to_even), node), qparams)
        if isinstance(value, Node) and node in self._decisive and node not in self._curves:
            return Codes(self._adopt(nearest_codes(value / qparams.scale, qparams), node), qparams)
        return super().as_codes(node, qparams)

    def _four_bit_layer(self, layer: Node, blocks: Blocks) -> Value:
        exact = exact_codes(blocks)
        if exact is None:
            self._reasons[choice_name(layer)] = "Its 4-bit blocks have unrelated scales."
            return self._in_float(layer)
        steps, qparams = exact
        stored = Stored(steps, np.broadcast_to(qparams.scale, steps.shape))
        return self._best_layer(layer, stored, qparams.groups if blocks.is_symmetric else None)

    def _best_layer(
        self, layer: Node, weights: Stored | None, groups: Groups | None = None
    ) -> Value:
        if obstacle := self._obstacle(layer, weights):
            self._reasons[choice_name(layer)] = obstacle
            return self._in_float(layer)
        assert weights is not None
        return self._layer(layer, weights, groups)

    def _obstacle(self, layer: Node, weights: Stored | None) -> str | None:
        """Why a layer cannot be integer and still give what the file says."""
        data = self._values[layer.inputs[0]]
        if weights is None and not any(operand.is_const for operand in layer.inputs[:2]):
            return "It multiplies two tensors that are both computed at run time."
        if weights is None:
            return "The file does not quantize its weights."
        if layer.op not in qnn.FORMS or not isinstance(data, Codes | Wide):
            return "The file does not give its input 8 bits or centred int16, with one fixed scale."
        if not fits_eight_bits(weights.steps):
            return "Its weights have more than 8 bits."
        if weights.scale_by_row() is None:
            return "The scale of its weights varies within an output channel."
        if not np.isfinite(weights.scale).all():
            return "The scale of its weights is NaN or infinity."
        reach = np.abs(_sum_bounds(weights, data)).max()
        return "Its sums could overflow 32 bits." if reach > INT32_MAX else None

    def _layer(self, layer: Node, weights: Stored, groups: Groups | None) -> Sum:
        data, scale = self._values[layer.inputs[0]], weights.scale_by_row()
        assert isinstance(data, Codes | Wide)
        assert scale is not None
        zero_point = data.qparams.zero_point
        sums = integer_layer(layer, data.node, zero_point, weights.steps, data.qparams.scale, scale)
        if groups:
            sums = sums.with_inputs([data.node, packed(weights.steps, groups)])
        low, high = _sum_bounds(weights, data)
        step = scale.astype(np.float64) * data.qparams.scale
        step = step.reshape(channel_shape(layer)) if scale.ndim else np.asarray(step)
        sums = self._adopt(sums, layer.replace(name=None))
        return Sum(terms=(Term(sums, 0, step, int(low.min()), int(high.max())),))

    def _rows_of_table(self, node: Node) -> Node | None:
        """An embedding table stays int8, and only the rows that are looked up are dequantized."""
        table = self._stored.get(node.inputs[0])
        scale = table.scale_by_row() if table else None
        if table is None or scale is None or node.attrs["axis"] != 0:
            return None
        low = int(table.steps.min())
        if not -255 <= low <= 0 or table.steps.max() - low > 255:
            return None
        indices = self.as_float(node.inputs[1])
        codes = ops.take(const(table.steps - low, "uint8"), indices, axis=0)
        if not scale.ndim:
            return qnn.dequantize(codes, const(scale), zero_point=-low)
        scales = const(scale.reshape(-1, *(1,) * (table.steps.ndim - 1)))
        return qnn.dequantize(codes, ops.take(scales, indices, axis=0), zero_point=-low)

    def _border_has_a_code(self, pad: Node) -> bool:
        """Whether padding the codes gives what padding the floats does."""
        data = self._values[pad.inputs[0]]
        same_later = isinstance(data, Codes) and self.next_qparams(pad) == data.qparams
        return same_later or pad.attrs["pad_value"] == 0


def _sum_bounds(weights: Stored, data: Codes | Wide) -> tuple[Array, Array]:
    low, high = data.qparams.bounds if isinstance(data, Wide) else code_range(data.qparams.dtype)
    # Padding is zero, whatever the bounds.
    return accumulator_bounds(weights.steps, data.qparams.zero_point, (min(low, 0), max(high, 0)))
