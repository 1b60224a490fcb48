"""Realize: turn a graph with simulated quantization into integer operators."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import (
    ITEM,
    Array,
    Function,
    IRModule,
    Node,
    const,
    inherit,
    map_functions,
    require_module,
)
from relayq.ir.function import FALLBACK
from relayq.ops import qnn
from relayq.ops.formats import Scale
from relayq.ops.simulation import simulated_dequantize
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.attributes import BOUNDS, INNER_SUMS, OPTIONS
from relayq.passes.quantization.config import QConfig, current_qconfig
from relayq.passes.quantization.layers import choice_name
from relayq.passes.quantization.pixels import with_integer_prefixes
from relayq.passes.quantization.preparations import preparations_of
from relayq.passes.quantization.realization.accumulators import float_layer, round_to_fit
from relayq.passes.quantization.realization.attention import with_coarse_attention
from relayq.passes.quantization.realization.fallback import fallback
from relayq.passes.quantization.realization.fixed_point import requantize
from relayq.passes.quantization.realization.inner_names import InnerNames, named
from relayq.passes.quantization.realization.integer_forms import realize_rule
from relayq.passes.quantization.realization.integer_steps import with_integer_steps
from relayq.passes.quantization.realization.sharing import sharing_weights, with_shared_weights
from relayq.passes.quantization.realization.values import (
    UNLIMITED,
    Codes,
    Rows,
    Sum,
    Term,
    Value,
    Wide,
)
from relayq.passes.quantization.scales import QParams, wide_qparams
from relayq.passes.quantization.traits import is_pointwise, variable_inputs

_LARGEST_INT16 = 2**15 - 1


class Realize:
    """Rewrite what is annotated to integer operators. Any mix of integer and float will do."""

    def __init__(self, **options: Any) -> None:
        self.config = current_qconfig().updated(**options)

    def __call__(self, mod: IRModule) -> IRModule:
        mod = require_module(mod)
        realization = Realization(mod.main, self.config)
        inner = {INNER_SUMS: realization.inner_sums} if realization.inner_sums else {}
        attrs = {key: value for key, value in mod.attrs.items() if key != OPTIONS} | inner
        main = realization.function
        if any(each.is_folded for each in preparations_of(mod).values()):
            main = with_integer_prefixes(main)
        if self.config.for_microcontroller:
            main = with_integer_steps(main)
        result = with_coarse_attention(IRModule({**mod.functions, "main": main}, attrs))
        if FALLBACK in attrs:  # it was realized before
            result = result.with_attrs(**{FALLBACK: attrs[FALLBACK]})
        elif BOUNDS in attrs and realization.quantizer_scales:
            result = result.with_attrs(
                **{FALLBACK: fallback(mod.main, realization.quantizer_scales)}
            )
        return with_shared_weights(result)

    def __repr__(self) -> str:
        return "Realize()"


class _Curve(NamedTuple):
    """A tensor that is a function of one tensor's codes, with its value at each of them."""

    codes: Node
    values: Array


