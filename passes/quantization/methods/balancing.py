"""Evening out the channels of a layer's input, with the inverse folded into its weights.

`layer(x, w)` becomes `layer((x - shift) * gain, w / gain) + layer(shift, w)`. The new steps join
the kernel that makes `x` where they can, and every tensor that keeps its name keeps its value.
A rotation then mixes the channels of both sides alike, so that no value stands far above the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, IRModule, Node, const, transform
from relayq.ops import rotation
from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.attributes import RESCALED
from relayq.passes.quantization.layers import channel_axis, channel_shape
from relayq.passes.quantization.source_units import Gain, with_gains
from relayq.passes.quantization.traits import ceiling_of, has_rows, is_elementwise
from relayq.passes.simplification.matching import constant
from relayq.runtime.paging import paged


class Balance(NamedTuple):
    gain: Array  # for each input channel
    shift: Array | None = None  # likewise
    rotation: int = 0  # the size of the blocks, if there is one


# Layers that read one tensor, and so share a balance.
Group = tuple[Node, ...]


class Balanced(NamedTuple):
    mod: IRModule
    nodes: dict[Node, Node]  # what each old node has become
    rescaled: dict[Node, Node]  # for each old tensor that has a gain now, the product


def smoothable(plan: Plan) -> list[Group]:
    """The dense layers with run-time scales, grouped by the tensor that they read."""
    return _by_input(plan, lambda node: node.op is ops.dense and plan.layers[node].is_dynamic)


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
        if x.op is ops.relu or (plan.config.for_onnx and ceiling_of(x)):
            return plan.config.per_channel and plan.regions.can_add_to(x.inputs[0])
        return plan.config.per_channel and x in plan.regions.accumulators

    return [
        group
        for group in _by_input(plan, plan.regions.reads_codes)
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


def balanced(mod: IRModule, balances: Mapping[Group, Balance]) -> Balanced:
    """A float module with the balances applied, and with a record of their gains."""
    function = mod.main
    chosen = {layer: balance for group, balance in balances.items() for layer in group}
    makers = [functools.partial(_balanced_weights, *pair) for pair in chosen.items()]
    weights = dict(zip(chosen, paged(makers, [x.inputs[1].value for x in chosen]), strict=True))
    nodes = {param: param for param in function.params}
    rescaled: dict[Node, Node] = {}
    rotated: dict[Node, Node] = {}

    def visit(old: Node, operands: Sequence[Node]) -> Node:
        nodes[old] = node = old.with_inputs(operands)
        if old not in chosen:
            return node
        (x, weight), (_, shift, size) = operands, chosen[old]
        if old.inputs[0] not in rescaled:
            product = _rescaled(x, chosen[old], old)
            sources = gained_tensors(old, chosen[old])
            rescaled.update(zip(sources, (product, product.inputs[0]), strict=False))
        x = rescaled[old.inputs[0]]
        if size:
            x = rotated.setdefault(x, ops.hadamard(x, size=size))
        node = node.with_inputs([x, constant(weights[old], "float32")])
        if shift is not None:
            offset = const(weight.value @ shift.astype(np.float64), "float32")
            node = (node.replace(name=None) + offset).replace(name=old.name, origin=old.origin)
        nodes[old] = node
        return node

    mod = mod.with_main(transform(function, visit))
    gains = [
        Gain(x.name or "", () if index else _layer_names(group), gain_by_channel(balance, group[0]))
        for group, balance in balances.items()
        for index, x in enumerate(gained_tensors(group[0], balance))
    ]
    return Balanced(with_gains(mod, gains), nodes, rescaled)


def _balanced_weights(layer: Node, balance: Balance) -> Array:
    scaled = (by_group(layer) / spread(balance.gain, layer)).reshape(layer.inputs[1].value.shape)
    if size := balance.rotation:
        scaled = rotation.rotated(scaled, size=size) / size
    return np.asarray(scaled, np.float32)


def _layer_names(group: Group) -> tuple[str, ...]:
    return tuple(layer.origin.layer for layer in group if layer.origin)


def gain_by_channel(balance: Balance, layer: Node) -> Array:
    return balance.gain.reshape(channel_shape(layer))


def gained_tensors(layer: Node, balance: Balance) -> list[Node]:
    """A positive gain commutes with max-pooling, and must come before its input is rounded."""
    x = layer.inputs[0]
    return [x, x.inputs[0]] if balance.shift is None and _pools_each_channel(x, layer) else [x]


def _rescaled(x: Node, balance: Balance, layer: Node) -> Node:
    gain, shift = const(gain_by_channel(balance, layer)), balance.shift
    if len(gained_tensors(layer, balance)) > 1:
        return _standing_for(x, x.with_inputs([_standing_for(x.inputs[0], x.inputs[0] * gain)]))
    return _standing_for(x, x * gain) if shift is None else (x - const(shift)) * gain


def _standing_for(source: Node, rescaled: Node) -> Node:
    return rescaled.replace(name=source.name and source.name + RESCALED)


def _pools_each_channel(x: Node, layer: Node) -> bool:
    return x.op is ops.max_pool and channel_axis(x) == channel_axis(layer)


def by_group(layer: Node) -> Array:
    """The weights as (groups, filters, channels, taps)."""
    weight, groups = layer.inputs[1].value, layer.attrs.get("groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def spread(by_channel: Array, layer: Node) -> Array:
    return by_channel.reshape(layer.attrs.get("groups", 1), 1, -1, 1)
