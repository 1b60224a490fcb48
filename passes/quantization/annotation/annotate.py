"""Annotate: mark each place where a recipe has a value rounded."""

from __future__ import annotations

from collections.abc import Container, Sequence

from relayq import ops
from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, Role, map_functions, require_module, transform
from relayq.ops.formats import Format
from relayq.ops.simulation import simulated_dequantize, simulated_quantize
from relayq.passes.quantization import fake_quant, scales, weights
from relayq.passes.quantization.annotation.annotate_rules import (
    AT_RUN_TIME,
    AnnotateContext,
    AnnotateRule,
    Need,
    rule_for,
)
from relayq.passes.quantization.annotation.regions import Regions
from relayq.passes.quantization.annotation.selection import skipped_nodes
from relayq.passes.quantization.attributes import RECIPE
from relayq.passes.quantization.layers import bodies, channel_axis, choice_name, is_layer
from relayq.passes.quantization.profiling.profile import tensor_keys
from relayq.passes.quantization.realization.softmax import has_integer_softmax
from relayq.passes.quantization.recipe import Recipe, with_choices
from relayq.passes.quantization.traits import is_float32

# A reader that needs one of these rounds a copy of its own, from floats.
_FROM_FLOATS = {Need.FLOAT, Need.INT16, *AT_RUN_TIME}


