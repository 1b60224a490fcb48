"""From a fused function to one program for all its sizes."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from relayq import ops
from relayq.backend.control import CONTROL
from relayq.backend.device import Device
from relayq.backend.facts import Facts, nbytes_of
from relayq.backend.memory import lives_of, plan_arena
from relayq.backend.placement import JOINS, VIEWS
from relayq.backend.planner import COUNTS, Planner, failing_when_run
from relayq.ir import ITEM, Function, Node, Shape, Symbolic, TensorType, dims, walk
from relayq.ir.rewriting import specialize_attr
from relayq.kernels.common.kernel import Kernel
from relayq.passes.lowering.fuse import computed_nodes
from relayq.runtime import expressions, paging
from relayq.runtime.expressions import Number, Size
from relayq.runtime.program import Block, Buffer, Output, Program, Reserve, Storage, capacity_of
from relayq.runtime.shapes import named_sizes
from relayq.runtime.views import ConstantPool, View

# Large enough for the system to back with huge pages; only what is used becomes resident.
_POOL_BLOCK_BYTES = 32 << 20
_LEAST_UNCOPIED_BYTES = 4 << 20  # such a constant is a table, of which few rows are read
_TYPICAL_SIZE = 256  # of a symbol, for laying out an arena; a batch is taken to be 1


def runs_natively(node: Node, device: Device, fixed: Set[str] = frozenset()) -> bool:
    if node.op is ITEM:
        return runs_natively(node.inputs[0], device, fixed)
    if node.op in CONTROL:
        inner = (
            x for body in control_bodies(node) for x in work_of(body, fixed) if x.op is not ITEM
        )
        return device.has_control and all(runs_natively(x, device, fixed) for x in inner)
    return node.op in (*VIEWS, *JOINS, *COUNTS) or device.kernel_for(node) is not None


def control_bodies(node: Node) -> list[Function]:
    """Of a branch or a loop. A fused node's body is part of its kernel."""
    attrs = node.attrs.values() if node.op in CONTROL else ()
    return [attr for attr in attrs if isinstance(attr, Function)]


def work_of(function: Function, fixed: Set[str] = frozenset()) -> list[Node]:
    """The nodes that each call computes."""
    computed = computed_nodes(function, fixed)
    return [node for node in function.nodes[len(function.params) :] if node in computed]


class Scheduler:
    """Holds the kernels and their weights, which the programs of one function share.

    `around` are the symbols that have values apart from its inputs', and `given` those whose
    values are fixed now.
    """

    def __init__(
        self,
        function: Function,
        device: Device,
        around: Iterable[str] = (),
        given: Mapping[str, int] | None = None,
    ) -> None:
        self.function = function
        self.device = device
        self.given = dict(given or {})
        named = (*named_sizes(param.type for param in function.params), *around)
        self.sizes = tuple(name for name in dict.fromkeys(named) if name not in self.given)
        self.computed: set[Node] = set()
        self.kernels: dict[Node, Kernel] = {}
        self._constants: dict[Node, View] = {}
        self._values: dict[Node, Any] = {}
        self._choose_kernels(function, ConstantPool(_POOL_BLOCK_BYTES))

    def _choose_kernels(self, function: Function, pool: ConstantPool) -> None:
        for node in work_of(function, self.given.keys()):
            if node not in self.computed and (make := self.device.kernel_for(node)):
                kernel = self.kernels[node] = make(node, constants=pool)
                for position, x in enumerate(node.inputs):
                    if not x.is_const or x in self._constants:
                        continue
                    if position not in kernel.packed and x.value.nbytes < _LEAST_UNCOPIED_BYTES:
                        self._constants[x] = pool.add(x.value)
                    paging.release(x.value)
            self.computed.add(node)
            for body in control_bodies(node):
                self._choose_kernels(body, pool)
        self.computed.update(function.params)

    def constant(self, node: Node) -> View:
        """Of a node that no call changes."""
        if node not in self._constants:
            for each in walk([node], self._values):
                inputs = [self._values[x] for x in each.inputs]
                self._values[each] = ops.evaluate(each, inputs, dict(self.given))
            self._constants[node] = View.of(self._values[node])
        return self._constants[node]

    def extensions(self, axes: Mapping[int, int]) -> dict[int, int]:
        """Of inputs with room along these axes, those that an output extends: by that output."""
        function, found = self.function, {}
        for index, axis in axes.items():
            for number, output in enumerate(function.outputs):
                is_join = output.op is ops.concatenate and output.attrs["axis"] == axis
                is_early = all(dims.symbols(size) <= {*self.sizes} for size in output.shape)
                if is_join and is_early and output.inputs[0] is function.params[index]:
                    found[number] = index
                    break
        return found

    def program(
        self, extensions: Mapping[int, int] | None = None, typical: Mapping[str, int] | None = None
    ) -> Program:
        """`typical` are the sizes at which the arena should waste least."""
        return ProgramBuilder(self, extensions or {}).program(typical or {})


