"""Which parts of a float64 model compute in float32: its layers, and what they alone feed.

Layers are fast, and are quantized, only in float32. The arithmetic before them keeps every digit,
since inputs may be times or coordinates, and so do the sums that turn results back into those.
"""

from collections.abc import Mapping

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.ir import VAR, Array, Function, Node, Op, Role, TensorType, map_functions
from relayq.ops import control, dynamic, fallback

_SINGLE = np.finfo(np.float32)
# Their attributes fix the types of their operands and results.
_TYPED = (control.if_, control.loop, fallback.reference, dynamic.measure)
_LINEAR: tuple[Op, ...] = (
    ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative, ops.cast, ops.where, ops.less,
    ops.less_equal, ops.equal, ops.reshape, ops.transpose, ops.strided_slice, ops.concatenate,
)  # fmt: skip


def with_float32_layers(function: Function, params: Mapping[str, Array]) -> Function:
    """The types of the inputs and outputs do not change."""
    narrow = _narrow_nodes(function, params)
    new = {param: param for param in function.params}
    casts: dict[Node, Node] = {}

    def read(old: Node, reader: Node, in_float32: bool) -> Node:
        if not (isinstance(old.type, TensorType) and _is_wide(old)):
            return new[old]
        if (old in narrow) == in_float32:
            return new[old]
        if old not in casts:
            cast = compose.cast(new[old], "float32" if in_float32 else "float64")
            casts[old] = cast.replace(origin=old.origin or reader.origin)
        return casts[old]

    for node in function.nodes[len(function.params) :]:
        rebuilt = node.with_inputs([read(x, node, node in narrow) for x in node.inputs])
        new[node] = map_functions(rebuilt, lambda body: with_float32_layers(body, {}))
    return function.with_outputs([read(node, node, False) for node in function.outputs])


def _narrow_nodes(function: Function, params: Mapping[str, Array]) -> set[Node]:
    last_sums = _last_sums(function)
    steady: dict[Node, bool] = {}  # for what depends on no input, whether float32 holds it
    narrow: set[Node] = set()
    for node in function.nodes:
        wide = list(filter(_is_wide, node.inputs))
        holds = all(map(_fits, node.attrs.values())) and all(steady.get(x, True) for x in wide)
        if node.op is VAR:
            if node.label in params:
                steady[node] = _fits(params[node.label])
        elif node.op.pure and all(x in steady for x in node.inputs):
            steady[node] = holds
        elif holds and node.op not in _TYPED and node not in last_sums:
            varying = [x for x in wide if x not in steady]
            has_weights = node.op is not ops.attention and len(varying) < len(wide)
            is_layer = node.op.quantization is Role.LAYER and has_weights
            if is_layer or (varying and narrow.issuperset(varying)):
                narrow.add(node)
    return narrow


def _last_sums(function: Function) -> set[Node]:
    """The nodes from which nothing but linear steps and comparisons lead to the outputs."""
    found: set[Node] = set()
    for node in reversed(function.nodes):
        if node.op in _LINEAR and found.issuperset(function.readers[node]):
            found.add(node)
    return found


def _is_wide(node: Node) -> bool:
    kinds = node.type if isinstance(node.type, tuple) else (node.type,)
    return any(kind.dtype == "float64" for kind in kinds)


def _fits(value: object) -> bool:
    """Judged by the largest magnitude: beside that, smaller ones may round to zero."""
    if not isinstance(value, float | np.ndarray) or np.result_type(value) != np.float64:
        return True
    magnitudes = np.abs(np.asarray(value))
    largest = float(np.max(magnitudes, where=np.isfinite(magnitudes), initial=0))
    return largest == 0 or float(_SINGLE.tiny) <= largest <= float(_SINGLE.max)
