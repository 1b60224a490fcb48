"""A float graph in which a selector rounds one layer, or one tensor, at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from relayq import ops
from relayq.ir import (
    ITEM,
    Function,
    Node,
    Role,
    TensorType,
    const,
    transform,
    variable,
)
from relayq.ops.formats import FLOAT32, Format
from relayq.ops.simulation import bias_correction, chosen_rounding, simulated_quantize
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.calibration.modes import wide_range
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import bodies, channel_axis, choice_name, nested_nodes
from relayq.passes.quantization.profiling.profile import Profile, tensor_keys
from relayq.passes.quantization.scales import QParams, activation_qparams, wide_qparams
from relayq.passes.quantization.traits import MOVES
from relayq.passes.quantization.weights import largest_wide_code


class Stored(NamedTuple):
    """A tensor that is kept as codes, and that more than layers compute with."""

    key: str  # in a profile


# A layer or a table by its name in a recipe, or such a tensor.
Site: TypeAlias = str | Stored
Step: TypeAlias = Mapping[Site, Format]


class LayerwiseSimulation:
    """Beside a float layer, the same with its calibrated weights. A selector picks between them."""

    def __init__(self, calibrated: Function, profile: Profile | None, config: QConfig) -> None:
        self.function, plain = fake_quant.strip(calibrated)
        self._seen, self._config = profile.by_node(self.function) if profile else {}, config
        nodes = [node for node, _ in nested_nodes(calibrated)]
        self._calibrated = {plain[x]: x for x in nodes if any(map(fake_quant.weights_of, x.inputs))}
        self._corrections = {plain[x]: x.inputs[1] for x in nodes if x.op is bias_correction}

        keys = tensor_keys(self.function)
        self._stored = {
            plain[x]: (Stored(keys[plain[x]]), qparams)
            for x in calibrated.nodes
            if (qparams := fake_quant.qparams_of(x)) and plain[x] in keys
            if any(y.op.quantization not in (*MOVES, Role.LAYER) for y in calibrated.readers[x])
        }
        self._read_rounded = {
            (plain[x], plain[y])
            for x in calibrated.nodes
            if fake_quant.qparams_of(x)
            for y in calibrated.readers[x]
            if y.op.quantization is not Role.LAYER
        }
        # A result that must be rounded is part of its layer's noise, and no site of its own.
        self._results = {
            plain[x]: (choice_name(layer), qparams)
            for layer, x, qparams in _rounded_results(calibrated, config)
        }
        self._stored = {x: found for x, found in self._stored.items() if x not in self._results}

    def sites(self) -> dict[Site, list[Node]]:
        """In the order of execution, with their nodes."""
        found: dict[Site, list[Node]] = {}
        for node, _ in nested_nodes(self.function):
            if node in self._calibrated:
                found.setdefault(choice_name(node), []).append(node)
            if node in self._stored:
                found[self._stored[node][0]] = [node]
        return found

    def switched(self, function: Function, selector: Node, steps: Sequence[Step]) -> Function:
        """It takes the selector last: the index of the one step to simulate."""
        exact: dict[Node, tuple[Node, Node]] = {}  # for a layer with several results

        def is_among(numbers: Sequence[int]) -> Node:
            tests = (ops.equal(selector, const(n, "int64")) for n in numbers)
            return functools.reduce(ops.bitwise_or, tests)

        def read(reader: Node, old: Node, x: Node) -> Node:
            is_rounded = old in self._stored and (old, reader) in self._read_rounded
            return rounded(x, *self._stored[old]) if is_rounded else x

        def rounded(x: Node, site: Site, qparams: QParams) -> Node:
            numbers = [n for n, step in enumerate(steps) if step.get(site, FLOAT32).is_static_bytes]
            return (
                ops.where(is_among(numbers), fake_quant.on_activation(x, qparams), x)
                if numbers
                else x
            )

        def visit(old: Node, given: Sequence[Node]) -> Node:
            inputs = [read(old, *pair) for pair in zip(old.inputs, given, strict=True)]
            node = old.with_inputs(inputs)
            if old.op is ITEM and old.inputs[0] in exact:
                is_on, float_layer = exact[old.inputs[0]]
                return ops.where(is_on, node, old.with_inputs([float_layer]))
            if any(self._is_switched(x, steps) for b in bodies(old) for x, _ in nested_nodes(b)):
                inner = {
                    key: self.switched(body, variable(None, selector.tensor), steps)
                    for key, body in old.attrs.items()
                    if isinstance(body, Function)
                }
                return old.replace(inputs=[*inputs, selector], attrs={**old.attrs, **inner})
            if not self._is_switched(old, steps):
                return node
            numbers: dict[Format, list[int]] = {}
            for number, each in self._formats(old, steps):
                numbers.setdefault(each, []).append(number)
            is_on = is_among([number for some in numbers.values() for number in some])
            quantized = self._quantized(
                old, inputs, {each: is_among(n) for each, n in numbers.items()}
            )
            if isinstance(old.type, TensorType):
                return ops.where(is_on, quantized, node)
            exact[old] = is_on, node
            return quantized

        def with_result_rounded(old: Node, given: Sequence[Node]) -> Node:
            node = visit(old, given)
            if old not in self._results:
                return node
            name, qparams = self._results[old]
            return rounded(node, name, qparams)

        changed = transform(function, with_result_rounded)
        return Function([*function.params, selector], changed.outputs, None, function.conditions)

    def _formats(self, node: Node, steps: Sequence[Step]) -> Iterator[tuple[int, Format]]:
        chosen = (step.get(choice_name(node), FLOAT32) for step in steps)
        return ((number, each) for number, each in enumerate(chosen) if each.is_integer)

    def _is_switched(self, node: Node, steps: Sequence[Step]) -> bool:
        return node in self._calibrated and any(self._formats(node, steps))

    def _quantized(self, old: Node, inputs: Sequence[Node], tests: Mapping[Format, Node]) -> Node:
        calibrated, x = self._calibrated[old], inputs[0]
        pairs = zip(calibrated.inputs, inputs, strict=True)
        operands = [
            quantizer if fake_quant.weights_of(quantizer) else value for quantizer, value in pairs
        ]
        if calibrated.inputs[0].op is simulated_quantize and operands[0] is x:
            for each, test in tests.items():
                operands[0] = ops.where(test, self._rounded(old, x, each), operands[0])
        quantized = old.with_inputs(operands).replace(name=None)
        if old not in self._corrections:
            return quantized
        # Run-time scales get no correction, and other codes if these were chosen to go with one.
        is_part_of_codes = calibrated.inputs[1].inputs[0].op is chosen_rounding
        for each, test in tests.items():
            if is_part_of_codes or not each.is_dynamic:
                quantized = ops.where(test, quantized + self._corrections[old], quantized)
        return quantized

    def _rounded(self, layer: Node, x: Node, input: Format) -> Node:
        if input.is_dynamic:
            return fake_quant.at_run_time(x, input.scale, channel_axis(layer))
        if input.is_wide and (seen := self._seen.get(layer.inputs[0])):
            limit = largest_wide_code(layer, self._config, input.bits)
            qparams: QParams | None = wide_qparams(
                wide_range(seen, limit, self._config), limit, self._config
            )
        else:
            qparams = fake_quant.static_qparams_of(self._calibrated[layer].inputs[0])
            config = self._config.narrowed(input.bits)
            if qparams and input.is_static_bytes and qparams.bits != config.byte_bits:
                qparams = activation_qparams(qparams.range, config)
        return fake_quant.on_activation(x, qparams) if qparams else x


def _rounded_results(calibrated: Function, config: QConfig) -> Iterator[tuple[Node, Node, QParams]]:
    """Each int8 convolution for another runtime, with the first rounding after it."""
    for layer in calibrated.nodes if config.for_onnx else ():
        if layer.op is ops.conv and fake_quant.weights_of(layer.inputs[1]):
            x = layer
            while not (qparams := fake_quant.qparams_of(x)):
                x = calibrated.readers[x][0]
            yield layer, x, qparams
