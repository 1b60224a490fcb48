"""The programs that `relayq.build` would run, made without loading them, and their memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq.backend.compiled import lower
from relayq.backend.control import CONTROL
from relayq.backend.cpu import CpuKernels
from relayq.backend.schedule import Scheduler, control_bodies, runs_natively, work_of
from relayq.errors import Error, listed
from relayq.export.bundle.extents import Extents, NeverRunsError, UnboundedError, extents_of
from relayq.export.bundle.sizes import Sizes, loop_results, sources_of, with_bounds
from relayq.export.bundle.state import Layout, StateSizes
from relayq.ir import ITEM, Function, Node, specialize
from relayq.kernels.cpu.isa import Isa
from relayq.passes.quantization.bounds import Bounds, with_range_check
from relayq.passes.simplification import Simplify
from relayq.runtime import abi
from relayq.runtime.expressions import at_most
from relayq.runtime.program import Guard, Program, capacity_of


class Full(Guard):
    """The next state must fit the room that it has."""


class Routine(NamedTuple):
    """What one of the bundle's functions runs."""

    program: Program
    arenas: Sequence[int]  # the most bytes that each needs


class Planned(NamedTuple):
    run: Routine
    step: Routine | None
    state: Layout | None
    bounds: Mapping[str, int]  # of the sizes that a caller passes
    extents: Extents
    checks_range: bool  # the first output is a range check's, which the caller does not get

    def output_bytes(self, index: int) -> int:
        itemsize = np.dtype(self.run.program.outputs[index].dtype).itemsize
        return math.prod(self.extents.outputs[index].shape) * itemsize

    @property
    def gives_shapes(self) -> bool:
        outputs = self.extents.outputs[self.checks_range :]
        return bool(self.bounds) or not all(extent.is_fixed for extent in outputs)


def plan(
    function: Function,
    sizes: Sizes,
    isa: Isa,
    threads: int,
    ranges: Sequence[Bounds] = (),
    state: StateSizes | None = None,
    zeros: Sequence[int] = (),
) -> Planned:
    """`zeros` are the codes for 0.0 of the inputs."""
    if ranges:
        function = with_range_check(function, ranges)
        pairs = [p._replace(output_index=p.output_index + 1) for p in state.pairs] if state else []
        state = state and state._replace(pairs=pairs)
    device = CpuKernels(isa, threads)
    scheduler = Scheduler(_lowered(function, sizes.fixed, device), device, given=sizes.fixed)
    bounds = {name: sizes.bounds[name] for name in scheduler.sizes}
    program = _program(scheduler, sizes, {})
    extents = _extents(scheduler.function, program, bounds, {})
    planned = Planned(Routine(program, extents.arenas), None, None, bounds, extents, bool(ranges))
    if not state:
        return planned

    feeds = {(pair.output_index, pair.input_index) for pair in state.pairs}
    extensions = dict(x for x in scheduler.extensions(state.appended).items() if x in feeds)
    inputs = list(zip(program.inputs, extents.inputs, zeros, strict=True))
    layout = Layout.of(state, sizes.fixed, inputs, list(extensions.values()))
    program = _with_room(_program(scheduler, sizes, extensions) if extensions else program, layout)
    arenas = _extents(scheduler.function, program, bounds, capacities(layout)).arenas
    return planned._replace(step=Routine(program, arenas), state=layout)


def capacities(layout: Layout) -> dict[str, int]:
    extended = ((x, x.axis) for x in layout.slots if x.axis is not None)
    return {capacity_of(slot.pair.input_index): slot.most[axis] for slot, axis in extended}


def _lowered(function: Function, given: Mapping[str, int], device: CpuKernels) -> Function:
    # Sizes stay symbolic as long as they do in process, or float layers might fuse differently.
    lowered = lower(function, device)
    has_control = any(node.op in CONTROL for node in lowered.nodes)
    if given and (has_control or _interpreted(lowered, given, device)):  # sizes may settle them
        lowered = lower(Simplify().run(specialize(function, given)), device)
    if nodes := _interpreted(lowered, given, device):
        names = dict.fromkeys(f"{node.op.name} at {node.label!r}" for node in nodes)
        raise Error(
            f"a bundle has no interpreter, and there is no compiled kernel for "
            f"{listed(names, 10, str)}; take the part that has kernels with relayq.cut, or "
            "--cut-inputs and --cut-outputs, and do the rest in C"
        )
    return lowered


def _interpreted(function: Function, given: Mapping[str, int], device: CpuKernels) -> list[Node]:
    found = []
    for node in work_of(function, given.keys()):
        for body in control_bodies(node):
            found += _interpreted(body, given, device)
        if not (node.op is ITEM or control_bodies(node) or runs_natively(node, device)):
            found.append(node)
    return found


def _program(scheduler: Scheduler, sizes: Sizes, extensions: Mapping[int, int]) -> Program:
    program = scheduler.program(extensions, typical=sizes.bounds)
    body = with_bounds(program.body, sizes.bounds, sources_of(scheduler.function))
    return dataclasses.replace(program, body=body)


def _with_room(program: Program, layout: Layout) -> Program:
    """With guards on the next state's shapes: before any step, unless the data decides them."""
    early: dict[object, Guard] = {}
    late: dict[object, Guard] = {}
    for slot in layout.slots:
        output = program.outputs[slot.pair.output_index]
        for size, most in zip(output.shape, slot.most, strict=True):
            if (fits := at_most(size, most)) != 1:
                problem = f"the state {slot.pair.input!r} has no room for a call's result"
                (late if output.is_late else early).setdefault(fits, Full(fits, problem))
    body = [*early.values(), *program.body, *late.values()]
    return dataclasses.replace(program, body=body)


def _extents(
    function: Function, program: Program, bounds: Mapping[str, int], exact: Mapping[str, int]
) -> Extents:
    ranges = {k: (0, most) for k, most in bounds.items()} | {k: (n, n) for k, n in exact.items()}
    try:
        extents = extents_of(program, ranges)
    except NeverRunsError as never:
        raise never.args[0].error(bounds) from None
    except UnboundedError as unbounded:
        raise _unbounded(function, program, unbounded.args) from None
    largest = [math.prod(x.shape) * abi.WORD for x in (*extents.inputs, *extents.outputs)]
    if max(sum(extents.arenas), *largest) > abi.OFFSET_MASK:
        raise Error("at these sizes the model needs more memory than any machine has")
    return extents


def _unbounded(function: Function, program: Program, suspects: Sequence[str]) -> Error:
    sources, results = sources_of(function), loop_results(program.body)
    for name in (each for suspect in suspects for each in (results.get(suspect), suspect)):
        if name is not None and (node := sources.get(name)):
            return Error(
                f"the data decides the size {name!r} in {node.op.name} at {node.label!r}, and "
                f"nothing bounds it; give max_shape={{{name!r}: most}}, or --max-shape on the "
                "command line"
            )
    return Error("at these sizes the model needs more memory than any machine has")
