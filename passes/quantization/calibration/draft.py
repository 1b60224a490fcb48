"""One set of decisions about a float graph, and the scales that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, transform
from relayq.ir.lazy import cached_property
from relayq.ops.simulation import bias_correction, chosen_rounding, simulated_dequantize
from relayq.passes.quantization import markers
from relayq.passes.quantization.annotation.annotate import Choices, Plan
from relayq.passes.quantization.attributes import REASONS
from relayq.passes.quantization.calibration.modes import MODES
from relayq.passes.quantization.calibration.sharing import SharedRanges
from relayq.passes.quantization.calibration.weights import settle_weights
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import find_layers, nested_nodes
from relayq.passes.quantization.methods.balancing import Balance, Group, balanced
from relayq.passes.quantization.methods.bias_correction import with_bias_corrections
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.scales import Grid, Range, activation_grid, global_grid


def with_grids(function: Function, grid: Callable[[Node], Grid]) -> Function:
    def visit(node: Node, inputs: Sequence[Node]) -> Node:
        if markers.grid_of(node):
            return markers.mark_activation(inputs[0], grid(node))
        is_stale = node.op in (bias_correction, chosen_rounding)
        return inputs[0] if is_stale else node.with_inputs(inputs)

    return transform(function, visit)


@dataclass(frozen=True, eq=False)
class Draft:
    """It never changes, so a search can go back to it. Facts are kept by node of `function`."""

    mod: IRModule  # annotated
    function: Function  # the float graph under its markers
    choices: Choices
    statistics: Mapping[Node, Statistics]
    config: QConfig
    best_range: Callable[[Statistics], Range]  # cached, and shared by the drafts of one search

    @staticmethod
    def of(mod: IRModule, profile: Profile, config: QConfig) -> Draft:
        function, plain = markers.strip(mod.main)
        best_range = functools.cache(lambda seen: MODES[config.calibrate_mode](seen, config))
        choices = Choices(_already_float(mod, function, plain))
        return Draft(mod, function, choices, profile.by_node(function), config, best_range)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.function, self.config, self.choices)

    @property
    def pinned(self) -> set[Node]:
        return {node for node, seen in self.statistics.items() if seen.pinned}

    def with_choices(self, more: Choices) -> Draft:
        return replace(self, choices=self.choices | more)._annotated()

    def with_balances(
        self, balances: Mapping[Group, Balance], rescaled: Mapping[Node, Statistics]
    ) -> Draft:
        """Smoothed or equalized. `rescaled` has what each tensor becomes under its gain."""
        if not balances:
            return self
        mod, new, products = balanced(self.mod.with_main(self.function), balances)
        statistics = {new[node]: seen for node, seen in self.statistics.items()}
        statistics |= {product: rescaled[x] for x, product in products.items() if x in rescaled}
        choices = Choices({new.get(n, n): why for n, why in self.choices.skipped.items()})
        return Draft(mod, mod.main, choices, statistics, self.config, self.best_range)._annotated()

    def _annotated(self) -> Draft:
        return replace(self, mod=self.plan.annotated(self.mod))

    def calibrated(self) -> Draft:
        """With scales. Tensors that the profile lacks, or of unlike ranges, lose their codes."""
        config = self.config
        if config.calibrate_mode == "global_scale":
            return self._with_grids(lambda marker: global_grid(config))
        plain = markers.correspondence(self.mod.main, self.function)
        tensors = {plain[node] for node in self.mod.main.nodes if markers.grid_of(node)}
        unwanted = {x for x in tensors if x not in self.statistics and not x.is_const}
        if not unwanted:
            pinned = self.pinned
            ranges = SharedRanges(
                self.mod.main,
                lambda marker: self._range(plain[marker]),
                lambda marker: plain[marker] in pinned,
            )
            unwanted = {plain[node] for node in ranges.too_coarse} - self.choices.unrounded
            if not unwanted:
                return self._with_grids(lambda marker: activation_grid(ranges[marker], config))
        elif unwanted <= self.choices.unrounded:
            name = min(tensor.label for tensor in unwanted)
            raise Error(f"the profile has no range for {name!r}: pass the dataset instead")
        return self.with_choices(Choices(unrounded=unwanted)).calibrated()

    def _range(self, tensor: Node) -> Range:
        if tensor.is_const:
            return float(tensor.value.min(initial=0)), float(tensor.value.max(initial=0))
        statistics = self.statistics[tensor]
        return statistics.pinned or self.best_range(statistics)

    def _with_grids(self, grid: Callable[[Node], Grid]) -> Draft:
        main = settle_weights(with_grids(self.mod.main, grid), self.config)
        if self.config.calibrate_mode == "auto" and self.config.bias_correction:
            main = with_bias_corrections(main, self.function, self.statistics)
        return self.with_main(main)

    def with_main(self, annotated: Function) -> Draft:
        return replace(self, mod=self.mod.with_main(annotated))


def _already_float(
    mod: IRModule, function: Function, plain: Mapping[Node, Node]
) -> dict[Node, str]:
    """What annotation left in float, so that annotating again does the same."""
    reasons = dict(mod.attrs.get(REASONS, ()))
    nodes = [node for node, _ in nested_nodes(mod.main)]
    fenced = (n for n in nodes if any(x.op is simulated_dequantize for x in n.inputs))
    skipped = {plain[node]: "It was skipped." for node in fenced}
    marked = {plain[node] for node in nodes if markers.reads_weights(node)}
    for layer in find_layers(function):
        if marked.isdisjoint(layer.nodes):
            skipped[layer.nodes[-1]] = reasons.get(layer.name, "It was not annotated.")
    return skipped
