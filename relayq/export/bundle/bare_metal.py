"""A microcontroller's object: a function for each step, their constants, and the entry points."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from relayq.backend.bare_metal import Schedule, Step
from relayq.backend.cache import COMPILING
from relayq.backend.overlap import ALIGNMENT, size_of
from relayq.errors import Error, listed
from relayq.export.bundle.core_state import State
from relayq.export.bundle.native import Status
from relayq.export.bundle.statuses import Statuses
from relayq.export.bundle.tensors import Tensor
from relayq.kernels.common.values import Value
from relayq.kernels.mcu.builder import CONSTANTS, POINTER, WORD, Builder, Constants
from relayq.kernels.mcu.cores import Core
from relayq.runtime.program import Buffer, Storage

_INT = ir.IntType(32)
# What every toolchain has: the compiler's own helpers, such as for a division, and these two.
_GIVEN = re.compile(r"__aeabi_\w+|__\w+[sd][if][23]|memcpy|memset")
_HELPER_STACK_BYTES = 96
_WORKSPACE, _WORKSPACE_SIZE = 2, 3  # among the fields of the header's `NAME_memory`


class Linked(NamedTuple):
    object: bytes
    code_bytes: int
    flash_bytes: int
    stack_bytes: int
    workspace_bytes: int
    statuses: Statuses


class _Program:
    def __init__(self, prefix: str) -> None:
        self.module, self.constants = ir.Module("bundle"), Constants()
        self.statuses, self._prefix = Statuses(), prefix

    @contextmanager
    def function(
        self, name: str, arguments: int, buffers: Sequence[Buffer] = ()
    ) -> Iterator[Builder]:
        """It returns 0 if it runs to its end."""
        signature = ir.FunctionType(_INT, [POINTER if buffers else _INT] * arguments)
        function = ir.Function(self.module, signature, f"{self._prefix}_{name}")
        function.attributes.add("noimplicitfloat")  # so an integer model needs no FPU
        v = Builder(function, buffers, self.constants)
        yield v
        v.b.ret(_INT(Status.OK))

    def step(self, number: int, step: Step) -> Any:
        with self.function(f"layer{number}", len(step.buffers), step.buffers) as v:
            step.emit(v)
        # On its own, so that the stack holds one step's frame at a time.
        v.b.function.linkage = "internal"
        v.b.function.attributes.add("noinline")
        return v.b.function


def link(
    plan: Schedule, core: Core, has_fpu: bool, prefix: str, ends: Sequence[Tensor], state: State
) -> Linked:
    """`ends` are the inputs and the outputs that the caller has."""
    program = _Program(prefix)
    steps = [program.step(*numbered) for numbered in enumerate(plan.steps)]
    with program.function("check", 1) as v:
        v.leave_if(v.given[0].equals(0), Status.NULL_POINTER)
    with program.function("start_threads", 2) as v:
        v.leave_if(~v.given[1].equals(1), Status.NO_THREADS)
    with program.function("stop_threads", 1):
        pass
    call = _Call(plan, steps, ends, program.statuses, plan.layout.nbytes + state.tensor_bytes)
    with program.function("run", 1 + len(ends)) as v:
        call.run(v, call.workspace(v), v.given[1:])
    if state.slots:
        with program.function("step", 2 + len(ends) - 2 * len(state.slots)) as v:
            call.step(v, state)
        with program.function("reset_state", 1) as v:
            state.reset(v, *v.given)
        with program.function("read_state", 4) as v:
            state.read(v, *v.given)
    if CONSTANTS in program.module.globals:
        table, data = program.module.globals[CONSTANTS], program.constants.data
        table.value_type = ir.ArrayType(ir.IntType(8), len(data))
        table.initializer, table.align = table.value_type(data), WORD
        table.linkage, table.global_constant = "private", True
    features = [*core.features, "use-misched", *[core.fpu] * has_fpu]
    with COMPILING:
        from relayq.backend.compiler import compile_for_microcontroller  # noqa: PLC0415 - slow to load

        triple = f"{core.architecture}-unknown-none-eabi{'hf' * has_fpu}"
        built = compile_for_microcontroller(str(program.module), triple, [*filter(None, features)])
    stack = _stack_bound(built.assembly, prefix, plan, core)
    return Linked(
        built.object,
        built.code_bytes,
        built.flash_bytes,
        stack,
        call.workspace_bytes,
        program.statuses,
    )


class _Call(NamedTuple):
    plan: Schedule
    steps: Sequence[Any]
    ends: Sequence[Tensor]
    statuses: Statuses
    workspace_bytes: int  # the next state waits at its end, until nothing can fail

    def workspace(self, v: Builder) -> Value:
        memory = v.given[0]
        v.leave_if(memory.equals(0), Status.NULL_POINTER)
        start, room = (v.read(memory + n * WORD, "int32") for n in (_WORKSPACE, _WORKSPACE_SIZE))
        v.leave_if(room.unsigned() < self.workspace_bytes, Status.SMALL_WORKSPACE)
        return start

    def step(self, v: Builder, state: State) -> None:
        workspace, (_, held, *chunk) = self.workspace(v), v.given
        state.require(v, held)
        waiting, inputs = workspace + self.plan.layout.nbytes, len(self.plan.inputs)
        places = {x.input_index: state.start(held) + x.offset for x in state.slots}
        places |= {inputs + x.output_index: waiting + x.offset for x in state.slots}
        given = [places[n] if n in places else chunk.pop(0) for n in range(len(self.ends))]
        self.run(v, workspace, given, [_Region(held, WORD, WORD, True)])
        for at in v.each(state.tensor_bytes // WORD):
            v.write(state.start(held) + at * WORD, v.read(waiting + at * WORD, "int32"))

    def run(
        self, v: Builder, workspace: Value, given: Sequence[Value], more: Sequence[_Region] = ()
    ) -> None:
        plan = self.plan
        theirs = [x for x in (*plan.inputs, *plan.outputs) if x.storage is not Storage.ARENA]
        regions = [_Region(workspace, plan.layout.nbytes, ALIGNMENT, True), *more]
        for start, end, buffer in zip(given, self.ends, theirs, strict=True):
            alignment = min(np.dtype(end.dtype).itemsize, WORD)
            regions.append(_Region(start, end.nbytes, alignment, buffer.storage is Storage.OUTPUT))
        _check(v, [region for region in regions if region.size])
        addresses = {buffer: workspace + offset for buffer, offset in plan.layout.offsets.items()}
        addresses.update(zip(theirs, given, strict=True))
        for step, function in zip(plan.steps, self.steps, strict=True):
            pointers = [v.pointer(addresses[x], POINTER.pointee) for x in step.buffers]
            result = workspace.like(v.b.call(function, pointers))
            if step.failure:
                text = f"{step.failure} at {step.label!r}"
                v.leave_if(~result.equals(0), self.statuses.numbered(Status.BAD_VALUE, text))
        for broken in (x for x in plan.outputs if x.storage is Storage.ARENA):  # the range check's
            for sample in v.each(size_of(broken) // WORD):
                is_beyond = v.read(addresses[broken] + sample * WORD, "int32") > 0
                v.leave_if(is_beyond, Status.OUT_OF_RANGE)


class _Region(NamedTuple):
    start: Value
    size: int
    alignment: int
    is_written: bool


def _check(v: Builder, regions: Sequence[_Region]) -> None:
    """In loops over a table, since the pairs of a model with much state would fill the flash."""
    starts, count = v.words(len(regions)), len(regions)
    facts = v.table(np.array([region[1:] for region in regions], np.int32))
    for number, region in enumerate(regions):
        v.write(starts + number * WORD, region.start)

    def read(number: Value) -> list[Value]:
        row = (v.read(facts + (number * 3 + n) * WORD, "int32") for n in range(3))
        return [v.read(starts + number * WORD, "int32"), *row]

    with v.loop(0, count) as later:
        start, size, alignment, is_written = read(later)
        v.leave_if(start.equals(0), Status.NULL_POINTER)
        v.leave_if(start & alignment - 1 > 0, Status.MISALIGNED)
        with v.loop(0, later) as earlier:
            other, other_size, _, other_is_written = read(earlier)
            shared = ((start - other).unsigned() < other_size) | ((other - start).unsigned() < size)
            v.leave_if(shared & (is_written + other_is_written > 0), Status.OVERLAP)


def _stack_bound(assembly: str, prefix: str, plan: Schedule, core: Core) -> int:
    """From what each function notes for unwinding. A layer calls nothing but helpers."""
    frames = {}
    for name, body in re.findall(r"^(\w+):\n\t\.fnstart$(.*?)^\t\.fnend", assembly, re.M | re.S):
        called = re.findall(r"^\t(?:bl|b|b\.w)\t([A-Za-z_]\w*)$", body, re.M)
        helpers = {x for x in called if not x.startswith(f"{prefix}_layer")}
        if lacking := sorted(x for x in helpers if not _GIVEN.fullmatch(x)):
            label = plan.steps[int(name.rpartition("layer")[2])].label
            raise Error(
                f"{label!r} needs {listed(lacking)} from a maths library, which a bundle for "
                f"{core.name} does without: quantize it for that target, or cut it off"
            )
        saved = re.findall(r"^\t\.(v?)save\t\{(.*)\}", body, re.M)
        frames[name] = _HELPER_STACK_BYTES * bool(helpers)
        frames[name] += sum((8 if wide else WORD) * len(each.split(",")) for wide, each in saved)
        frames[name] += sum(map(int, re.findall(r"^\t\.pad\t#(\d+)", body, re.M)))
    callers = [frames.pop(f"{prefix}_{name}", 0) for name in ("run", "step")]
    return max(callers) + max(frames.values())
