"""Integer layers from a file's 4-bit blocks: the same codes, with whole multipliers for scales."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, IRModule, Node, const, map_functions, transform
from relayq.ops import int4
from relayq.ops.blocks import Blocks, blocks_of
from relayq.passes.quantization.layers import choice_name
from relayq.passes.quantization.weights import Grouped
from relayq.passes.simplification.blocks import unpacked
from relayq.passes.simplification.matching import constant

# The module attribute that holds each layer's blocks while its weights are float.
_BLOCKS = "blocks"
_LAYERS = (ops.dense, ops.conv)
# What a row's largest multiplier is tried at. A whole one finds scales that are multiples already.
_LARGEST = (*range(int4.MOST_MULTIPLIER, 0, -1), *np.arange(12.125, 15.5, 0.25).tolist())
_EXACT = 1e-6  # of a row's largest scale


def nearest_groups(blocks: Blocks) -> Grouped:
    """The scale of each row, and the multipliers, whose products are nearest the blocks' scales."""
    scales = blocks.scales
    top = np.abs(scales).max(1, keepdims=True)
    top[top == 0] = 1
    ratios = scales / top
    best, least = np.ones_like(top), np.full_like(top, np.inf)
    for largest in _LARGEST:
        whole = np.rint(ratios * largest)
        unit = (whole * ratios).sum(1, keepdims=True) / np.maximum((whole**2).sum(1)[:, None], 1)
        error = ((ratios - whole * unit) ** 2).sum(1, keepdims=True)
        is_better = (
            (error < least) & (least > _EXACT**2) & (unit > 1 / (int4.MOST_MULTIPLIER + 0.5))
        )
        best, least = np.where(is_better, unit, best), np.where(is_better, error, least)
    multipliers = np.rint(ratios / best).astype(np.int8)
    multipliers[multipliers == 0] = 1
    scale = (best * top).reshape(-1, *[1] * len(blocks.shape[1:]))
    return Grouped(blocks.shape, scale, int4.Groups(multipliers, blocks.size))


def exact_codes(blocks: Blocks) -> tuple[Array, Grouped] | None:
    """Whole numbers that give the same weights with one scale for each row, if there are any."""
    if blocks.zero_points.dtype.kind == "f" or not np.isfinite(blocks.scales).all():
        return None
    grouped = nearest_groups(blocks)
    error = np.abs(grouped.scale.reshape(-1, 1) * grouped.groups.multipliers - blocks.scales)
    if (error > _EXACT * np.abs(blocks.scales).max(1, keepdims=True)).any():
        return None
    steps = blocks.steps.astype(np.int32)
    return steps * grouped.groups.spread(steps.shape), grouped


def with_float_weights(mod: IRModule) -> IRModule:
    """The form that the quantizer works on. The module remembers the blocks."""
    found: dict[str, Blocks] = {}
    floats: dict[Node, Node] = {}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = map_functions(old.with_inputs(inputs), lambda body: transform(body, visit))
        blocks = blocks_of(node.inputs[1]) if node.op in _LAYERS else None
        if blocks is None:
            return node
        x, weights = node.inputs
        has_form = blocks.is_symmetric or (node.op is ops.dense and blocks.size > 1)
        if not (has_form and np.isfinite(blocks.scales).all()):
            return node.with_inputs([x, unpacked(weights)])
        centred = found[choice_name(node)] = blocks._replace(zero_points=np.array(int4.OFFSET))
        if weights not in floats:
            floats[weights] = constant(centred.values, "float32").replace(name=weights.name)
        layer = node.with_inputs([x, floats[weights]])
        if blocks.is_symmetric:
            return layer
        total = layer.replace(name=None) + _zero_points_share(node, blocks)
        return total.replace(name=node.name, origin=node.origin)

    mod = mod.with_main(transform(mod.main, visit))
    rows = [(name, b.packed, b.scales, b.shape, b.size) for name, b in found.items()]
    return mod.with_attrs(**{_BLOCKS: rows}) if rows else mod


def _zero_points_share(layer: Node, blocks: Blocks) -> Node:
    """Integer kernels take weights from -8 to 7. The rest is alike in a block, so meets its sum."""
    x, count = layer.inputs[0], blocks.scales.shape[1]
    *outer, _ = x.shape
    if spare := count * blocks.size - blocks.depth:
        x = ops.pad(x, pad_width=[(0, 0)] * len(outer) + [(0, spare)])
    sums = ops.reduce_sum(ops.reshape(x, shape=(*outer, count, blocks.size)), axes=[x.rank])
    offsets = (int4.OFFSET - blocks.zero_points.astype(np.float32)) * blocks.scales
    share = ops.dense(ops.reshape(sums, shape=(*outer, count)), const(offsets))
    return share.replace(origin=layer.origin)


def given_blocks(mod: IRModule) -> dict[str, Blocks]:
    """By layer, in a module from `with_float_weights`."""
    return {
        name: Blocks(packed, scales, np.array(int4.OFFSET, np.uint8), shape, size)
        for name, packed, scales, shape, size in mod.attrs.get(_BLOCKS, ())
    }


def with_packed_floats(mod: IRModule) -> IRModule:
    """The layers that stayed float get their blocks back, and the module forgets the others'."""
    if not (given := given_blocks(mod)):
        return mod

    def repacked(function: Function) -> Function:
        return transform(function, visit)

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = map_functions(old.with_inputs(inputs), repacked)
        blocks = given.get(choice_name(node)) if node.op in _LAYERS else None
        if blocks and inputs[1].is_const and np.array_equal(inputs[1].value, blocks.values):
            return node.with_inputs([inputs[0], blocks.node()])
        return node

    attrs = {key: value for key, value in mod.attrs.items() if key != _BLOCKS}
    return IRModule({"main": repacked(mod.main)}, attrs)
