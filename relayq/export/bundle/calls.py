"""`NAME_run` and `NAME_step`: what the executor does in a process, on memory carved in advance."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq.export.bundle.image import Steps
from relayq.export.bundle.native import Body, Library, Status
from relayq.export.bundle.planning import Planned, Routine, capacities
from relayq.export.bundle.pool import Pool
from relayq.export.bundle.state import Field, Layout, is_new
from relayq.export.bundle.statuses import Statuses
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Index
from relayq.kernels.cpu.sizes import operate
from relayq.runtime import expressions
from relayq.runtime.abi import WORD, FrameField
from relayq.runtime.expressions import Expr, Operation, Size, Variable
from relayq.runtime.program import Storage, round_up
from relayq.runtime.table import Place, Register, weights_region

_MOST_STACK_BYTES = 4096  # a larger frame is in the workspace
_NO_PAUSE = 2**63 - 1

Shape = Sequence[Index]


class Region(NamedTuple):
    """Memory of the caller's that a call uses."""

    start: Value
    size: Index
    alignment: int
    is_written: bool


class CallSizes:
    """Sizes as values of a C function. They are within their bounds, so none overflows."""

    def __init__(self, v: Body, planned: Planned, statuses: Statuses) -> None:
        self._v, self._planned, self._statuses = v, planned, statuses
        self._known: dict[Expr, Value] = {}

    def read(self, sizes: Value, without: Mapping[str, object]) -> None:
        """From the header's `NAME_sizes`."""
        fields = [(n, name) for n, name in enumerate(self._planned.bounds) if name not in without]
        if fields:
            self._v.leave_if(sizes.equals(0), Status.NULL_POINTER)
        for field, name in fields:
            self.bind(name, self._v.load(sizes + field * WORD))

    def bind(self, name: str, value: Value) -> None:
        most = self._planned.bounds[name]
        self.require(value.unsigned() <= most, f"the size {name!r} must be from 0 to {most}")
        self._known[Variable(name)] = value

    def require(self, holds: Value, problem: str) -> None:
        self._v.leave_if(~holds, self._statuses.numbered(Status.BAD_SIZE, problem))

    def of(self, size: Size) -> Value:
        for expr in expressions.in_order(size, self._known):
            assert isinstance(expr.operation, Operation)
            self._known[expr] = operate(self._v, expr.operation, *map(self.of, expr.operands))
        value = expressions.number(size)
        return self._v.constant(value) if isinstance(value, int) else self._known[value]

    def shapes(self) -> tuple[list[Shape], list[Shape]]:
        """Of the inputs and the outputs. One that the data decides is at its largest."""
        program, extents = self._planned.run.program, self._planned.extents
        inputs = zip(program.inputs, extents.inputs, strict=True)
        outputs = zip(program.outputs, extents.outputs, strict=True)
        return [self._clamped(x.shape, most.shape) for x, most in inputs], [
            most.shape if x.is_late else self._clamped(x.shape, most.shape) for x, most in outputs
        ]

    def _clamped(self, shape: Sequence[Size], most: Sequence[int]) -> Shape:
        """Only sizes that a guard will refuse are changed."""
        return [self.of(a).maximum(0).minimum(b) for a, b in zip(shape, most, strict=True)]


def give_shapes(v: Body, target: Value, shapes: Sequence[Shape]) -> None:
    """Into the header's `NAME_shapes`, where a scalar has one word, as C has no empty array."""
    with v.when(~target.equals(0)):
        v.store_words(target, [size for shape in shapes for size in shape or [1]])


