"""Cut a function where it passes between kernels and the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from relayq.errors import listed
from relayq.ir import ITEM, Function, Node, substitute, variable
from relayq.passes.lowering.fuse import computed_nodes


class Stage(NamedTuple):
    """A part of a function, as a function of its own, and the nodes that cross its borders."""

    function: Function
    inputs: list[Node]
    outputs: list[Node]
    is_native: bool

    @property
    def label(self) -> str:
        """Its first few operators, without the work on constants that serves them."""
        changing = computed_nodes(self.function)
        nodes = (n for n in self.function.nodes[len(self.inputs) :] if n in changing)
        names = dict.fromkeys(f"{n.op.name} {n.label}" for n in nodes if n.op is not ITEM)
        return listed(names, 3, str)


def split(function: Function, runs_natively: Callable[[Node], bool]) -> list[Stage]:
    """Stages in order. Each repeats the constants that it needs."""
    changing, outputs = computed_nodes(function), set(function.outputs)
    computed = [node for node in function.nodes[len(function.params) :] if node in changing]
    runs = _alternating_runs(computed, runs_natively)
    if all(native for native, _ in runs):
        return [Stage(function, list(function.params), list(function.outputs), True)]
    stages = []
    for is_native, nodes in runs:
        members = set(nodes)
        leaving = [n for n in nodes if n in outputs or not members.issuperset(function.readers[n])]
        entering = (x for node in nodes for x in node.inputs if x in changing and x not in members)
        stages.append(_stage(list(dict.fromkeys(entering)), leaving, is_native))
    if steady := [node for node in function.outputs if node not in changing]:
        stages.append(_stage([], steady, is_native=True))
    return stages


def _alternating_runs(
    nodes: list[Node], runs_natively: Callable[[Node], bool]
) -> list[tuple[bool, list[Node]]]:
    """Each node joins the first run of its kind that has its inputs, so that the runs are few.

    An item is of its operator's kind, and so stays beside it: only tensors cross a border.
    """
    runs: list[tuple[bool, list[Node]]] = []
    places: dict[Node, int] = {}
    for node in nodes:
        is_native = runs_natively(node)
        place = max((places.get(x, 0) for x in node.inputs), default=0)
        if runs and runs[place][0] != is_native:
            place += 1
        if place == len(runs):
            runs.append((is_native, []))
        runs[place][1].append(node)
        places[node] = place
    return runs


def _stage(inputs: list[Node], outputs: list[Node], is_native: bool) -> Stage:
    params = {node: variable(node.name, node.tensor) for node in inputs}
    function = Function(params.values(), substitute(outputs, params))
    return Stage(function, inputs, outputs, is_native)
