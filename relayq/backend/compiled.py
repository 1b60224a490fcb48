"""A function that is ready to run at any size."""

from __future__ import annotations

import collections
import time
from collections.abc import Hashable, Sequence

import numpy as np

from relayq.backend.device import Device, Plan
from relayq.backend.schedule import Scheduler, runs_natively
from relayq.backend.stages import Stage, split
from relayq.ir import Array, Function, Fusion, IRModule, Node, check_conditions
from relayq.ops.fallback import warm_up
from relayq.ops.interpreter import KnownSizes, bind_sizes, run_nodes
from relayq.passes.base import Pass, Sequential
from relayq.passes.lowering import (
    ComputeUsedRows,
    ConvertLayout,
    FuseOps,
    LowerAssignments,
    LowerRescales,
)
from relayq.passes.simplification import EliminateCommonSubexpr, FoldConstant, Simplify
from relayq.runtime import system
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.executor import INTERPRETER, StepTime

# A plan is the table of steps for one set of sizes. It holds no weights and no arena.
MAX_PLANS, MAX_PLAN_BYTES = 256, 32 << 20
_STEP_BYTES = 512  # about what one step's words and notes take
_plans_lock = system.lock_that_delays_fork()


def lower(function: Function, device: Device) -> Function:
    def can_fuse(node: Node) -> bool:
        if node.op.fusion is Fusion.ELEMENTWISE:
            return device.has_formula(node)
        return device.kernel_for(node) is not None

    passes: list[Pass] = [
        Simplify(),
        LowerAssignments(),
        LowerRescales(),
        ComputeUsedRows(),
        ConvertLayout(),
        *device.layout_passes,
        FoldConstant(),
        EliminateCommonSubexpr(),
        FuseOps(can_fuse),
    ]
    return Sequential(passes)(IRModule.from_expr(function)).main


class NativeStage:
    """Kernels and views alone: one native call."""

    def __init__(self, function: Function, device: Device) -> None:
        self._scheduler = Scheduler(function, device)
        self._device = device
        self._types = [param.tensor for param in function.params]
        self._plans: collections.OrderedDict[Hashable, tuple[Plan, int]]
        self._plans = collections.OrderedDict()

    def __call__(
        self, arrays: Sequence[Array], sizes: KnownSizes, times: list[StepTime] | None
    ) -> list[Array]:
        return self.plan(arrays, sizes)(arrays, times)

    def plan(self, arrays: Sequence[Array], sizes: KnownSizes) -> Plan:
        key = (*[array.shape for array in arrays], *sizes.items())
        with _plans_lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key][0]
        known = dict(sizes)
        bind_sizes(self._types, arrays, known)
        program = self._scheduler.program(known)
        plan, size = (
            self._device.link(program),
            program.table_bytes + _STEP_BYTES * len(program.steps),
        )
        with _plans_lock:
            kept = sum(nbytes for _, nbytes in self._plans.values())
            while self._plans and (len(self._plans) >= MAX_PLANS or kept + size > MAX_PLAN_BYTES):
                _, (_, nbytes) = self._plans.popitem(last=False)
                kept -= nbytes
            self._plans[key] = plan, size
        return plan


class Compiled:
    """Native stages, with the interpreter between them for operators that have no kernel."""

    def __init__(self, function: Function, device: Device) -> None:
        self._device = device
        self._function = lower(function, device)
        self._dtypes = [np.dtype(param.dtype) for param in function.params]
        self._stages = split(self._function, lambda node: runs_natively(node, device))
        self.native = {
            stage.function: NativeStage(stage.function, device)
            for stage in self._stages
            if stage.is_native
        }
        interpreted = [n for s in self._stages if not s.is_native for n in s.function.nodes]
        for node in interpreted:
            warm_up(node)
        attrs = (a for node in interpreted for a in node.attrs.values())
        self._bodies = {
            body: Compiled(body, device) for body in attrs if isinstance(body, Function)
        }
        self._whole = self.native.get(self._function)
        self.is_native = self._whole is not None

    def __call__(
        self,
        arrays: Sequence[Array],
        sizes: KnownSizes | None = None,
        times: list[StepTime] | None = None,
    ) -> list[Array]:
        """`sizes` are those of an enclosing function. `times` collects the time of each step."""
        arrays = list(map(_for_kernels, arrays, self._dtypes))
        if self._whole is not None:
            return self._whole(arrays, sizes or {}, times)
        arrays = list(map(self._device.to_host, arrays))
        sizes = dict(sizes or {})
        bind_sizes([param.tensor for param in self._function.params], arrays, sizes)
        check_conditions(self._function.conditions, sizes)
        values: dict[Node, Array] = dict(zip(self._function.params, arrays, strict=True))
        uses = collections.Counter(x for stage in self._stages for x in stage.inputs)
        uses.update(self._function.outputs)
        for stage in self._stages:
            inputs = [values[x] for x in stage.inputs]
            values.update(zip(stage.outputs, self._run(stage, inputs, sizes, times), strict=True))
            if not stage.is_native:  # it may have revealed a size
                check_conditions(self._function.conditions, sizes)
            uses.subtract(stage.inputs)
            for x in stage.inputs:
                if not uses[x]:
                    del values[x]
        # The interpreter's results may share memory with an input, a constant or each other.
        return [values[output].copy() for output in self._function.outputs]

    def _run(
        self, stage: Stage, inputs: list[Array], sizes: KnownSizes, times: list[StepTime] | None
    ) -> list[Array]:
        if stage.is_native:
            arrays = [_for_kernels(array, array.dtype) for array in inputs]
            return self.native[stage.function](arrays, sizes, times)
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


def _for_kernels(array: Array, dtype: np.dtype[np.generic]) -> Array:
    if isinstance(array, DeviceArray):
        return array
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.array(array, dtype, order="C")
