"""Put each tensor's axes in the order that its kernel wants."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from relayq import ops
from relayq.ir import ITEM, VAR, Function, Fusion, Node, Permutation, Uses, dims, rule, transform
from relayq.ops import qnn
from relayq.ops.movement import inverse, permuted
from relayq.ops.reductions import are_neighbours
from relayq.ops.windows import to_channels_last
from relayq.passes.base import FunctionPass, RulePass

# With fewer channels than this, one tap is too little work for the cost of finding it.
NARROW_CHANNELS = 8


class ConvertLayout(FunctionPass):
    """Run convolution and pooling channels-last, and softmax along the last axis.

    Such an operator is wrapped in two transposes. The second moves down through every operator
    that works in any order, until it cancels against the next layer's first.
    """

    def run(self, function: Function) -> Function:
        made: dict[tuple[Node, Permutation], Node] = {}
        anchored: set[Node] = set()
        skipped: dict[Node, Node] = {}  # the transpose that each `quantize_rows` was moved before

        def transposed(x: Node, axes: Permutation) -> Node:
            if (x, axes) not in made:
                made[x, axes] = _transposed(x, axes)
            return made[x, axes]

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            node = _as_matmul(old.with_inputs(inputs))
            if node.op is ops.transpose:
                return transposed(node.inputs[0], node.attrs["axes"])
            if node.op is qnn.quantize_rows and (move := _move_within_rows(node.inputs[0])):
                skipped[old] = move
                return node.with_inputs([node.inputs[0].with_inputs(move.inputs)])
            if node.op is ITEM and node.attrs["index"] == 0 and old.inputs[0] in skipped:
                move = skipped[old.inputs[0]]
                codes = ops.reshape(node, shape=move.inputs[0].shape)
                return ops.reshape(transposed(codes, move.attrs["axes"]), shape=node.shape)
            if node.op is ops.reshape and _undoes_reshape(node):
                return node.inputs[0].inputs[0]
            if node.op is ops.reshape and (swapped := _reshape_first(node)):
                return transposed(*swapped)
            if _extends_an_input(old, function):
                return node
            data = node.inputs[: node.op.data_inputs]
            if _is_anchored(node, [x for x in data if x in anchored]):
                anchored.add(node)
                return node
            for axes in _orders(node, data):
                if node.op.permute and (attrs := node.op.permute(node, axes)) is not None:
                    moved = [transposed(x, axes) for x in data] + list(node.inputs[len(data) :])
                    result = node.replace(inputs=moved, attrs={**node.attrs, **attrs})
                    return transposed(result, inverse(axes))
            return node

        return transform(function, visit)


def _extends_an_input(node: Node, function: Function) -> bool:
    """A cache keeps its order, so that a stream can append to it in place."""
    is_join = node.op is ops.concatenate and node.inputs[0].op is VAR
    return is_join and node in function.outputs


def _is_anchored(node: Node, anchored_inputs: Sequence[Node]) -> bool:
    """Whether the node is, or can join, a kernel that writes its result in one order only."""
    if node.op.fusion is Fusion.ELEMENTWISE:
        return any(x.shape == node.shape for x in anchored_inputs)
    return node.op.fusion is Fusion.ANCHOR and node.op.permute is None


def _move_within_rows(rows: Node) -> Node | None:
    """The transpose that a matrix is flattened from, if it leaves every value in its row."""
    if rows.op is not ops.reshape or rows.rank != 2 or rows.inputs[0].op is not ops.transpose:
        return None
    (move,) = rows.inputs
    return move if move.attrs["axes"][:1] == (0,) and move.shape[0] == rows.shape[0] else None


def _undoes_reshape(node: Node) -> bool:
    (x,) = node.inputs
    return x.op is ops.reshape and x.inputs[0].shape == node.shape


def _reshape_first(node: Node) -> tuple[Node, Permutation] | None:
    """A reshape of a transpose as a transpose of a reshape, if it keeps moved axes apart."""
    (moved,) = node.inputs
    if moved.op is not ops.transpose:
        return None
    (source,) = moved.inputs
    # Axes that stay neighbours move as one run. The reshape must not mix two runs.
    long_axes = [axis for axis, size in enumerate(source.shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (long_axes.index(axis) for axis in moved.attrs["axes"] if axis in long_axes):
        if not runs or runs[-1][-1] != axis - 1:
            runs.append([])
        runs[-1].append(axis)
    places = [-1 for _ in itertools.takewhile(lambda size: size == 1, node.shape)]
    for run in runs:
        size, first = dims.product(source.shape[long_axes[axis]] for axis in run), len(places)
        while dims.product(node.shape[first : len(places)]) != size:
            if len(places) == node.rank:
                return None
            places.append(run[0])
    places += (places[-1:] or [0]) * (node.rank - len(places))
    order = tuple(sorted(range(node.rank), key=places.__getitem__))
    return ops.reshape(source, shape=permuted(node.shape, order)), inverse(order)


def _orders(node: Node, data: Sequence[Node]) -> list[Permutation]:
    """The orders of axes to try, best first."""
    if node.op.permute is None:
        return []
    if "channels_last" in node.attrs:
        return [to_channels_last(node.rank)]
    sources = (x for x in data if x.op is ops.transpose and x.rank == node.rank)
    held = [inverse(x.attrs["axes"]) for x in sources][:1]
    order = held[0] if held else tuple(range(node.rank))
    if node.op in (ops.softmax, ops.log_softmax):
        return [_moved_last(order, [node.attrs["axis"]])]
    reduced = node.attrs.get("axes")
    if reduced and not are_neighbours(tuple(map(order.index, reduced))):
        return [_moved_last(order, reduced)]
    return held


def _moved_last(order: Permutation, axes: Sequence[int]) -> Permutation:
    return tuple(sorted(order, key=lambda axis: axis in axes))


def _transposed(x: Node, axes: Permutation) -> Node:
    if x.rank == 0:
        return x
    if x.op is ops.transpose and x.rank == len(axes):
        x, axes = x.inputs[0], permuted(x.attrs["axes"], axes)
    if axes == tuple(range(len(axes))):
        return x
    if x.rank < len(axes):  # an operand that broadcasts
        x = ops.reshape(x, shape=(1,) * (len(axes) - x.rank) + x.shape)
    return ops.transpose(x, axes=axes)


def _as_matmul(node: Node) -> Node:
    """A weight that changes from call to call cannot be packed, and is read as it lies."""
    if node.op is not ops.dense or node.rank < 2:
        return node
    data, weight = node.inputs
    if weight.is_const or ops.blocks.stays_packed(node):
        return node
    return node.replace(op=ops.matmul, inputs=(data, _transposed(weight, (1, 0))))


@rule(ops.conv, qnn.conv)
def pad_narrow_input(node: Node, uses: Uses) -> Node | None:
    """Padding is the zero point, so it can as well be written out beforehand."""
    (data, weight), attrs = node.inputs, node.attrs
    if (
        not attrs["channels_last"]
        or attrs["groups"] > 1
        or attrs["dilation"][-1:] not in ((), (1,))
    ):
        return None
    *others, last = attrs["padding"] or [(0, 0)]
    channels, taps = weight.shape[1], weight.shape[-1]
    if last == (0, 0) or taps == 1 or not isinstance(channels, int) or channels >= NARROW_CHANNELS:
        return None
    widths = [(0, 0)] * (data.rank - 2) + [last, (0, 0)]
    padded = ops.pad(data, pad_width=widths, pad_value=attrs.get("zero_point", 0))
    return node.replace(inputs=(padded, weight), attrs={**attrs, "padding": (*others, (0, 0))})


class PadNarrowInputs(RulePass):
    """Pad the rows of images with few channels, so that a window's row is one run of memory."""

    rules = (pad_narrow_input,)