class Annotate:
    """Insert `simulated_quantize` nodes. They hold the global scale until `Calibrate` has run."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __call__(self, mod: IRModule) -> IRModule:
        annotated = Plan(require_float(mod).main, self.recipe).annotated()
        return with_choices(mod.with_main(annotated), self.recipe.layers)

    def __repr__(self) -> str:
        return "Annotate()"


def require_float(mod: IRModule) -> IRModule:
    mod = require_module(mod)
    if any(node.op is simulated_quantize for node in mod.main.nodes) or RECIPE in mod.attrs:
        raise Error("the module is annotated or quantized already: start from the float one")
    return mod


class Plan:
    """The form in which each node of a float function reads each input.

    `skipped` is given for the body of a branch or a loop.
    """

    def __init__(
        self, function: Function, recipe: Recipe, skipped: Container[Node] | None = None
    ) -> None:
        self.function, self.config = function, recipe.options
        is_body = skipped is not None
        skipped = skipped_nodes(function, self.config) if skipped is None else skipped
        self._bodies = {b: Plan(b, recipe, skipped) for x in function.nodes for b in bodies(x)}
        chosen = {
            node: recipe.layers[choice_name(node)].input
            for node in function.nodes
            if (is_layer(node) or node.op is ops.take) and choice_name(node) in recipe.layers
        }
        self._int4 = {node for node in chosen if recipe.layers[choice_name(node)].is_int4}
        self._given_int4 = recipe.given_int4
        self.skipped = {
            node for node in function.nodes
            if node in skipped or (node in chosen and not chosen[node].is_integer)
        }  # fmt: skip
        self.layers = {
            node: each
            for node, each in chosen.items()
            if is_layer(node) and node not in self.skipped and node.op is not ops.attention
        }
        keys = tensor_keys(function) if recipe.unrounded and not is_body else {}
        floats = {node for node, key in keys.items() if key in recipe.unrounded}
        self.regions = Regions(
            function, self.layers, floats, lambda x: self._rule(x) is not None, self.config
        )
        # In QDQ a convolution is integer only if its result is rounded at once, for every reader.
        self._always_rounded = self.regions.convolution_results() if self.config.for_onnx else set()
        self._needs: dict[Node, list[Need]] = {}
        self.stored: set[Node] = set()  # tensors that exist only as codes
        self.rounded: set[Node] = set()  # tensors with a static uint8 scale, stored or not
        self._propagate()

    def _rule(self, node: Node) -> AnnotateRule | None:
        if (
            self.config.for_microcontroller
            and has_integer_softmax(node)
            and node not in self.skipped
        ):
            return lambda node, context: [Need.CODES]
        return rule_for(node, self.layers, self.skipped)

    def _propagate(self) -> None:
        """Readers first: a tensor's form follows from what all its readers need."""
        config, function = self.config, self.function
        # Float epilogues cost a network nothing once it has float steps between its layers.
        integer_only = config.strictly_integer or not (config.adaptive or self.regions.is_mixed)
        asked: dict[Node, set[Need]] = {node: set() for node in function.nodes}
        for output in function.outputs:
            asked[output].add(Need.FLOAT)
        for node in reversed(function.nodes):
            rounded = self._settle(node, asked[node])
            # A last function, such as a sigmoid, is a table on a core that should have no float.
            rounded |= config.for_microcontroller and node in self.regions.table_source
            rule = self._rule(node)
            context = AnnotateContext(function, self.regions, self.layers, integer_only, rounded)
            needs = list(rule(node, context)) if rule else []
            self._needs[node] = needs + [Need.FLOAT] * (len(node.inputs) - len(needs))
            for operand, need in zip(node.inputs, self._needs[node], strict=True):
                asked[operand].add(need)

    def _settle(self, node: Node, needs: set[Need]) -> bool:
        """Decide whether a tensor has codes. True if it is not needed in any other form."""
        if node in self._always_rounded:
            self.rounded.add(node)
            self.stored.add(node)
            return True
        integer = node in self.regions.integer
        fused = integer and needs == {Need.TOWARD_CODES}
        must_exist = fused and (node.op.quantization is Role.JOIN or self._forks(node))
        if is_float32(node) and (Need.CODES in needs or must_exist):
            self.rounded.add(node)
            if integer and not needs & _FROM_FLOATS:
                self.stored.add(node)
        return fused or node in self.stored

    def _forks(self, node: Node) -> bool:
        """Whether several kernels read the node; `x * sigmoid(x)` is one."""
        sources, readers = self.regions.table_source, self.function.readers[node]
        source = sources.get(node, node)
        return len(readers) > 1 and any(sources.get(reader) is not source for reader in readers)

    def annotated(self) -> Function:
        annotated: dict[tuple[Node, Need, int], Node] = {}

        def read(reader: Node, old: Node, new: Node, need: Need) -> Node:
            if need in (Need.AS_STORED, Need.TOWARD_CODES):
                need = Need.CODES if old in self.stored else Need.FLOAT
            if need is Need.CODES and old in self._always_rounded:
                return new
            if need is Need.FLOAT:
                fenced = reader in self.skipped and not is_layer(reader) and is_float32(old)
                return simulated_dequantize(new) if fenced else new
            key = (old, need, channel_axis(reader) if need is Need.ROWS else 0)
            if key not in annotated or need is Need.WEIGHT:  # a layer widens its own scales
                annotated[key] = self._quantizer(reader, old, new, need)
            return annotated[key]

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            operands = zip(old.inputs, inputs, self._needs[old], strict=True)
            node = old.with_inputs([read(old, *operand) for operand in operands])
            if old in self._always_rounded:
                return self._as_bytes(old, node)
            return map_functions(node, lambda body: self._bodies[body].annotated())

        return transform(self.function, visit)

    def _layers_reading(self, node: Node) -> list[tuple[Node, Format]]:
        return [(y, self.layers[y]) for y in self.function.readers[node] if y in self.layers]

    def _as_bytes(self, old: Node, x: Node) -> Node:
        """Its readers share the codes, which so have the fewest bits that any of them allows."""
        bits = (each.bits for _, each in self._layers_reading(old) if each.is_static_bytes)
        config = self.config.narrowed(min(bits, default=8))
        return fake_quant.on_activation(x, scales.global_qparams(config))

    def _quantizer(self, reader: Node, old: Node, x: Node, need: Need) -> Node:
        config = self.config
        if need is Need.CODES:
            return self._as_bytes(old, x)
        if need in AT_RUN_TIME:
            return fake_quant.at_run_time(x, AT_RUN_TIME[need], channel_axis(reader))
        if need is Need.INT16:
            wide = ((y, each) for y, each in self._layers_reading(old) if each.is_wide)
            limit = min(weights.largest_wide_code(y, config, each.bits) for y, each in wide)
            return fake_quant.on_activation(
                x, scales.wide_qparams((0, config.global_scale), limit, config)
            )
        is_int4 = reader in self._int4
        if is_int4 and (given := self._given_int4.get(choice_name(reader))):
            if given.shape == x.shape:
                kept = weights.Weights(x.value, given.scale, ops.int4.BOUNDS, given.groups)
                return fake_quant.on_weights(x, kept)
            is_int4 = False  # these are the layer's zero points
        return fake_quant.on_weights(x, weights.fitted(x.value, reader, config, is_int4))
