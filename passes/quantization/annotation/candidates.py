"""The recipe that the options and the graph give, before any data is seen."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.ir import Function, Node
from relayq.ops import qnn
from relayq.ops.convolution import is_1x1
from relayq.ops.formats import (
    FLOAT32,
    ROW_UINT8,
    SAMPLE_UINT8,
    STATIC_INT16,
    STATIC_UINT8,
    TENSOR_UINT8,
    Format,
)
from relayq.passes.quantization.annotation.annotate_rules import annotate_rule, is_table, rule_for
from relayq.passes.quantization.annotation.regions import Regions
from relayq.passes.quantization.annotation.selection import fixed_precisions, skipped_nodes
from relayq.passes.quantization.attributes import NO_WEIGHTS
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import Layer, choice_name, find_layers, nested_nodes
from relayq.passes.quantization.realization.integer_steps import has_integer_steps
from relayq.passes.quantization.recipe import Choice, Recipe

_UNBOUND = f"{NO_WEIGHTS} If one is its weights, pass them in params, or run BindParams first."
_NESTED = "It is inside a branch or a loop, where calibration sees no values."


class Candidates:
    """The formats that each layer and table may have, from the coarsest to the most precise.

    The first is the default: the search moves a layer only to later ones.
    """

    def __init__(self, function: Function, config: QConfig) -> None:
        self._function, self._config = function, config
        self._skipped = skipped_nodes(function, config)
        self._fixed = fixed_precisions(function, config)
        is_free = config.calibrate_mode == "auto" and not (
            config.power2_weights or config.power2_activations
        )
        self.allows_wide = not config.for_onnx and (
            config.adaptive or (config.is_integral and is_free and has_integer_steps(function))
        )
        self.formats: dict[str, tuple[Format, ...]] = {}
        self._reasons: dict[str, str] = {}
        self._layers = find_layers(function)
        for layer in self._layers:
            self.formats[layer.name], self._reasons[layer.name] = self._of_layer(layer)
        for node, _ in nested_nodes(function):
            if is_table(node):
                self.formats[choice_name(node)], self._reasons[choice_name(node)] = self._of_table(
                    node
                )

    def first_recipe(self) -> Recipe:
        """The coarsest formats. A dense layer whose input is float anyway takes run-time scales."""
        lowest = {name: formats[0] for name, formats in self.formats.items()}
        own = [layer for layer in self._layers if layer.function is self._function]
        formats = {x: lowest[layer.name] for layer in own for x in layer.nodes}
        free = {x: each for layer in own if (each := self.dynamic(layer.name)) for x in layer.nodes}
        integer = {node: each for node, each in formats.items() if each.is_integer}

        def has_rule(node: Node) -> bool:
            return rule_for(node, integer, self._skipped) is not None

        regions = Regions(self._function, integer, (), has_rule, self._config, free)
        lowest |= {choice_name(x): each for x, each in regions.formats.items() if each.is_dynamic}
        choices = {name: Choice(each, self._reasons[name]) for name, each in lowest.items()}
        return Recipe(choices, self._config).with_int4(
            choices if self._config.packs_weights else ()
        )

    def dynamic(self, name: str) -> Format | None:
        """The cheapest of a layer's formats with run-time scales."""
        return next((each for each in self.formats[name] if each.is_dynamic), None)

    def _of_layer(self, layer: Layer) -> tuple[tuple[Format, ...], str]:
        config, node = self._config, layer.nodes[-1]
        precision, why = self._fixed.get(node, (None, ""))
        reasons = [self._skipped.get(x) for x in layer.nodes]
        if reason := next(filter(None, reasons), None):
            return (FLOAT32,), reason
        if node.op is ops.attention:
            is_wide = (config.adaptive and not config.for_onnx) or precision == "int16"
            return (STATIC_INT16 if is_wide else FLOAT32,), NO_WEIGHTS
        if reason := next(filter(None, (_obstacle(x, layer) for x in reversed(layer.nodes))), None):
            return (FLOAT32,), reason
        if config.for_onnx and precision is None and node.op not in (ops.conv, ops.dense):
            return (FLOAT32,), f"Other runtimes have no integer kernel for {layer.kind}."
        is_nested, is_plain = layer.function is not self._function, node.op in qnn.FORMS
        dynamic = run_time_formats(layer.nodes[0], config) if config.allows_rows else []
        bytes_ = [*[STATIC_UINT8] * (not is_nested), *dynamic]
        wide = [STATIC_INT16] * (is_plain and not is_nested)
        if precision == "int16" or (precision is None and config.nbit_input == 16):
            lacking = _NESTED if is_nested else f"There is no int16 form of {layer.kind}."
            formats, why = wide, why if wide else lacking
        else:
            formats = bytes_ + wide * (self.allows_wide and precision is None)
            why = why if formats else _NESTED
        is_bound = formats and (precision or config.is_integral)
        return (*formats, *[FLOAT32] * (not is_bound)), why

    def _of_table(self, node: Node) -> tuple[tuple[Format, ...], str]:
        precision, why = self._fixed.get(node, (None, ""))
        if node in self._skipped or precision == "int16":
            return (FLOAT32,), self._skipped.get(node, why)
        return (ROW_UINT8, *[FLOAT32] * (precision is None)), why


def run_time_formats(layer: Node, config: QConfig) -> list[Format]:
    """A row's zero point can be taken out of the sums only where no window spans two rows."""
    if config.for_onnx:  # ConvInteger is slower than float
        return [TENSOR_UINT8, ROW_UINT8] if layer.op is ops.dense else []
    if layer.op is ops.dense or (layer.op is ops.conv and is_1x1(layer)):
        return [ROW_UINT8]
    return [SAMPLE_UINT8] if layer.op in qnn.FORMS else []


def _obstacle(node: Node, layer: Layer) -> str | None:
    """Why a node cannot be integer, whatever the data."""
    data, *others = node.inputs
    if "weight_scale" in node.attrs:
        return "It is integer already."
    if data.dtype != "float32":
        return f"It computes in {data.dtype}, and only float32 layers are quantized."
    if not any(operand.is_const for operand in node.inputs[:2]):
        is_unbound = node.op in qnn.FORMS and others[0] in layer.function.params
        return _UNBOUND if is_unbound else NO_WEIGHTS
    known = node.op in qnn.FORMS or node.op in annotate_rule
    if not (known and others and others[0].is_const):
        return f"There is no integer form of {layer.kind} with these operands."
    if not others[0].value.size:
        return "It has no weights."
    return None if np.isfinite(others[0].value).all() else "Its weights hold NaN or infinity."
