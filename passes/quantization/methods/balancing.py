"""Evening out the channels of a layer's input, with the inverse folded into its weights.

`layer(x, w)` becomes `layer((x - shift) * gain, w / gain) + layer(shift, w)`. The new steps join
the kernel that makes `x` where they can, and every tensor that keeps its name keeps its value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, IRModule, Node, const, transform
from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.attributes import RESCALED
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis, channel_shape
from relayq.passes.quantization.methods.layer_rows import LayerRows, draw_rows, has_rows
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.running import Compiler
from relayq.passes.quantization.scales import round_weights, weight_limit, weight_scales
from relayq.passes.quantization.source_units import Gain, with_gains
from relayq.passes.quantization.sweep import Sweep
from relayq.passes.quantization.traits import is_elementwise
from relayq.passes.simplification.matching import constant

_STRENGTHS = (0.3, 0.5, 0.65, 0.8)
_ROWS = 1024
_SAMPLES = 32
_FILTERS = 128  # of each layer, on which candidates are compared
# A channel that was quiet in the samples may not stay so: gains differ by no more than this.
_WIDEST_GAINS = 64.0
# Static scales need a larger gain, because the new range is known only from the samples.
_LEAST_SMOOTHING_DB = 1.0
_LEAST_EQUALIZING_DB = 3.0


class Balance(NamedTuple):
    """One number of each kind for each input channel."""

    gain: Array
    shift: Array | None = None


# Layers that read one tensor, and so share a balance.
Group = tuple[Node, ...]


class Balanced(NamedTuple):
    mod: IRModule
    nodes: dict[Node, Node]  # what each old node has become
    rescaled: dict[Node, Node]  # for each old tensor that has a gain now, the product


def smoothable(plan: Plan) -> list[Group]:
    """The dense layers with a scale for each row, grouped by the tensor that they read."""
    return _by_input(plan, lambda node: node.op is ops.dense and node in plan.regions.by_rows)


def equalizable(
    plan: Plan, pinned: Collection[Node] = (), integer_only: bool = False
) -> list[Group]:
    """Layers with a static scale that alone read the end of another layer's kernel.

    With `integer_only`, that kernel's rescale must be able to take the gain.
    """

    def can_take_gain(layer: Node) -> bool:
        x = layer.inputs[0]
        if x not in plan.stored or x in pinned:
            return False
        if _pools_each_channel(x, layer):
            [x] = x.inputs
            if x not in plan.stored or x in pinned or not plan.regions.is_private(x):
                return False
        if not integer_only:
            return x in plan.layers or is_elementwise(x)
        if x.op is ops.relu:
            return plan.config.per_channel and plan.regions.is_open(x.inputs[0])
        return plan.config.per_channel and x in plan.regions.accumulators

    return [
        group
        for group in _by_input(plan, lambda node: node not in plan.regions.by_rows)
        if can_take_gain(group[0]) and set(plan.function.readers[group[0].inputs[0]]) == set(group)
        if all(_window(layer) == _window(group[0]) for layer in group)
    ]


def _window(layer: Node) -> tuple[object, ...]:
    return layer.op, layer.inputs[1].shape[2:], channel_shape(layer)


def _by_input(plan: Plan, wanted: Callable[[Node], bool]) -> list[Group]:
    groups: dict[Node, list[Node]] = {}
    for node in plan.function.nodes:
        if node in plan.layers and has_rows(node) and wanted(node):
            groups.setdefault(node.inputs[0], []).append(node)
    return list(map(tuple, groups.values()))


def best_balances(
    plan: Plan, groups: Sequence[Group], samples: Sequence[Sample], compiler: Compiler
) -> dict[Group, Balance]:
    """For each group of layers that gains by one."""
    leaders = {group[0]: group for group in groups}
    wanted = dict.fromkeys(leaders, _ROWS)
    chosen = {}
    for leader, rows in draw_rows(plan.function, wanted, samples[:_SAMPLES], compiler):
        trial = _Trial(leaders[leader], rows, leader in plan.regions.by_rows, plan.config)
        if best := trial.best():
            chosen[leaders[leader]] = best
    return chosen


def balanced(mod: IRModule, balances: Mapping[Group, Balance]) -> Balanced:
    """A float module with the balances applied, and with a record of their gains."""
    function = mod.main
    chosen = {layer: balance for group, balance in balances.items() for layer in group}
    nodes = {param: param for param in function.params}
    rescaled: dict[Node, Node] = {}

    def visit(old: Node, operands: Sequence[Node]) -> Node:
        nodes[old] = node = old.with_inputs(operands)
        if old not in chosen:
            return node
        (x, weight), (gain, shift) = operands, chosen[old]
        if old.inputs[0] not in rescaled:
            product = _rescaled(x, chosen[old], old)
            sources = _gained_tensors(old, chosen[old])
            rescaled.update(zip(sources, (product, product.inputs[0]), strict=False))
        scaled = (_by_group(old) / _spread(gain, old)).reshape(weight.value.shape)
        node = node.with_inputs([rescaled[old.inputs[0]], constant(scaled, "float32")])
        if shift is not None:
            offset = const(weight.value @ shift.astype(np.float64), "float32")
            node = (node.replace(name=None) + offset).replace(name=old.name, origin=old.origin)
        nodes[old] = node
        return node

    mod = mod.with_main(transform(function, visit))
    gains = [
        Gain(x.name or "", () if index else _layer_names(group), _by_channel(balance, group[0]))
        for group, balance in balances.items()
        for index, x in enumerate(_gained_tensors(group[0], balance))
    ]
    return Balanced(with_gains(mod, gains), nodes, rescaled)


def rescaled_statistics(
    function: Function,
    balances: Mapping[Group, Balance],
    samples: Sequence[Sample],
    compiler: Compiler,
) -> dict[Node, Statistics]:
    """For each tensor that equalizing would multiply, the statistics of the product."""
    gains = {
        x: (_by_channel(balance, group[0]), channel_axis(group[0]))
        for group, balance in balances.items()
        for x in _gained_tensors(group[0], balance)
    }
    found: dict[Node, Statistics] = {}
    for values in Sweep(function, [s.inputs for s in samples], compiler).show(list(gains)):
        for x, (gain, axis) in gains.items():
            with np.errstate(all="ignore"):
                seen = Statistics.of((values[x] * gain)[None], [axis])
            found[x] = found[x].merge(seen) if x in found else seen
    return found


def _layer_names(group: Group) -> tuple[str, ...]:
    return tuple(layer.origin.layer for layer in group if layer.origin)


def _by_channel(balance: Balance, layer: Node) -> Array:
    return balance.gain.reshape(channel_shape(layer))


def _gained_tensors(layer: Node, balance: Balance) -> list[Node]:
    """A positive gain commutes with max-pooling, and must come before its input is rounded."""
    x = layer.inputs[0]
    return [x, x.inputs[0]] if balance.shift is None and _pools_each_channel(x, layer) else [x]


def _rescaled(x: Node, balance: Balance, layer: Node) -> Node:
    gain, shift = const(_by_channel(balance, layer)), balance.shift
    if len(_gained_tensors(layer, balance)) > 1:
        return _standing_for(x, x.with_inputs([_standing_for(x.inputs[0], x.inputs[0] * gain)]))
    return _standing_for(x, x * gain) if shift is None else (x - const(shift)) * gain


def _standing_for(source: Node, rescaled: Node) -> Node:
    return rescaled.replace(name=source.name and source.name + RESCALED)


def _pools_each_channel(x: Node, layer: Node) -> bool:
    return x.op is ops.max_pool and channel_axis(x) == channel_axis(layer)


def _by_group(layer: Node) -> Array:
    """The weights as (groups, filters, channels, taps)."""
    weight, groups = layer.inputs[1].value, layer.attrs.get("groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _spread(by_channel: Array, layer: Node) -> Array:
    return by_channel.reshape(layer.attrs.get("groups", 1), 1, -1, 1)


class _Trial:
    """The error of the layers that read one tensor, under each balance that its rows suggest."""

    def __init__(
        self, layers: Sequence[Node], rows: LayerRows, by_rows: bool, config: QConfig
    ) -> None:
        self._by_rows, self._config = by_rows, config
        taps = math.prod(layers[0].inputs[1].value.shape[2:])
        self._fitting, self._held_out = (
            x.reshape(len(x), -1, taps) for x in (rows.fitting, rows.held_out)
        )
        # The rarest peak sets a static scale for all, but a row's own scale only for that row.
        drawn = np.stack([self._fitting.min((0, 2)), self._fitting.max((0, 2))])
        self._ends = drawn if by_rows else rows.ends
        self._weights = {}
        for layer in layers:
            weights = _by_group(layer)
            self._weights[layer] = weights[:, :: math.ceil(weights.shape[1] / _FILTERS)]
        peaks = [np.abs(_by_group(layer)).max((1, 3)).ravel() for layer in layers]
        self._weight_peaks = np.max(peaks, 0)

    def best(self) -> Balance | None:
        with np.errstate(all="ignore"):
            plain = self._errors(Balance(np.ones_like(self._weight_peaks)))
            least_db = _LEAST_SMOOTHING_DB if self._by_rows else _LEAST_EQUALIZING_DB
            best, lowest = None, 10 ** (-least_db / 10)
            for candidate in self._candidates():
                remaining = float(np.mean(self._errors(candidate) / plain))
                if remaining < lowest:
                    best, lowest = candidate, remaining
        return best

    def _candidates(self) -> Iterator[Balance]:
        # A static grid has a zero point already, and a shift would move a convolution's padding.
        for shift in (None, self._fitting.mean((0, 2))) if self._by_rows else (None,):
            peaks = np.abs(self._ends if shift is None else self._ends - shift).max(0)
            for strength in _STRENGTHS:
                gain = _floored(self._weight_peaks) ** (1 - strength) / _floored(peaks) ** strength
                gain = np.minimum(gain / gain.min(), _WIDEST_GAINS)
                yield Balance((gain / np.median(gain)).astype(np.float32), shift)

    def _errors(self, balance: Balance) -> Array:
        """Each layer's squared error on the held-out rows."""
        gain, shift = balance
        x = (self._held_out if shift is None else self._held_out - shift[:, None]) * gain[:, None]
        if self._by_rows:
            low, high = x.min((1, 2), keepdims=True), x.max((1, 2), keepdims=True)
        else:
            low, high = (self._ends * gain).min(), (self._ends * gain).max()
        extent = np.maximum(high, 0) - np.minimum(low, 0)
        step = np.maximum(extent / (2**self._config.nbit_input - 1), np.finfo(np.float32).tiny)
        rounded = np.rint(x / step) * step
        return np.array([self._error(layer, gain, x, rounded) for layer in self._weights])

    def _error(self, layer: Node, gain: Array, x: Array, rounded: Array) -> float:
        exact = self._weights[layer] / _spread(gain, layer)
        groups, filters = exact.shape[:2]
        exact = exact.reshape(groups * filters, -1)
        scale = weight_scales(exact, self._config, self._config.per_channel)
        coarse = round_weights(exact, scale, weight_limit(self._config)) * scale

        def product(data: Array, weights: Array) -> Array:
            columns = data.reshape(len(data), groups, -1).transpose(1, 2, 0)
            return np.asarray(weights.reshape(groups, filters, -1) @ columns)

        return float(np.square(product(rounded, coarse) - product(x, exact), dtype=float).sum())


def _floored(peaks: Array) -> Array:
    return np.asarray(np.maximum(peaks, peaks.max() * 1e-6))
