"""Facts about a float graph that annotation needs: which tensors could be integer, and how."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from relayq import ops
from relayq.ir import Function, Node, Role, walk
from relayq.ops.formats import Format
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis
from relayq.passes.quantization.traits import MOVES, is_pointwise, variable_inputs


def _rescale_can_do(node: Node) -> bool:
    role = node.op.quantization
    by_constant = role is Role.PRODUCT and len(variable_inputs(node)) == 1
    return by_constant or role in (*MOVES, Role.SUM, Role.CLAMP, Role.AVERAGE)


class Regions:
    """What lies around the int8 layers of a function.

    `layers` are the integer ones, with their formats. `has_rule` tells the operators that
    quantization knows, and `floats` are nodes that stay float. A dense layer among `dynamic`
    gets that format where its input is float anyway.
    """

    def __init__(
        self,
        function: Function,
        layers: Mapping[Node, Format],
        floats: Collection[Node],
        has_rule: Callable[[Node], bool],
        config: QConfig,
        dynamic: Mapping[Node, Format] | None = None,
    ) -> None:
        self._function, self._config = function, config
        # Tensors that a layer's kernel, or kernels on its codes, can make.
        self.integer: set[Node] = set()
        self.formats = dict(layers)
        # Tensors that are still an accumulator, to which a rescale can add more terms.
        self.accumulators: set[Node] = set()
        # For each pointwise function of one tensor that a rescale cannot do, that tensor.
        self.table_source: dict[Node, Node] = {}

        feeders = self._layer_feeders(layers)
        computed_in_float: set[Node] = set()
        for node in function.nodes:
            role = node.op.quantization
            if node in layers:
                natural = node.op is ops.dense and node.inputs[0] in computed_in_float
                if natural and dynamic and node in dynamic:
                    self.formats[node] = dynamic[node]
                if not self.reads_codes(node):
                    computed_in_float.add(node)
                elif node not in floats:
                    self.integer.add(node)
                    self.accumulators.add(node)
                continue
            # An average that feeds no layer is a statistic of a norm: 8 bits would spoil it.
            eligible = has_rule(node) and (role is not Role.AVERAGE or node in feeders)
            if eligible and node not in floats and not self.integer.isdisjoint(node.inputs):
                self.integer.add(node)
                self._classify(node)
            rounded_anyway = role is Role.AVERAGE and node in self.integer
            inherited = not computed_in_float.isdisjoint(node.inputs) or _is_lookup(node)
            if node.inputs and not rounded_anyway and (inherited or not _rescale_can_do(node)):
                computed_in_float.add(node)
        self.is_mixed = self._has_float_between(layers)

    def reads_codes(self, node: Node) -> bool:
        """Whether it is a layer that can take a stored tensor, and whose sums can be rescaled."""
        return node in self.formats and self.formats[node].is_static_bytes

    def is_private(self, node: Node) -> bool:
        return len(self._function.readers[node]) == 1

    def _classify(self, node: Node) -> None:
        role, operands = node.op.quantization, variable_inputs(node)
        is_fused = len(operands) == 1 or not self._config.for_onnx  # QDQ fuses only a bias
        if role is Role.SUM and is_fused and any(self.can_add_to(operand) for operand in operands):
            self.accumulators.add(node)
        sources = {self.table_source.get(operand, operand) for operand in operands}
        if len(sources) == 1 and is_pointwise(node):
            source = sources.pop()
            alone = operands == [source] and self.is_private(source)
            if not (alone and (role is Role.CLAMP or node in self.accumulators)):
                self.table_source[node] = source

    def can_add_to(self, node: Node) -> bool:
        """Whether the node is an accumulator that its one reader can go on adding to."""
        return node in self.accumulators and self.is_private(node)

    def convolution_results(self) -> set[Node]:
        """For each int8 convolution, the last tensor that its own rescale can make."""
        convolutions = (x for x in self.formats if x.op is ops.conv and self.reads_codes(x))
        return set(map(self._end_of_rescale, convolutions))

    def _end_of_rescale(self, layer: Node) -> Node:
        config, end = self._config, layer
        roles = [Role.SUM, Role.SUM, Role.CLAMP]  # a bias correction, a bias, an activation
        for role in roles + [Role.PRODUCT] * (config.adaptive and config.per_channel):
            if not self.is_private(end) or end in self._function.outputs:
                break
            [reader] = self._function.readers[end]
            if reader.op.quantization is role and _is_by_channel(reader, end, layer):
                end = reader
        return end

    def _layer_feeders(self, layers: Collection[Node]) -> set[Node]:
        """The tensors that reach a layer through nothing but what a rescale can do."""
        feeders: set[Node] = set()
        for node in reversed(self._function.nodes):
            if node in layers or (node in feeders and _rescale_can_do(node)):
                feeders.update(node.inputs)
        return feeders

    def _has_float_between(self, layers: Collection[Node]) -> bool:
        after_layer = set(layers)
        for node in walk(layers):
            if not after_layer.isdisjoint(node.inputs):
                if node not in self.integer and node not in layers:
                    return True
                after_layer.add(node)
        return False


def _is_by_channel(node: Node, x: Node, layer: Node) -> bool:
    """Whether it clamps `x`, or has a bias or a positive gain for each channel of a layer."""
    first, *others = node.inputs
    if first is not x or node.shape != x.shape or not all(y.is_const for y in others):
        return False
    axis = channel_axis(layer)
    padded = [(1,) * (x.rank - y.rank) + y.value.shape for y in others]
    is_aligned = all(shape[axis] == math.prod(shape) for shape in padded)
    return is_aligned and (node.op is not ops.multiply or bool((others[0].value > 0).all()))


def _is_lookup(node: Node) -> bool:
    return node.op.quantization is Role.SAME_SCALE and node.inputs[0].is_const
