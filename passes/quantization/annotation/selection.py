"""What the options keep in float, or at another precision."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator

from relayq import ops
from relayq.errors import Error, suggest
from relayq.ir import Function, Fusion, Node, Origin
from relayq.ir.node import operators
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import Layer, find_layers, is_layer, nested_nodes, relay_name

_Index = dict[str, set[Node]]


def skipped_nodes(function: Function, config: QConfig) -> dict[Node, str]:
    """The nodes that the options keep in float, each with a sentence that says why."""
    layers = find_layers(function)
    skipped: dict[Node, str] = {}
    if config.skip or config.debug_enabled_ops is not None:
        skipped = _by_pattern(function, layers, config)
    fixed = fixed_precisions(function, config).items()
    skipped |= {node: why for node, (precision, why) in fixed if precision == "float32"}
    convolutions = [layer for layer in layers if layer.kind == "nn.conv2d"]
    for index, layer in enumerate(convolutions):
        if index in config.skip_conv_layers:
            skipped[layer.nodes[-1]] = f"skip_conv_layers has its index, {index}."
    for layer in layers:
        if config.skip_dense_layer and layer.nodes[-1].op is ops.dense:
            skipped[layer.nodes[-1]] = "skip_dense_layer is set."
    return skipped


def fixed_precisions(function: Function, config: QConfig) -> dict[Node, tuple[str, str]]:
    """What `precision` asks of each node, with a sentence that says so. The last pattern wins."""
    if not config.precision:
        return {}
    names = _Names(function, find_layers(function))
    return {
        node: (precision, f"It matches {pattern!r} in precision.")
        for pattern, precision in config.precision
        for node in names.matching(pattern, "precision")
    }


def _by_pattern(function: Function, layers: list[Layer], config: QConfig) -> dict[Node, str]:
    names = _Names(function, layers)
    skipped = {
        node: f"It matches {pattern!r} in skip."
        for pattern in config.skip
        for node in names.matching(pattern, "skip")
    }
    if config.debug_enabled_ops is not None:
        enabled = set().union(*map(names.of_kind, config.debug_enabled_ops))
        others = set().union(*names.kinds.values()) - enabled
        skipped.update(dict.fromkeys(others, "Its operator is not in debug_enabled_ops."))
    return skipped


class _Names:
    """All that a user may call a node. A layer is represented by its last node."""

    def __init__(self, function: Function, layers: list[Layer]) -> None:
        self.layers: _Index = {}
        self.tensors: _Index = {}
        self.kinds: _Index = {}
        for layer in layers:
            node = layer.nodes[-1]
            _enter(self.layers, _own_names(node), node)
            _enter(self.kinds, _kinds(node), node)
            for member in _tail(node, layer.function):
                _enter(self.tensors, _own_names(member), node)
        tails = set(self.tensors)
        parts = {layer.origin for layer in layers}  # a layer's bias is no operation of its own
        for node, _ in nested_nodes(function):
            if node.inputs and not is_layer(node) and node.origin not in parts:
                _enter(self.tensors, _own_names(node) - tails, node)
                _enter(self.kinds, _kinds(node), node)

    def matching(self, pattern: str, option: str) -> set[Node]:
        found = (
            self.layers.get(pattern)
            or self.tensors.get(pattern)
            or self.kinds.get(_spelling(pattern))
            or _glob(self.layers, pattern)
            or _glob(self.tensors, pattern)
            or _glob(self.kinds, _spelling(pattern))
        )
        if not found:
            hint = suggest(pattern, [*self.layers, *self.kinds])
            raise Error(
                f"{option} has {pattern!r}, which matches no layer, tensor or kind of operator in "
                f"this model (relayq.layers(mod) lists its layers){hint}"
            )
        return found

    def of_kind(self, kind: str) -> set[Node]:
        """A list of kinds may serve many models, so only a name that no operator has is wrong."""
        known = {*self.kinds, *(_spelling(op.name) for op in operators())}
        spelled = _spelling(kind)
        if not {spelled, re.sub("[123]d", "", spelled)} & known and not kind.startswith("nn."):
            hint = suggest(kind, known)
            raise Error(f"debug_enabled_ops has {kind!r}, which is no operator{hint}")
        return self.kinds.get(spelled, set())


def _enter(index: _Index, keys: set[str], node: Node) -> None:
    for key in keys:
        index.setdefault(key, set()).add(node)


def _glob(index: _Index, pattern: str) -> set[Node]:
    return {node for key in index if fnmatch.fnmatchcase(key, pattern) for node in index[key]}


def _own_names(node: Node) -> set[str]:
    second = node.attrs.get("second_origin")  # attention stands for two layers
    sources = [node.origin, Origin(*second) if second else None]
    names = {node.name, *(name for s in sources if s for name in (s.layer, s.alias))}
    return {name for name in names if name}


def _kinds(node: Node) -> set[str]:
    source = [node.origin.op] if node.origin else []
    return set(map(_spelling, [node.op.name, relay_name(node), *source]))


def _spelling(kind: str) -> str:
    """One spelling for "ConvTranspose", "nn.conv_transpose" and "conv_transpose"."""
    return kind.lower().removeprefix("nn.").replace("_", "")


def _tail(node: Node, function: Function) -> Iterator[Node]:
    """The elementwise operators that alone follow a layer, up to one that joins two tensors."""
    while len(readers := set(function.readers[node])) == 1:
        node = readers.pop()
        if node.op.fusion is not Fusion.ELEMENTWISE:
            return
        yield node
        if sum(not operand.is_const for operand in node.inputs) > 1:
            return