class ProgramBuilder:
    """A program while it is planned."""

    def __init__(self, scheduler: Scheduler, extensions: Mapping[int, int]) -> None:
        self.scheduler = scheduler
        self.sizes = (*scheduler.sizes, *map(capacity_of, extensions.values()))
        self._extensions = extensions
        self._arenas: list[Reserve | None] = [Reserve(Storage.ARENA, 0)]

    def new_arena(self, block: Block | None = None) -> int:
        """Given a block, it reserves room there for all the buffers that the arena will have."""
        reserve = None if block is None else Reserve(Storage.ARENA, len(self._arenas))
        self._arenas.append(reserve)
        if block is not None and reserve:
            block.append(reserve)
        return len(self._arenas) - 1

    def program(self, typical: Mapping[str, int]) -> Program:
        function, given = self.scheduler.function, self.scheduler.given
        planner = Planner(self, Facts(self.sizes, given), [], arena=0)
        outputs = [Output((0,) * node.rank, node.dtype) for node in function.outputs]
        with failing_when_run(planner.block):
            outputs = self._plan(planner, function)
        inputs = tuple(specialize_attr(param.type, given) for param in function.params)
        offsets, arena_bytes = self._lay_out(planner.block, typical)
        named = dict.fromkeys(named_sizes(node.type for node in function.nodes))
        revealed = (x for x in named if x in planner.facts.known and x not in (*self.sizes, *given))
        return Program(
            self.sizes,
            inputs,
            tuple(outputs),
            planner.block,
            len(self._arenas),
            arena_bytes,
            offsets,
            tuple(revealed),
        )

    def _plan(self, planner: Planner, function: Function) -> list[Output]:
        facts = planner.facts
        facts.require_values(tuple(param.type for param in function.params))
        inputs = [_dense(x.tensor, Storage.INPUT, i) for i, x in enumerate(function.params)]
        results = [_dense(x.tensor, Storage.OUTPUT, i) for i, x in enumerate(function.outputs)]
        for number, index in self._extensions.items():
            longer, shape = function.outputs[number], list(inputs[index].shape)
            shape[longer.attrs["axis"]] = dims.symbol(capacity_of(index))
            room = _dense(longer.tensor.with_shape(shape), Storage.INPUT, index)
            inputs[index] = room.laid_out(inputs[index].shape, room.strides)
            results[number] = room.laid_out(longer.shape, room.strides)
        are_late = [not facts.knows(node.type) for node in function.outputs]
        targets = [None if is_late else x for x, is_late in zip(results, are_late, strict=True)]
        outputs = []
        for number, view in enumerate(planner.run(function, inputs, targets)):
            node, target = function.outputs[number], facts.view(results[number])
            if are_late[number]:
                planner.block.append(Reserve(Storage.OUTPUT, number, target.nbytes))
            planner.copy(node, view, target)
            # A call starts with its shape, before any guard that a later stretch may have.
            shape_now: Shape = specialize_attr(node.shape, facts.given)
            extends = self._extensions.get(number)
            outputs.append(Output(shape_now, node.dtype, are_late[number], extends))
        return outputs

    def _lay_out(
        self, block: Block, typical: Mapping[str, int]
    ) -> tuple[dict[Buffer, Number], Size]:
        firsts = (param.shape[0] for param in self.scheduler.function.params if param.rank > 1)
        batches = {size.name: 1 for size in firsts if isinstance(size, Symbolic) and size.name}
        values = expressions.Values({**batches, **typical}, _TYPICAL_SIZE)
        arenas: dict[int, dict[Buffer, range]] = collections.defaultdict(dict)
        for buffer, life in lives_of(block).items():
            arenas[buffer.index][buffer] = life
        offsets: dict[Buffer, Number] = {}
        for index, reserve in enumerate(self._arenas):
            if reserve:
                layout = plan_arena(arenas[index], lambda size: expressions.evaluate(size, values))
                offsets.update(layout.offsets)
                reserve.nbytes = layout.nbytes
        assert self._arenas[0]
        return offsets, self._arenas[0].nbytes


def _dense(kind: TensorType, storage: Storage, index: int) -> View:
    buffer = Buffer(storage, nbytes_of(kind.shape, kind.dtype), index)
    return View.dense(buffer, kind.shape, np.dtype(kind.dtype).itemsize)
