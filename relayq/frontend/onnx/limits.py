"""Limits on nesting, which lets a file of a few kilobytes stand for billions of nodes."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from relayq.errors import Error
from relayq.frontend.onnx import functions
from relayq.ir.types import require
from relayq.ir.verifier import MAX_NESTING

# Those that inlining and unrolling make. What the file spells out is not counted.
MAX_MADE_NODES = 100_000
MAX_LOOP_NESTING = 8
# Each converts the rest of a graph twice.
MAX_FORKS = 64
_LOOPS = ("Loop", "Scan", "SequenceMap")

# The graphs that a call gives a function as attributes, each with those that it can name itself.
_Graphs: TypeAlias = Mapping[str, tuple[GraphProto, "_Graphs"]]


def require_few(count: int, what: str) -> None:
    if count > MAX_MADE_NODES:
        raise Error(f"{what} would make over {MAX_MADE_NODES:,} nodes, which is the limit")


def require_modest_nesting(
    nodes: Iterable[NodeProto], local: Mapping[functions.Key, FunctionProto]
) -> None:
    """Walks the nodes as the import would, but converts none, and stops at the first limit."""
    made = 0

    def visit(
        nodes: Iterable[NodeProto], given: _Graphs, depth: int, loops: int, inlined: bool
    ) -> None:
        nonlocal made
        require(
            depth <= MAX_NESTING,
            f"graphs and functions nest without end, or past the limit of {MAX_NESTING} levels",
        )
        require(
            loops <= MAX_LOOP_NESTING,
            f"loops nest over {MAX_LOOP_NESTING} deep, which is the limit",
        )
        for node in nodes:
            made += inlined
            require_few(made, "inlining the model's functions")
            graphs = _graphs(node.attribute, given)
            if function := local.get(functions.key(node)):
                passed = {**_graphs(function.attribute_proto, {}), **graphs}
                visit(function.node, passed, depth + 1, loops, True)
            else:
                for graph, known in graphs.values():
                    visit(graph.node, known, depth + 1, loops + (node.op_type in _LOOPS), inlined)

    visit(nodes, {}, 0, 0, False)


def _graphs(attrs: Iterable[AttributeProto], given: _Graphs) -> _Graphs:
    return {
        attr.name: given.get(attr.ref_attr_name, (attr.g, given))
        for attr in attrs
        if attr.HasField("g") or attr.ref_attr_name in given
    }
