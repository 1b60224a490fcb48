"""Constant folding."""

from typing import Any

from relayq import ops
from relayq.errors import Error
from relayq.ir import ITEM, Function, Node, Symbolic, TensorType, Uses, rule
from relayq.passes.simplification.blocks import unpack_for_other_readers
from relayq.passes.simplification.matching import REACH, WEIGHTED, constant, transposed_weight

# A constant with more elements than this is never made out of smaller ones.
GROWTH_LIMIT = 1 << 18
_PACKED = (ops.int4.unpack, ops.blocks.dequantize)


def _transposed_weights(function: Function) -> set[Node]:
    """Those that `fold_weight` can take without a copy."""
    return {
        node
        for node in filter(_is_transposed_matrix, function.nodes)
        if node not in function.outputs
        if all(_has_weight(reader, node) for reader in function.readers[node])
    }


def _is_transposed_matrix(node: Node) -> bool:
    return node.op is ops.transpose and node.attrs["axes"] == (1, 0) and node.inputs[0].is_const


def _has_weight(layer: Node, weight: Node) -> bool:
    return layer.op in (ops.dense, ops.matmul) and layer.inputs[0] is not weight


@rule(avoid=_transposed_weights)
def fold(node: Node, uses: Uses) -> Node | None:
    """A pure operator gives the same result now as later, and the interpreter defines it."""
    source = node.inputs[0] if node.op is ITEM else node
    if node.is_const or node.op in _PACKED or not all(x.is_const for x in source.inputs):
        return None
    return None if not _is_static(node) or _grows(node, source) else _evaluated(node)


@rule(*WEIGHTED, ops.matmul)
def fold_weight(node: Node, uses: Uses) -> Node | None:
    """A layer packs its whole weight anyway, so a compact spelling of it saves nothing."""
    data, weight = node.inputs
    value: Node | None
    if _is_transposed_matrix(weight):
        value = transposed_weight(weight.inputs[0].value)
    else:
        value = None if weight.is_const or weight.op in _PACKED else _expanded(weight, REACH)
    return None if value is None else node.with_inputs([data, value.replace(name=weight.name)])


def _expanded(node: Node, reach: int) -> Node | None:
    if node.is_const:
        return node
    if not reach or not _is_static(node):
        return None
    inputs = []
    for operand in node.inputs:
        if (value := _expanded(operand, reach - 1)) is None:
            return None
        inputs.append(value)
    return _evaluated(node.with_inputs(inputs))


def _evaluated(node: Node) -> Node | None:
    """None when it fails: the node may lie in a branch that never runs."""
    source = node.inputs[0] if node.op is ITEM else node
    if not source.op.pure or not all(map(_is_known, source.attrs.values())):
        return None
    try:
        result = ops.evaluate(source, [x.value for x in source.inputs], {})
    except Error:
        return None
    return constant(result if source is node else result[node.attrs["index"]], node.dtype)


def _is_static(node: Node) -> bool:
    return isinstance(node.type, TensorType) and _is_known(node.shape)


def _is_known(attr: Any) -> bool:
    """A function is not: it may read the sizes around it, or never end."""
    if isinstance(attr, tuple):
        return all(map(_is_known, attr))
    return not isinstance(attr, Symbolic | Function)


def _grows(node: Node, source: Node) -> bool:
    size = node.tensor.size
    assert isinstance(size, int)
    # Codes are the compact form of a table, although they have as many elements.
    stored = 0 if node.op is ops.qnn.dequantize else sum(x.value.size for x in source.inputs)
    return size > max(stored, GROWTH_LIMIT)


RULES = (fold, fold_weight, unpack_for_other_readers)