class Realization:
    """One function in integer form.

    Inputs first, each node gets a `Value`. Sums stay pending until a reader asks for codes or
    for floats, so that bias, residual, clamp and rescale become one `qnn.requantize`.
    """

    def __init__(self, annotated: Function, config: QConfig) -> None:
        self.config = config
        # The scales at which each annotated layer's weights were rounded in the end.
        self.weight_scales: dict[Node, Array] = {}
        self._sharing = sharing_weights(annotated)
        self._bodies: list[Realization] = []
        self.inner_sums: list[tuple[str, str]] = []
        self._readers, self._uses = annotated.readers, annotated.uses()
        self._values: dict[Node, Value] = {param: param for param in annotated.params}
        self._floats: dict[Node, Node] = {}
        self._curves: dict[Node, _Curve] = {}
        self._built = set(annotated.params)
        with np.errstate(all="ignore"):
            for node in annotated.nodes[len(annotated.params) :]:
                self._visit(node)
            self.function = annotated.with_outputs(list(map(self._output, annotated.outputs)))

    @property
    def quantizer_scales(self) -> dict[Node, Array]:
        """`weight_scales` by the weights' quantizer, for the layers of bodies too."""
        own = {layer.inputs[1]: scale for layer, scale in self.weight_scales.items()}
        return own | {
            x: scale for body in self._bodies for x, scale in body.quantizer_scales.items()
        }

    def _output(self, node: Node) -> Node:
        """For a microcontroller, a function of codes is looked up in a table of int16."""
        curve, is_float = self._curves.get(node), isinstance(self._values[node], Node)
        if not (
            self.config.for_microcontroller
            and curve
            and is_float
            and np.isfinite(curve.values).all()
        ):
            return self.as_float(node)
        qparams = wide_qparams(
            (curve.values.min(), curve.values.max()), _LARGEST_INT16, self.config
        )
        indices = ops.cast(curve.codes, dtype="int32")
        codes = ops.take(const(qparams.encode(curve.values)), indices, axis=0)
        return self._adopt(qnn.dequantize(codes, const(qparams.scale, "float32")), node)

    def _visit(self, node: Node) -> None:
        value = self._realized(node)
        if isinstance(value, Codes):
            value = Codes(self._adopt(value.node, node), value.qparams)
            steps = np.arange(256, dtype=np.float32) - value.qparams.zero_point
            self._curves[node] = _Curve(value.node, steps * np.float32(value.qparams.scale))
        elif node.op is not simulated_dequantize and (curve := self._curve(node)):
            self._curves[node] = curve
        self._values[node] = self._adopt(value, node) if isinstance(value, Node) else value
        if isinstance(value, Sum) and self._uses[node] > 1:  # it must be computed only once
            self._values[node] = self.as_float(node)

    def _realized(self, node: Node) -> Value:
        if qparams := fake_quant.qparams_of(node):
            return self.as_codes(node.inputs[0], qparams)
        if qparams := fake_quant.static_qparams_of(node):
            return Wide(self._adopt(self._quantized(node.inputs[0], qparams), node), qparams)
        if fake_quant.run_time_scale_of(node) in (Scale.ROW, Scale.TENSOR):
            scale, zero_point = map(self.as_float, node.inputs[1:])
            codes = (scale if scale.op is ITEM else scale.inputs[0]).inputs[0][0]
            if scale.op is ops.transpose:
                codes = ops.transpose(codes, **scale.attrs)
            elif scale.op is ops.reshape:
                codes = ops.reshape(codes, shape=node.shape)
            return Rows(self._adopt(codes, node), scale, zero_point)
        if node.op is simulated_dequantize:
            return self.as_float(node.inputs[0])
        inputs = [self._values[operand] for operand in node.inputs]
        has_weights = any(map(fake_quant.weights_of, node.inputs))
        rule = realize_rule.find(node.op)
        if rule and (has_weights or not all(isinstance(value, Node) for value in inputs)):
            value = rule(node, inputs, self)
            if value is not None:
                return value
        node = node.with_inputs([self.as_float(operand) for operand in node.inputs])
        return map_functions(node, self._body)

    def _body(self, body: Function) -> Function:
        self._bodies.append(Realization(body, self.config))
        return self._bodies[-1].function

    def _curve(self, node: Node) -> _Curve | None:
        curves = [self._curves.get(operand) for operand in variable_inputs(node)]
        if not (curves and curves[0] and is_pointwise(node)):
            return None
        if any(curve is None or curve.codes is not curves[0].codes for curve in curves):
            return None
        operands = [x.value.ravel() if x.is_const else self._curves[x].values for x in node.inputs]
        values = np.asarray(node.op.evaluate(*operands, **node.attrs), node.dtype)
        return _Curve(curves[0].codes, values)

    def next_qparams(self, node: Node) -> QParams | None:
        readers = self._readers[node]
        return fake_quant.qparams_of(readers[0]) if len(readers) == self._uses[node] == 1 else None

    def as_codes(self, node: Node, qparams: QParams) -> Codes:
        value = self._values[node]
        if isinstance(value, Codes):
            if value.qparams == qparams:
                return value
            value = Sum(terms=(Term.of(value),))
        if isinstance(value, Sum) and (
            value.accumulator is None or isinstance(value.accumulator.data, Codes)
        ):
            layer = value.accumulator and choice_name(value.accumulator.layer)
            codes, rounded = requantize(value, qparams, self.config, layer in self._sharing)
            names = InnerNames.of(node, value, self._values)
            codes = codes.with_inputs([names.on_layer(codes.inputs[0]), *codes.inputs[1:]])
            if names.whole and node.name and value.gain is None:
                self.inner_sums.append((names.whole, node.name))
            if value.accumulator and rounded:
                self.weight_scales[value.accumulator.layer] = rounded.scale
        elif (curve := self._curves.get(node)) and not self.config.for_onnx:  # a Gather is slow
            codes = qnn.lookup(curve.codes, const(qparams.encode(curve.values)))
        else:
            codes = self._quantized(node, qparams)
        return Codes(self._adopt(codes, node), qparams)

    def _quantized(self, node: Node, qparams: QParams) -> Node:
        scale = const(qparams.scale, "float32")
        zero_point = const(qparams.zero_point, qparams.dtype)
        return qnn.quantize(self.as_float(node), scale, zero_point, bounds=qparams.bounds)

    def as_float(self, node: Node) -> Node:
        value = self._values[node]
        if isinstance(value, Node):
            return value
        if node not in self._floats:
            if isinstance(value, Rows):
                zero_point = ops.cast(value.zero_point, dtype="int32")
                centred = ops.cast(value.codes, dtype="int32") - zero_point
                result = qnn.dequantize(centred, value.scale)
            elif isinstance(value, Wide):
                result = qnn.dequantize(value.node, const(value.qparams.scale, "float32"))
            else:
                total = value if isinstance(value, Sum) else Sum(terms=(Term.of(value),))
                result = self._dequantized(total, InnerNames.of(node, total, self._values))
            self._floats[node] = self._adopt(result, node)
        return self._floats[node]

    def _dequantized(self, total: Sum, names: InnerNames) -> Node:
        parts = [
            qnn.dequantize(term.node, const(term.scale, "float32"), zero_point=term.zero_point)
            for term in total.terms
        ]
        if layer := total.accumulator:
            rounded = round_to_fit(layer, layer.weights.scale, self.config)
            self.weight_scales[layer.layer] = rounded.scale
            parts.insert(0, names.on_layer(float_layer(layer, rounded, total.offset)))
        elif total.offset.any():
            parts.append(const(total.offset, "float32"))
        result = named(functools.reduce(ops.add, parts), names.whole)
        if total.limits == UNLIMITED:
            return result
        low, high = total.limits
        return (
            ops.relu(result)
            if (low, high) == (0, np.inf)
            else ops.clip(result, a_min=low, a_max=high)
        )

    def _adopt(self, result: Node, source: Node) -> Node:
        """New nodes answer to the names of the tensor and the operation that they stand for."""
        return inherit(result, source, self._built)