class Call:
    """One of the two functions. It has a `state` if it is the step."""

    def __init__(
        self, name: str, planned: Planned, routine: Routine, steps: Steps, state: Layout | None
    ) -> None:
        self.name, self.state = name, state
        self._planned, self._routine, self._steps = planned, routine, steps
        self._table, program = steps.layout, routine.program
        self._slots = slots = state.slots if state else ()
        fed, feeding = {x.pair.input_index for x in slots}, {x.pair.output_index for x in slots}
        self._inputs = [n for n in range(len(program.inputs)) if n not in fed]
        outputs = range(planned.checks_range, len(program.outputs))
        self._outputs = [n for n in outputs if n not in feeding]

        # The workspace has the arenas, the outputs that are not the caller's, and a large frame.
        inner = [0] * planned.checks_range + [x.pair.output_index for x in slots if x.axis is None]
        self._carved = {(Storage.ARENA, n): nbytes for n, nbytes in enumerate(routine.arenas)}
        self._carved |= {(Storage.OUTPUT, n): planned.output_bytes(n) for n in inner}
        *starts, self._frame_start = itertools.accumulate(
            map(round_up, self._carved.values()), initial=0
        )
        self._starts = dict(zip(self._carved, starts, strict=True))
        self._frame_bytes = round_up(self._table.frame_words * WORD)
        is_large = self._frame_bytes > _MOST_STACK_BYTES
        self.workspace_bytes = self._frame_start + self._frame_bytes * is_large

    @property
    def arguments(self) -> int:
        """After the memory and the state."""
        planned = self._planned
        return bool(planned.bounds) + len(self._inputs) + len(self._outputs) + planned.gives_shapes

    def add_tables(self, library: Library, statuses: Statuses) -> None:
        library.define(f"relayq.{self.name}", self._steps.data, self._steps.kernels)
        numbers = np.array([Status.OK, *map(statuses.of, self._table.faults)], "<i8")
        library.define(f"relayq.{self.name}.statuses", numbers.tobytes())

    def write(
        self,
        v: Body,
        statuses: Statuses,
        pool: Pool,
        memory: Mapping[str, Region],
        workers: Value,
        given: Sequence[Value],
    ) -> None:
        """`memory` has the weights, the workspace and any state."""
        planned, program, table = self._planned, self._routine.program, self._table
        sizes, arguments = CallSizes(v, planned, statuses), iter(given)
        if planned.bounds:
            sizes.read(next(arguments), without=self.state.first if self.state else {})
        if self.state:
            _resume(v, sizes, self.state, memory["state"].start)
        inputs, outputs = sizes.shapes()
        tensors: dict[tuple[Storage, int], Region] = {}
        for storage, indices, kinds, shapes in (
            (Storage.INPUT, self._inputs, program.inputs, inputs),
            (Storage.OUTPUT, self._outputs, program.outputs, outputs),
        ):
            for index in indices:
                itemsize = np.dtype(kinds[index].dtype).itemsize
                nbytes, is_written = (
                    v.product([*shapes[index], itemsize]),
                    storage is Storage.OUTPUT,
                )
                tensors[storage, index] = Region(next(arguments), nbytes, itemsize, is_written)
        _check_regions(v, [*tensors.values(), *memory.values()])
        if self.state:  # a first step that failed may have written to what it extends
            with v.when(is_new(v, state := memory["state"].start)):
                self.state.clear(v, state, (x for x in self._slots if x.axis is not None))

        starts = {key: memory["workspace"].start + start for key, start in self._starts.items()}
        starts |= {key: region.start for key, region in tensors.items()}
        for slot in self._slots:
            starts[Storage.INPUT, slot.pair.input_index] = memory["state"].start + slot.offset
        frame = self._frame(v, memory, starts, sizes)

        def read(place: Place) -> Index:
            return v.load(frame + place.word * WORD) if isinstance(place, Register) else place

        steps = v.address_of(f"relayq.{self.name}")
        self._leave_on(v, v.invoke(pool.step_loop, steps, frame, 0, 1))
        self._leave_on(v, pool.run(v, workers, steps + table.start, frame, read(table.is_parallel)))
        outputs = [list(map(read, places)) for places in table.shapes]
        if planned.gives_shapes:
            give_shapes(v, next(arguments), [*inputs, *outputs[planned.checks_range :]])
        if planned.checks_range:
            with v.loop(0, v.product(outputs[0])) as sample:
                broken = v.load(starts[Storage.OUTPUT, 0] + sample * 4, "int32")
                v.leave_if(broken > 0, Status.OUT_OF_RANGE)
        if self.state:
            self._advance(v, memory["state"].start, outputs, lambda n: starts[Storage.OUTPUT, n])

    def _frame(
        self,
        v: Body,
        memory: Mapping[str, Region],
        starts: Mapping[tuple[Storage, int], Value],
        sizes: CallSizes,
    ) -> Value:
        table, program = self._table, self._routine.program
        if self._frame_bytes > _MOST_STACK_BYTES:
            frame = memory["workspace"].start + self._frame_start
        else:
            frame = v.scratch(self._frame_bytes)
        v.clear(frame, self._frame_bytes)  # a branch leaves some registers unset
        words: dict[int, Index] = {FrameField.BUDGET: _NO_PAUSE, FrameField.ROOM: table.room}
        words |= {table.region(*key): start for key, start in starts.items()}
        words[weights_region(program)] = memory["weights"].start
        late = (n for n, output in enumerate(program.outputs) if output.is_late)
        rooms = self._carved | {(Storage.OUTPUT, n): self._planned.output_bytes(n) for n in late}
        for key, nbytes in rooms.items():
            if register := table.capacities.get(table.region(*key)):
                words[register.word] = nbytes
        values: dict[str, Index] = {x: sizes.of(Variable(x)) for x in self._planned.bounds}
        values |= capacities(self.state) if self.state else {}
        words |= {table.variables[name].word: value for name, value in values.items()}
        for word, value in words.items():
            v.store_words(frame + word * WORD, [value])
        return frame

    def _leave_on(self, v: Body, fault: Value) -> None:
        with v.when(~fault.equals(0)):
            v.leave(v.load(v.address_of(f"relayq.{self.name}.statuses") + fault * WORD))

    def _advance(
        self, v: Body, state: Value, shapes: Sequence[Shape], output: Callable[[int], Value]
    ) -> None:
        """Nothing can fail any more. What a cache gained lies past its old end already."""
        for slot in self._slots:
            index = slot.pair.output_index
            slot.set_shape(v, state, shapes[index])
            if slot.axis is None:
                nbytes = v.product([*shapes[index], slot.itemsize])
                v.copy(state + slot.offset, output(index), nbytes)
        v.store_words(state + Field.HAS_STARTED * WORD, [True])


