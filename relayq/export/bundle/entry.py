"""The functions that C calls. They use only what every processor of the architecture has."""

from __future__ import annotations

import enum
import functools
import operator

from relayq.export.bundle.calls import Call, CallSizes, Region, give_shapes
from relayq.export.bundle.image import Image
from relayq.export.bundle.native import Body, Library, Status, as_int
from relayq.export.bundle.planning import Planned
from relayq.export.bundle.pool import Pool
from relayq.export.bundle.state import require_state
from relayq.export.bundle.statuses import Statuses
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Variable
from relayq.runtime.abi import WORD
from relayq.runtime.program import ALIGNMENT


class _Memory(enum.IntEnum):
    """The fields of the header's `NAME_memory`."""

    WEIGHTS = 0
    WEIGHTS_SIZE = 1
    WORKSPACE = 2
    WORKSPACE_SIZE = 3
    POOL = 4


class Entry:
    def __init__(self, planned: Planned, image: Image, pool: Pool, embeds_weights: bool) -> None:
        self.planned, self.image, self.pool = planned, image, pool
        self.embeds_weights = embeds_weights
        self.statuses = Statuses()
        self._calls = [Call("run", planned, planned.run, image.steps[0], None)]
        if planned.step:
            self._calls.append(Call("step", planned, planned.step, image.steps[1], planned.state))
        self.workspace_bytes = max(call.workspace_bytes for call in self._calls)

    def add_to(self, library: Library) -> None:
        if self.embeds_weights:
            library.define("relayq.weights", self.image.weights)
        self.pool.add_functions(library)
        with library.function("check", 1, public=True) as v:
            weights = self._weights(v, *v.given)
            if not self.embeds_weights:
                self._check_sum(v, weights)
        if self.planned.bounds:
            with library.function("shapes_for", 2, public=True) as v:
                self._shapes_for(v, *v.given)
        if self.planned.state:
            self.planned.state.add_functions(library, self.image.tag)
        for call in self._calls:
            call.add_tables(library, self.statuses)
            arguments = 1 + bool(call.state) + call.arguments
            with library.function(call.name, arguments, public=True) as v:
                self._call(v, call, *v.given)

    def _shapes_for(self, v: Body, given: Value, target: Value) -> None:
        v.leave_if(target.equals(0), Status.NULL_POINTER)
        sizes = CallSizes(v, self.planned, self.statuses)
        sizes.read(given, without={})
        inputs, outputs = sizes.shapes()
        give_shapes(v, target, [*inputs, *outputs[self.planned.checks_range :]])

    def _call(self, v: Body, call: Call, memory: Value, *given: Value) -> None:
        weights = self._weights(v, memory)
        room = v.member(memory, _Memory.WORKSPACE_SIZE).unsigned()
        v.leave_if(room < self.workspace_bytes, Status.SMALL_WORKSPACE)
        workspace = v.member(memory, _Memory.WORKSPACE)
        regions = {
            "workspace": Region(workspace, self.workspace_bytes, ALIGNMENT, True),
            "weights": Region(weights, len(self.image.weights), ALIGNMENT, False),
        }
        if call.state:
            require_state(v, given[0], self.image.tag)
            regions["state"], given = (
                Region(given[0], call.state.nbytes, ALIGNMENT, True),
                given[1:],
            )
        call.write(v, self.statuses, self.pool, regions, v.member(memory, _Memory.POOL), given)

    def _weights(self, v: Body, memory: Value) -> Value:
        """Their address, once the processor and their stamp have passed."""
        v.leave_if(as_int(v.invoke("relayq.processor_fits")).equals(0), Status.WRONG_PROCESSOR)
        v.leave_if(memory.equals(0), Status.NULL_POINTER)
        if self.embeds_weights:
            return v.address_of("relayq.weights")
        weights, size = v.member(memory, _Memory.WEIGHTS), v.member(memory, _Memory.WEIGHTS_SIZE)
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
