"""Group operators into kernels: at most one anchor, and the elementwise work that follows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from relayq import ops
from relayq.ir import Function, Fusion, Node, substitute, transform, variable
from relayq.ir.types import symbols_in
from relayq.ops import qnn
from relayq.ops.fusion import fused, fused_quantize_rows
from relayq.passes.base import FunctionPass

# A kernel repeats its epilogue for every register of a tile, so this bounds the compile time.
MAX_GROUP = 24


@dataclass(frozen=True, repr=False)
class FuseOps(FunctionPass):
    """Make one node of each kernel. `can_fuse` says which nodes the back end has code for."""

    can_fuse: Callable[[Node], bool] = lambda node: True

    def run(self, function: Function) -> Function:
        groups = self._groups(function)
        new: dict[Node, Node] = {param: param for param in function.params}
        inside = {node for members in groups.values() for node in members}

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            if old in groups:
                new[old] = _fuse(groups[old][::-1], new)
            elif joined := self._with_producer(old, inputs, function):
                new[old] = joined
            else:
                new[old] = old if old in inside else old.with_inputs(inputs)
            return new[old]

        return transform(function, visit)

    def _with_producer(self, node: Node, inputs: Sequence[Node], whole: Function) -> Node | None:
        """Per-row codes, made by the kernel whose floats nothing else reads."""
        if node.op is not qnn.quantize_rows or inputs[0].op is not fused:
            return None
        (floats,) = node.inputs
        if len(whole.readers[floats]) > 1 or floats in whole.outputs:
            return None
        joined = inputs[0].replace(op=fused_quantize_rows)
        return joined if self.can_fuse(joined) else None

    def _groups(self, function: Function) -> dict[Node, list[Node]]:
        """The members of each group, last first, by its last."""
        groups: dict[Node, list[Node]] = {}
        roots: dict[Node, Node] = {}
        ends, computed = {*function.outputs, *_narrow_ends(function)}, computed_nodes(function)
        for node in reversed(function.nodes):
            if node not in computed or node.op.fusion is Fusion.OPAQUE or not self.can_fuse(node):
                continue
            readers = function.readers[node]
            root, *others = {roots.get(reader) for reader in readers} or {None}
            if root is None or others or node in ends or not _joins(node, readers, groups[root]):
                root = node
            roots[node] = root
            groups.setdefault(root, []).append(node)
        return groups


def varying_nodes(function: Function) -> set[Node]:
    """The nodes whose values can change between calls with inputs of one shape."""
    varying: set[Node] = set()
    for node in function.nodes:
        if not node.op.pure or not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying


def computed_nodes(function: Function, fixed: Set[str] = frozenset()) -> set[Node]:
    """Those, and the nodes whose values change with symbols that are not `fixed`."""
    computed: set[Node] = set()
    for node in function.nodes:
        is_varying = not node.op.pure or not computed.isdisjoint(node.inputs)
        if is_varying or not symbols_in(tuple(node.attrs.values())) <= fixed:
            computed.add(node)
    return computed


def _narrow_ends(function: Function) -> Iterator[Node]:
    """Where the results of two anchors meet, one goes through memory: the one with fewer bytes."""
    narrowest: dict[Node, Node] = {}  # the best place to stop on the way from an anchor to a node
    for node in function.nodes:
        if node.op.fusion is Fusion.ANCHOR:
            narrowest[node] = node
        elif node.op.fusion is Fusion.ELEMENTWISE:
            alone = (x for x in node.inputs if x in narrowest and len(function.readers[x]) == 1)
            if stops := [narrowest[x] for x in alone if x.shape == node.shape]:
                widest = max(reversed(stops), key=_itemsize)
                yield from (
                    stop for stop in stops if stop is not widest and _is_narrow(stop, widest)
                )
                narrowest[node] = min(node, widest, key=_itemsize)


def _is_narrow(stop: Node, widest: Node) -> bool:
    """Of two sets of codes, either is smaller than the sums that it was made from."""
    return _itemsize(stop) < _itemsize(widest) or _itemsize(stop) == 1


def _itemsize(node: Node) -> int:
    return np.dtype(node.dtype).itemsize


def _joins(node: Node, readers: Sequence[Node], members: list[Node]) -> bool:
    for reader in readers:
        if reader.op.fusion is Fusion.ANCHOR or node in reader.inputs[_data_count(reader) :]:
            return False
    same_shape = node.shape == members[0].shape
    if node.op.fusion is Fusion.ANCHOR:
        return same_shape and all(member.op.fusion is not Fusion.ANCHOR for member in members)
    # Only a cast is cheap enough to repeat for every element that it is broadcast to.
    return len(members) < MAX_GROUP and (same_shape or node.op is ops.cast)


def _data_count(node: Node) -> int:
    return len(node.inputs) if node.op.data_inputs is None else node.op.data_inputs


def _fuse(members: list[Node], new: dict[Node, Node]) -> Node:
    """The anchor's inputs come first, with parameters of their own."""
    anchors = [node for node in members if node.op.fusion is Fusion.ANCHOR]
    inputs = [x for anchor in anchors for x in anchor.inputs]
    params = [variable(None, x.tensor) for x in inputs]
    inner = {anchor: anchor.with_inputs(params) for anchor in anchors}
    for x in (x for node in members if node not in anchors for x in node.inputs):
        if x not in inner and x not in members:
            inner[x] = variable(None, x.tensor)
            inputs.append(x)
            params.append(inner[x])
    root = members[-1]
    body = Function(params, substitute([root], inner))
    origin = (anchors or [root])[0].origin
    return Node(fused, [new[x] for x in inputs], {"body": body}, root.name, origin)