def _resume(v: Body, sizes: CallSizes, layout: Layout, state: Value) -> None:
    """Take the sizes that only the state has, and hold the others to its shapes."""
    is_first = is_new(v, state)
    for name, first in layout.first.items():
        sizes.bind(
            name, is_first.select(sizes.of(first), v.load(state + next(layout.places(name)) * WORD))
        )
    for slot in layout.slots:
        problem = f"the state {slot.pair.input!r} so far does not fit these sizes; reset it"
        for size, held in zip(slot.kind.shape, slot.shape(v, state), strict=True):
            sizes.require(is_first | held.equals(sizes.of(size)), problem)


def _check_regions(v: Body, regions: Sequence[Region]) -> None:
    """A recurrent state that is read and written in one place would be silently wrong."""
    width = len(Region._fields) * WORD
    rows = v.scratch(len(regions) * width)
    v.store_words(rows, [field for region in regions for field in region])

    def read(row: Value) -> list[Value]:
        return [v.load(row + offset) for offset in range(0, width, WORD)]

    with v.loop(rows, rows + len(regions) * width, width) as row:
        start, size, alignment, is_written = read(row)
        with v.when(size > 0):
            v.leave_if(start.equals(0), Status.NULL_POINTER)
            v.leave_if(start & alignment - 1 > 0, Status.MISALIGNED)
            with v.loop(rows, row, width) as earlier:
                other, other_size, _, other_is_written = read(earlier)
                shared = (start + size).minimum(other + other_size) > start.maximum(other)
                v.leave_if(shared & (is_written + other_is_written > 0), Status.OVERLAP)
