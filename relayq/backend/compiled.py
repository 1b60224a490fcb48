"""A function that is ready to run at any size."""

from __future__ import annotations

import collections
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from relayq.backend.device import Abilities, Device, Plan
from relayq.backend.schedule import Scheduler, control_bodies, runs_natively
from relayq.backend.stages import Stage, split
from relayq.ir import (
    Array,
    Function,
    Fusion,
    IRModule,
    Node,
    check_conditions,
    map_functions,
    transform,
)
from relayq.ops.fallback import warm_up
from relayq.ops.interpreter import run_nodes
from relayq.passes.base import Pass, Sequential
from relayq.passes.lowering import (
    ComputeUsedRows,
    ConvertLayout,
    FuseOps,
    FuseRotary,
    GroupQueries,
    LowerAssignments,
    LowerRescales,
    NarrowMasks,
    UnpackWeights,
)
from relayq.passes.simplification import EliminateCommonSubexpr, FoldConstant, Simplify
from relayq.runtime.executor import INTERPRETER, StepTime, for_kernels
from relayq.runtime.growing import Growing
from relayq.runtime.shapes import KnownSizes, bind_sizes, named_sizes


def lower(function: Function, device: Abilities) -> Function:
    def can_fuse(node: Node) -> bool:
        if node.op.fusion is Fusion.ELEMENTWISE:
            return device.has_formula(node)
        return device.kernel_for(node) is not None

    passes: list[Pass] = [
        UnpackWeights(has_kernel=device.kernel_for),
        Simplify(),
        LowerAssignments(),
        NarrowMasks(),
        LowerRescales(),
        ComputeUsedRows(),
        GroupQueries(),
        FuseRotary(),
        ConvertLayout(),
        *device.layout_passes,
        FoldConstant(),
        EliminateCommonSubexpr(),
        FuseOps(can_fuse),
    ]

    def with_bodies_lowered(old: Node, inputs: Sequence[Node]) -> Node:
        node = old.with_inputs(inputs)
        return (
            map_functions(node, lambda body: lower(body, device)) if control_bodies(node) else node
        )

    return transform(Sequential(passes)(IRModule.from_expr(function)).main, with_bodies_lowered)


class NativeStage:
    """Kernels and views alone: one native call, at any size."""

    def __init__(self, function: Function, device: Device, around: Iterable[str]) -> None:
        self._scheduler = Scheduler(function, device, around)
        self._device = device
        self.program = self._scheduler.program()
        self.run = device.link(self.program)

    def extending(self, axes: Mapping[int, int]) -> tuple[Plan, set[int]]:
        """A plan that extends inputs in place along these axes, and the inputs that it can."""
        if not (self._device.has_control and (found := self._scheduler.extensions(axes))):
            return self.run, set()
        return self._device.link(self._scheduler.program(found)), set(found.values())


class Compiled:
    """Native stages, with the interpreter between them for operators that have no kernel.

    The function is lowered already. `around` are the symbols of the one that encloses it.
    """

    def __init__(self, function: Function, device: Device, around: Iterable[str] = ()) -> None:
        self._device = device
        self._function = function
        self._dtypes = [np.dtype(param.dtype) for param in function.params]
        self._stages = split(function, lambda node: runs_natively(node, device))
        self.native: dict[Function, NativeStage] = {}
        self._bodies: dict[Function, Compiled] = {}
        known = [*around, *named_sizes(param.type for param in function.params)]
        for stage in self._stages:
            if stage.is_native:
                self.native[stage.function] = NativeStage(stage.function, device, known)
            for node in stage.function.nodes:
                if not stage.is_native:
                    warm_up(node)
                    self._bodies |= {x: Compiled(x, device, known) for x in control_bodies(node)}
                known += [name for name in named_sizes([node.type]) if name not in known]
        self._whole = self.native.get(function)
        self.is_native = self._whole is not None
        self._extending: dict[Hashable, tuple[Plan, set[int]]] = {}

    def __call__(
        self,
        arrays: Sequence[Array],
        sizes: KnownSizes | None = None,
        times: list[StepTime] | None = None,
    ) -> list[Array]:
        """`sizes` are those of an enclosing function. `times` collects the time of each step."""
        if self._whole is not None and Growing in map(type, arrays):
            return self._extend(self._whole, arrays, times)
        arrays = list(map(for_kernels, arrays, self._dtypes))
        if self._whole is not None:
            return self._whole.run(arrays, sizes and dict(sizes), times)
        arrays = list(map(self._device.to_host, arrays))
        sizes = dict(sizes or {})
        bind_sizes([param.tensor for param in self._function.params], arrays, sizes)
        check_conditions(self._function.conditions, sizes)
        values: dict[Node, Array] = dict(zip(self._function.params, arrays, strict=True))
        uses = collections.Counter(x for stage in self._stages for x in stage.inputs)
        uses.update(self._function.outputs)
        for stage in self._stages:
            inputs, known = [values[x] for x in stage.inputs], len(sizes)
            values.update(zip(stage.outputs, self._run(stage, inputs, sizes, times), strict=True))
            if len(sizes) > known:
                check_conditions(self._function.conditions, sizes)
            uses.subtract(stage.inputs)
            for x in stage.inputs:
                if not uses[x]:
                    del values[x]
        # The interpreter's results may share memory with an input, a constant or each other.
        return [values[output].copy() for output in self._function.outputs]

    def _extend(
        self, stage: NativeStage, arrays: Sequence[Any], times: list[StepTime] | None
    ) -> list[Array]:
        """Each output that extends a `Growing` input is `Growing` too."""
        axes = tuple([(i, x.axis) for i, x in enumerate(arrays) if type(x) is Growing])
        if axes not in self._extending:  # a model's streams all ask for the same
            self._extending[axes] = stage.extending(dict(axes))
        plan, kept = self._extending[axes]
        pairs = enumerate(zip(arrays, self._dtypes, strict=True))
        return plan([x if i in kept else for_kernels(x, t) for i, (x, t) in pairs], None, times)

    def _run(
        self, stage: Stage, inputs: list[Array], sizes: KnownSizes, times: list[StepTime] | None
    ) -> list[Array]:
        if stage.is_native:
            arrays = [for_kernels(array, array.dtype) for array in inputs]
            return self.native[stage.function].run(arrays, sizes, times)
        in_bodies = 0.0

        def run_body(body: Function, arrays: Sequence[Array], known: KnownSizes) -> list[Array]:
            nonlocal in_bodies
            entered = time.perf_counter()
            results = self._bodies[body](arrays, known, times)
            in_bodies += time.perf_counter() - entered
            return results

        start = time.perf_counter()
        outputs = run_nodes(stage.function, inputs, sizes, run_body)
        if times is not None:
            own = time.perf_counter() - start - in_bodies
            times.append(StepTime(stage.label, INTERPRETER, own, 0))
        return outputs
