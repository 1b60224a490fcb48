"""Annotate: decide what is integer, and mark each place where a value is rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, Role, map_functions, require_module, transform
from relayq.ops import qnn
from relayq.ops.simulation import simulated_dequantize, simulated_quantize
from relayq.passes.quantization import markers, scales
from relayq.passes.quantization.annotation.needs import (
    AnnotateRule,
    Need,
    Site,
    annotate_rule,
    elementwise,
)
from relayq.passes.quantization.annotation.regions import Regions
from relayq.passes.quantization.annotation.selection import skipped_nodes
from relayq.passes.quantization.attributes import NO_WEIGHTS, REASONS
from relayq.passes.quantization.config import QConfig, current_qconfig
from relayq.passes.quantization.layers import Layer, bodies, find_layers, is_layer, name_layers
from relayq.passes.quantization.traits import TAKE_ROWS, is_elementwise, is_float32

_UNBOUND = f"{NO_WEIGHTS} If one is its weights, pass them in params, or run BindParams first."


class Annotate:
    """Insert `simulated_quantize` nodes. They hold the global scale until `Calibrate` has run."""

    def __init__(self, **options: Any) -> None:
        self.config = current_qconfig().updated(**options)

    def __call__(self, mod: IRModule) -> IRModule:
        mod = name_layers(require_float(mod))
        plan = Plan(mod.main, self.config, Choices(skipped_nodes(mod.main, self.config)))
        return plan.annotated(mod)

    def __repr__(self) -> str:
        return "Annotate()"


def require_float(mod: IRModule) -> IRModule:
    mod = require_module(mod)
    if any(node.op is simulated_quantize for node in mod.main.nodes) or REASONS in mod.attrs:
        raise Error("the module is annotated or quantized already: start from the float one")
    return mod


@dataclass(frozen=True)
class Choices:
    """Departures from the rules, by node of the float graph. Options and measurements make them."""

    skipped: dict[Node, str] = field(default_factory=dict)  # these run in float, for this reason
    # Tensors that are not kept as codes: a layer that reads one rounds a copy of its own.
    unrounded: set[Node] = field(default_factory=set)
    by_rows: set[Node] = field(default_factory=set)  # layers that need run-time scales

    def __or__(self, other: Choices) -> Choices:
        """A node that is skipped already keeps its reason."""
        skipped = other.skipped | self.skipped
        return Choices(skipped, self.unrounded | other.unrounded, self.by_rows | other.by_rows)


class Plan:
    """The form in which each node of a float function reads each input.

    Calibration sees nothing of a `nested` function, so its layers can have only run-time scales.
    """

    def __init__(
        self, function: Function, config: QConfig, choices: Choices, nested: bool = False
    ) -> None:
        self.function, self.config, self.skipped = function, config, choices.skipped
        self._bodies = {
            body: Plan(body, config, choices, nested=True)
            for node in function.nodes
            for body in bodies(node)
        }
        self.reasons: dict[str, str] = {
            k: v for plan in self._bodies.values() for k, v in plan.reasons.items()
        }
        self.layers: set[Node] = set()
        for layer in find_layers(function):
            if layer.function is not function:
                continue
            if reason := self._float_reason(layer, nested):
                self.reasons[layer.name] = reason
            else:
                self.layers.update(layer.nodes)
        self.regions = Regions(
            function,
            self.layers,
            choices.unrounded,
            lambda node: self._rule(node) is not None,
            {node for node in self.layers if node.op in TAKE_ROWS} if nested else choices.by_rows,
            config.allows_rows,
        )
        self._needs: dict[Node, list[Need]] = {}
        self.stored: set[Node] = set()  # tensors that exist only as codes
        self.rounded: set[Node] = set()  # tensors with a static scale, stored or not
        self._sweep()

    def _float_reason(self, layer: Layer, nested: bool) -> str | None:
        reasons = [self.skipped.get(node) for node in layer.nodes]
        reasons += [_obstacle(node, layer) for node in reversed(layer.nodes)]
        if nested and not (self.config.allows_rows and layer.nodes[0].op in TAKE_ROWS):
            reasons.append("It is inside a branch or a loop, where calibration sees no values.")
        return next(filter(None, reasons), None)

    def _rule(self, node: Node) -> AnnotateRule | None:
        if node in self.skipped or (is_layer(node) and node not in self.layers):
            return None
        return annotate_rule.find(node.op) or (elementwise if is_elementwise(node) else None)

    def _sweep(self) -> None:
        """Readers first: a tensor's form follows from what all its readers need."""
        config, function = self.config, self.function
        # Float epilogues cost a network nothing once it has float steps between its layers.
        integer_only = config.strictly_integer or not (config.adaptive or self.regions.is_mixed)
        asked: dict[Node, set[Need]] = {node: set() for node in function.nodes}
        for output in function.outputs:
            asked[output].add(Need.FLOAT)
        for node in reversed(function.nodes):
            rounded = self._settle(node, asked[node])
            rule = self._rule(node)
            site = Site(function, self.regions, self.layers, integer_only, rounded)
            needs = list(rule(node, site)) if rule else []
            self._needs[node] = needs + [Need.FLOAT] * (len(node.inputs) - len(needs))
            for operand, need in zip(node.inputs, self._needs[node], strict=True):
                asked[operand].add(need)

    def _settle(self, node: Node, needs: set[Need]) -> bool:
        """Decide whether a tensor has codes. True if it is not needed in any other form."""
        integer = node in self.regions.integer
        fused = integer and needs == {Need.FUSED}
        must_exist = fused and (node.op.quantization is Role.JOIN or self._forks(node))
        if is_float32(node) and (Need.CODES in needs or must_exist):
            self.rounded.add(node)
            if integer and not needs & {Need.FLOAT, Need.ROWS, Need.SAMPLES}:
                self.stored.add(node)
        return fused or node in self.stored

    def _forks(self, node: Node) -> bool:
        """Whether several kernels read the node; `x * sigmoid(x)` is one."""
        sources, readers = self.regions.table_source, self.function.readers[node]
        source = sources.get(node, node)
        return len(readers) > 1 and any(sources.get(reader) is not source for reader in readers)

    def annotated(self, mod: IRModule) -> IRModule:
        """The module with its markers, and with the reason for each layer that has none."""
        return mod.with_main(self._marked()).with_attrs(**{REASONS: tuple(self.reasons.items())})

    def _marked(self) -> Function:
        marked: dict[tuple[Node, Need], Node] = {}

        def read(reader: Node, old: Node, new: Node, need: Need) -> Node:
            if need in (Need.EITHER, Need.FUSED):
                need = Need.CODES if old in self.stored else Need.FLOAT
            if need is Need.FLOAT:
                fenced = reader in self.skipped and not is_layer(reader) and is_float32(old)
                return simulated_dequantize(new) if fenced else new
            if (old, need) not in marked or need is Need.WEIGHT:  # a layer widens its own scales
                marked[old, need] = self._mark(new, need)
            return marked[old, need]

        def visit(node: Node, inputs: Sequence[Node]) -> Node:
            operands = zip(node.inputs, inputs, self._needs[node], strict=True)
            node = node.with_inputs([read(node, *operand) for operand in operands])
            return map_functions(node, lambda body: self._bodies[body]._marked())

        return transform(self.function, visit)

    def _mark(self, x: Node, need: Need) -> Node:
        config = self.config
        if need is Need.CODES:
            return markers.mark_activation(x, scales.global_grid(config))
        if need is Need.ROWS:
            return markers.mark_rows(x)
        if need is Need.SAMPLES:
            return markers.mark_samples(x)
        scale = scales.weight_scales(x.value, config, config.per_channel or need is Need.TABLE)
        return markers.mark_weights(x, scale, scales.weight_limit(config))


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
