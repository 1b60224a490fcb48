"""The noise that each layer alone adds to the outputs, in each of its formats."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import (
    Array,
    Function,
    Node,
    TensorType,
    dims,
    substitute,
    variable,
    walk,
)
from relayq.ops.formats import FLOAT32, Format
from relayq.passes.lowering.fuse import varying_nodes
from relayq.passes.quantization.layers import nested_nodes
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.simplification import FoldConstant
from relayq.tuning import costs
from relayq.tuning.checking import Checker
from relayq.tuning.compared import compared_tensors
from relayq.tuning.constants import (
    FEWEST_SENSITIVITY_SAMPLES,
    MOST_SENSITIVITY_SAMPLES,
    MOST_UNITS,
    SENSITIVITY_WORK,
)
from relayq.tuning.layerwise import LayerwiseSimulation, Site, Step
from relayq.tuning.noise import Errors, measure, pooled
from relayq.tuning.running import compiled, showing

# Each part of the graph is compiled once, and its runs start from the tensors that reach it.
_PARTS = 8


class Unit(NamedTuple):
    """Layers that change formats together: one, or several in a large model."""

    steps: tuple[Step, ...]  # the format of each, from now to the most precise
    noises: tuple[Array, ...] = ()  # of each step, as `Noise.ratios`


def sensitivities(
    simulation: LayerwiseSimulation,
    candidates: Mapping[Site, Sequence[Format]],
    checker: Checker,
    sizes: Mapping[str, int],
    advance: Callable[[float], object],
    by_kind: bool = False,
) -> list[Unit]:
    """Candidates start at their site's present format. `advance` is told the share done.

    In a stack of equal blocks, a layer is more like those of its kind than like its neighbours.
    """
    function, names = simulation.function, list(candidates)
    runs = sum(each.is_integer for name in names for each in candidates[name])
    # A run starts halfway through the graph on average, and has some layers twice.
    each = 0.7 * costs.run_cost((node for node, _ in nested_nodes(function)), FLOAT32, sizes)
    affordable = SENSITIVITY_WORK / each / max(runs, 1)
    count = int(np.clip(affordable, FEWEST_SENSITIVITY_SAMPLES, MOST_SENSITIVITY_SAMPLES))
    together = max(math.ceil(count / affordable), math.ceil(len(names) / MOST_UNITS), 1)
    kinds = _kinds(simulation.sites(), names) if by_kind else [names]
    runs_of_sites = (
        kind[n : n + together] for kind in kinds for n in range(0, len(kind), together)
    )
    units = [_unit(some, candidates) for some in runs_of_sites]
    measured, step = [], max(math.ceil(len(units) / _PARTS), 1)
    for start in range(0, len(units), step):
        part = units[start : start + step]
        measured += _measured(function, part, simulation, checker, checker.samples[:count])
        advance(len(part) / len(units))
    return measured


def _kinds(nodes: Mapping[Site, Sequence[Node]], names: Sequence[Site]) -> list[list[Site]]:
    alike: dict[object, list[Site]] = {}
    for name in names:
        node = nodes[name][0]
        alike.setdefault((node.op, *(x.type for x in node.inputs)), []).append(name)
    return list(alike.values())


def _unit(names: Sequence[Site], candidates: Mapping[Site, Sequence[Format]]) -> Unit:
    """Lists of different lengths are aligned at their most precise formats."""
    height = max(len(candidates[name]) for name in names)
    return Unit(
        tuple(
            {name: candidates[name][max(len(candidates[name]) - left, 0)] for name in names}
            for left in range(height, 0, -1)
        )
    )


def _measured(
    function: Function,
    units: Sequence[Unit],
    simulation: LayerwiseSimulation,
    checker: Checker,
    samples: Sequence[Sample],
) -> list[Unit]:
    steps = [step for unit in units for step in unit.steps]
    selector = variable("step", TensorType((), "int64"))
    compared = Function(function.params, compared_tensors(function))
    switched = simulation.switched(compared, selector, steps)
    entries = _entries(switched, selector)
    params = [variable(None, x.tensor) for x in entries]
    outputs = substitute(switched.outputs, dict(zip(entries, params, strict=True)))
    run = compiled(FoldConstant().run(Function([*switched.params, *params], outputs)))
    before = showing(function, entries)
    active = [n for n, step in enumerate(steps) if any(x.is_integer for x in step.values())]
    errors: list[list[list[Errors | None]]] = [[] for _ in steps]
    for sample in samples:
        kept = list(map(np.ascontiguousarray, before(sample.inputs)))
        for n in active:
            results = run([*sample.inputs, np.array(n, np.int64), *kept])
            errors[n].append(measure(checker.signals, sample.results, results))
    each = (pooled(len(checker.signals), rows).ratios for rows in errors)
    return [unit._replace(noises=tuple(next(each) for _ in unit.steps)) for unit in units]


def _entries(switched: Function, selector: Node) -> list[Node]:
    """The tensors that no step changes and that the changed ones read, if a run can start there."""
    changed, varying = {selector}, varying_nodes(switched)
    for node in switched.nodes:
        if node in varying and (selector in node.inputs or not changed.isdisjoint(node.inputs)):
            changed.add(node)
    given = {name for x in switched.params for size in x.shape for name in dims.symbols(size)}
    read = [x for node in walk(switched.outputs) if node in changed for x in node.inputs]
    entries = [
        x
        for x in dict.fromkeys([*read, *switched.outputs])
        if x in varying and x not in changed and x not in switched.params
    ]
    # A size that depends on data is known only inside the run that reveals it.
    is_plain = all(node.op.pure for node in switched.nodes[len(switched.params) :])
    fits = all(isinstance(x.type, TensorType) and _symbols(x) <= given for x in entries)
    return entries if is_plain and fits else []


def _symbols(node: Node) -> set[str]:
    return {name for size in node.shape for name in dims.symbols(size)}
