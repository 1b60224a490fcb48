"""The functions that C calls. They use only what every processor of the architecture has."""

from __future__ import annotations

import enum
import functools
import operator
from dataclasses import dataclass

import numpy as np

from relayq.export.bundle.elf import ObjectFile, Section
from relayq.export.bundle.image import Image
from relayq.export.bundle.native import Body, Library, Status, as_int
from relayq.export.bundle.planning import Planned
from relayq.export.bundle.pool import Pool
from relayq.ir import fixed
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Variable
from relayq.runtime.abi import WORD, FrameField
from relayq.runtime.expressions import fixed_number
from relayq.runtime.program import ALIGNMENT, round_up


class _Memory(enum.IntEnum):
    """The fields of the header's `NAME_memory`."""

    WEIGHTS = 0
    WEIGHTS_SIZE = 1
    WORKSPACE = 2
    WORKSPACE_SIZE = 3
    POOL = 4


class _Region(enum.IntEnum):
    """The columns of the table that a call's addresses are checked against."""

    SIZE = 0
    ALIGNMENT = 1
    IS_WRITTEN = 2


@dataclass(frozen=True)
class Entry:
    planned: Planned
    image: Image
    pool: Pool
    embeds_weights: bool

    def add_to(self, library: Library, file: ObjectFile) -> None:
        image = self.image
        file.define("relayq.steps", Section.ADDRESSES, image.table, image.kernels)
        file.define("relayq.regions", Section.CONSTANTS, self._regions())
        if self.embeds_weights:
            file.define("relayq.weights", Section.CONSTANTS, image.weights)
        self.pool.add_functions(library)
        with library.function("check", 1, public=True) as v:
            weights = self._weights(v, *v.given)
            if not self.embeds_weights:
                self._check_sum(v, weights)
        tensors = len(image.program.inputs) + len(self.planned.outputs)
        with library.function("run", 1 + tensors, public=True) as v:
            self._run(v, *v.given)

    def _regions(self) -> bytes:
        program = self.image.program
        rows = [(0, 1, False)] * FrameField.REGIONS
        for kinds, is_written in ((program.inputs, False), (self.planned.all_outputs, True)):
            for kind in kinds:
                itemsize = np.dtype(kind.dtype).itemsize
                rows.append((fixed([kind.size])[0] * itemsize, itemsize, is_written))
        rows += [
            (fixed_number(program.arena_bytes), ALIGNMENT, True),
            (len(self.image.weights), ALIGNMENT, False),
        ]
        return np.array(rows, "<i8").tobytes()

    def _run(self, v: Body, memory: Value, *tensors: Value) -> None:
        weights = self._weights(v, memory)
        room = v.get(memory, _Memory.WORKSPACE_SIZE).unsigned()
        v.leave_if(room < self.planned.workspace_bytes, Status.SMALL_WORKSPACE)
        workspace = v.get(memory, _Memory.WORKSPACE)
        check = workspace + round_up(fixed_number(self.image.program.arena_bytes))
        addresses = [*map(v.constant, (0, 0, 2**62, 0)), *tensors, workspace, weights]
        if self.planned.checks_range:
            addresses.insert(FrameField.REGIONS + len(self.image.program.inputs), check)
        bases = v.scratch(len(addresses) * WORD)
        for region, address in enumerate(addresses):
            v.store(bases + region * WORD, address)
        _check_regions(v, bases, len(addresses))
        failed = self.pool.run(
            v,
            v.get(memory, _Memory.POOL),
            v.address_of("relayq.steps") + self.image.layout.start,
            bases,
        )
        v.leave_if(failed > 0, failed + (Status.BAD_VALUE - 2))
        if self.planned.checks_range:
            with v.loop(0, self.planned.check_bytes, 4) as offset:
                v.leave_if(v.load(check + offset, "int32") > 0, Status.OUT_OF_RANGE)

    def _weights(self, v: Body, memory: Value) -> Value:
        """Their address, once the processor and their stamp have passed."""
        v.leave_if(as_int(v.invoke("relayq.processor_fits")).equals(0), Status.WRONG_PROCESSOR)
        v.leave_if(memory.equals(0), Status.NULL_POINTER)
        if self.embeds_weights:
            return v.address_of("relayq.weights")
        weights, size = v.get(memory, _Memory.WEIGHTS), v.get(memory, _Memory.WEIGHTS_SIZE)
        v.leave_if(~size.equals(len(self.image.weights)), Status.WRONG_WEIGHTS)
        v.leave_if(weights.equals(0), Status.NULL_POINTER)
        v.leave_if(weights % ALIGNMENT > 0, Status.MISALIGNED)
        matches = (v.load(weights + i * WORD).equals(w) for i, w in enumerate(self.image.stamp))
        v.leave_if(~functools.reduce(operator.and_, matches), Status.WRONG_WEIGHTS)
        return weights

    def _check_sum(self, v: Body, weights: Value) -> None:
        running, total = Variable(v.constant(0)), Variable(v.constant(0))
        with v.loop(0, len(self.image.weights), ALIGNMENT) as line:
            for offset in range(0, ALIGNMENT, WORD):
                running.value += v.load(weights + line + offset)
                total.value += running.value
        first, second = self.image.checksum()
        intact = running.value.equals(first) & total.value.equals(second)
        v.leave_if(~intact, Status.WRONG_WEIGHTS)


def _check_regions(v: Body, bases: Value, count: int) -> None:
    """A recurrent state that is read and written in one place would be silently wrong."""

    def read(region: Value) -> list[Value]:
        row = v.address_of("relayq.regions") + region * (len(_Region) * WORD)
        return [v.load(bases + region * WORD), *(v.load(row + i * WORD) for i in _Region)]

    with v.loop(FrameField.REGIONS, count) as region:
        start, size, alignment, is_written = read(region)
        with v.when(size > 0):
            v.leave_if(start.equals(0), Status.NULL_POINTER)
            v.leave_if(start & alignment - 1 > 0, Status.MISALIGNED)
            with v.loop(FrameField.REGIONS, region) as earlier:
                other, other_size, _, other_is_written = read(earlier)
                shared = (start + size).minimum(other + other_size) > start.maximum(other)
                v.leave_if(shared & (is_written + other_is_written > 0), Status.OVERLAP)
