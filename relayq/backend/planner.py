"""From the nodes of a fused function to the instructions of a program."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relayq import ops
from relayq.backend.control import CONTROL
from relayq.backend.cpu import make_table
from relayq.backend.facts import Facts, Need, nbytes_of, need_of, needs_of
from relayq.backend.placement import JOINS, VIEWS, borders, choose_homes, parts
from relayq.errors import Error
from relayq.ir import ITEM, Dim, Function, Node, Shape, TensorType, dims
from relayq.ir.types import symbols_in
from relayq.kernels.common.kernel import Call, Kernel, Launch, launch
from relayq.ops import dynamic
from relayq.runtime import expressions
from relayq.runtime.expressions import Size
from relayq.runtime.program import (
    ROUND,
    Address,
    Assign,
    Block,
    Buffer,
    Guard,
    Loop,
    Read,
    Step,
    Storage,
)
from relayq.runtime.views import View

if TYPE_CHECKING:
    from relayq.backend.schedule import ProgramBuilder

_SIZES = (ops.sizes, dynamic.WAITING[ops.sizes])
# Operators that count, from a size or up to one.
COUNTS = (*_SIZES, ops.iota, dynamic.WAITING[ops.iota])


class Planner:
    """Plans one function: the model, a branch or a loop's body.

    A size that only the data reveals starts a new stretch of it, with guards and an arena of
    its own.
    """

    def __init__(
        self, builder: ProgramBuilder, facts: Facts, block: Block, arena: int | None = None
    ) -> None:
        self.builder = builder
        self.facts = facts
        self.block = block
        self._device = builder.scheduler.device
        self._arena = arena
        self._views: dict[Node, Any] = {}
        self._made: dict[Hashable, Any] = {}  # copies and tables, which layers share

    def run(
        self, function: Function, inputs: Sequence[View], targets: Sequence[View | None] = ()
    ) -> list[View]:
        """The outputs. Each is written straight to its target, where that spares a copy."""
        facts, scheduler = self.facts, self.builder.scheduler
        self._views.update(zip(function.params, inputs, strict=True))
        wanted = [(x, view) for x, view in zip(function.outputs, targets, strict=False) if view]
        nodes = [x for x in function.nodes[len(inputs) :] if x in scheduler.computed]
        needs = itertools.chain(map(need_of, function.conditions), needs_of(nodes))
        for number, stretch in enumerate(_stretches(nodes, set(facts.known))):
            facts.require(() if number else needs, self.block)
            facts.require_room(stretch if number else nodes, self.block)
            self._arena = None if number else self._arena
            movable = [node for node in stretch if facts.knows(node.type)]
            ends = [(node, facts.view(view)) for node, view in wanted]
            homes = choose_homes(movable, ends, scheduler.kernels, facts, self.allocate)
            for node in stretch:
                self._views[node] = self._compute(node, homes.get(node))
        return list(map(self.view, function.outputs))

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Planner]:
        """The planner of a branch or a loop's body."""
        with failing_when_run(block):
            yield Planner(self.builder, self.facts.inside(), block)

    def view(self, node: Node) -> View:
        view = self._views.get(node) or self.builder.scheduler.constant(node)
        return self.facts.view(view)

    def allocate(self, shape: Shape, dtype: str) -> View:
        shape = self.facts.spelled(shape)
        buffer = self._scratch(nbytes_of(shape, dtype)).buffer
        return View.dense(buffer, shape, np.dtype(dtype).itemsize)

    def value(self, node: Node, index: int = 0) -> Dim:
        """An element of a tensor of int64 or bool, read from memory unless it is known now."""
        source = node
        while source.op in (ops.reshape, dynamic.after):
            source = source.inputs[0]
        if source.op in _SIZES:
            size: Dim = self.facts.spelled(source.attrs["values"][index])
            return size
        view = self.view(node)
        if node not in self.builder.scheduler.computed:
            return int(view.buffer.data.flat[index])
        flat = view.reshape([dims.product(view.shape)])
        stride = flat.strides[0] if flat else view.itemsize
        view, name = flat or self.dense_copy(node, view), self.facts.variable("value")
        self.read(name, Address(view.buffer, view.offset + index * stride), node.dtype)
        return dims.symbol(name)

    def read(self, name: str, address: Address, dtype: str, most: Size | None = None) -> None:
        self.block.append(Read(name, address, dtype, most))
        self.facts.known.add(name)

    def learn(self, types: Sequence[TensorType], shapes: Sequence[Shape]) -> None:
        """Give the new symbols of these types their values."""
        facts = self.facts
        values = facts.match(types, shapes, symbols_in(tuple(types)) - facts.known, self.block)
        if values:
            self.block.append(Assign(values))
        facts.known.update(values)
        for name, size in values.items():
            if isinstance(size, int) or size.name in self.builder.sizes:  # no loop changes these
                facts.equate(dims.symbol(name), size)

    def dense_copy(self, node: Node, view: View) -> View:
        if view not in self._made:
            self._made[view] = self.allocate(view.shape, f"uint{8 * view.itemsize}")
            self.copy(node, view, self._made[view])
        copy: View = self._made[view]
        return copy

    def copy(self, node: Node, source: View, target: View, description: str = "copy") -> None:
        if source != target and 0 not in target.shape:
            # Guards hold the two to one shape, however they spell it.
            source = source._replace(shape=target.shape)
            launches = self._device.copy_launches(source, target)
            self.add_steps(node, launches, description, _has_elements(target))

    def count(self, node: Node, first: Size, target: View) -> None:
        launches = [self._device.count_launch(first, target)]
        self.add_steps(node, launches, "sizes", _has_elements(target))

    def add_steps(
        self,
        node: Node,
        launches: Iterable[Launch],
        description: str,
        is_needed: Size,
        macs: Size = 0,
        failure: str = "",
    ) -> None:
        steps, label = list(launches), _label(node)
        shares = _shares(macs, [step.tasks for step in steps])
        for (code, given, arguments), share in zip(steps, shares, strict=True):
            if (tasks := expressions.all_of(is_needed, given)) == 0:
                continue
            block: Block = [Step(code, tasks, arguments, label, description, share, failure)]
            rounds = next(
                (x.rounds for x in arguments if isinstance(x, Address) and x.rounds != 1), 1
            )
            self.block += block if rounds == 1 else [Loop(ROUND, rounds, 1, block)]

    def _compute(self, node: Node, home: View | None) -> View | Sequence[View] | None:
        if node.op is ITEM:
            item: View = self._views[node.inputs[0]][node.attrs["index"]]
            return item
        if node.op in CONTROL:
            return CONTROL[node.op](self, node)
        kernel = self.builder.scheduler.kernels.get(node)
        if kernel and kernel.most_results is not None:
            return self._search(node, kernel, kernel.most_results)
        self.facts.require_values((node.type, *node.attrs.values()))
        if node.op in VIEWS:
            return self._look(node, home)
        if node.op in JOINS:
            assert home is not None
            self._join(node, home)
            return home
        if node.op in COUNTS:
            return self._counted(node)
        assert kernel is not None
        kinds = node.type if isinstance(node.type, tuple) else (node.type,)
        outputs = [home] if home else [self.allocate(x.shape, x.dtype) for x in kinds]
        self._launch(node, kernel, outputs)
        return outputs if isinstance(node.type, tuple) else outputs[0]

    def _look(self, node: Node, home: View | None) -> View | None:
        look, view, attrs = VIEWS[node.op], self.view(node.inputs[0]), self._attrs(node)
        if seen := look(view, attrs):
            return seen
        if home and (target := home.reshape(view.shape)):
            self.copy(node, view, target)
            return home
        return look(self.dense_copy(node, view), attrs)

    def _join(self, node: Node, home: View) -> None:
        for x, part in zip(node.inputs, parts(node, home, self.facts), strict=True):
            self.copy(node, self.view(x), part)
        if node.op is ops.pad:
            fill = View.of(np.array(node.attrs["pad_value"]).astype(node.dtype))
            for border in borders(self._attrs(node)["pad_width"], home):
                self.copy(node, fill.broadcast_to(border.shape), border, "fill")

    def _counted(self, node: Node) -> View:
        result = self.allocate(node.shape, node.dtype)
        if node.op in _SIZES:
            for index, size in enumerate(self._attrs(node)["values"]):
                self.count(node, size, result.laid_out((), (), index * result.itemsize))
        else:
            self.count(node, 0, result)
        return result

    def _search(self, node: Node, kernel: Kernel, most: Dim) -> View:
        """The kernel has room for all that it could find, and says how much it found."""
        most, name = self.facts.spelled(most), self.facts.variable("count")
        types = [x.tensor for x in node.inputs]
        largest, found = (
            node.op.infer(*types, **{**node.attrs, "count": n}) for n in (most, dims.symbol(name))
        )
        assert isinstance(largest, TensorType) and isinstance(found, TensorType)
        room, count = self.allocate(largest.shape, node.dtype), self.allocate((), "int64")
        self._launch(node, kernel, [room, count])
        self.read(name, count.address, "int64", most)
        self.learn([node.tensor], [found.shape])
        return room.slice((0,) * node.rank, node.shape)

    def _launch(self, node: Node, kernel: Kernel, outputs: list[View]) -> None:
        is_needed = expressions.any_of(*map(_has_elements, outputs))
        if is_needed == 0:
            return
        inputs, results, shape = [], list(outputs), outputs[0].shape
        for position, x in enumerate(node.inputs[: kernel.anchor_inputs]):
            if position not in kernel.packed:
                view = self.view(x)
                inputs.append(view if kernel.reads(position, view) else self.dense_copy(x, view))
        operands = zip(node.inputs[kernel.anchor_inputs :], kernel.epilogue.operands, strict=True)
        for x, operand in operands:
            view = self.view(x)
            if operand.is_table:
                view = view if view.is_contiguous() else self.dense_copy(x, view)
                results.append(view.laid_out(shape, (0,) * len(shape)))
                continue
            if not kernel.reads_operand(operand, view.broadcast_to(shape)):
                dense = self.allocate(view.shape, x.dtype).broadcast_to(shape)
                is_enough = kernel.reads_operand(operand, dense)
                view = self.dense_copy(x, view if is_enough else view.broadcast_to(shape))
            results.append(view.broadcast_to(shape))

        def require(holds: Size, problem: str) -> None:
            met = expressions.any_of(holds, expressions.equal(is_needed, 0))
            self.facts.guard(met, Need((), problem), self.block)

        def table(code: Hashable, nbytes: Size, record: Iterable[Any]) -> Address:
            return self._table(node, launch(code, 1, record), nbytes)

        attrs, threads = self._attrs(kernel.anchor), self._device.threads
        call = Call(inputs, results, attrs, threads, _constant, self._scratch, table, require)
        macs = self.facts.spelled(node.op.macs(node)) if node.op.macs else 0
        launches = kernel.launches(call)
        self.add_steps(node, launches, kernel.description, is_needed, macs, kernel.failure)

    def _table(self, node: Node, writer: Launch, nbytes: Size) -> Address:
        if writer not in self._made:
            if isinstance(nbytes, int) and all(isinstance(x, int) for x in writer.arguments):
                self._made[writer] = _constant(make_table(writer, nbytes))
            else:
                self._made[writer] = target = self._scratch(nbytes)
                aimed = writer._replace(arguments=(*writer.arguments, target))
                self.add_steps(node, [aimed], "table", 1)
        address: Address = self._made[writer]
        return address

    def _scratch(self, nbytes: Size) -> Address:
        if self._arena is None:
            self._arena = self.builder.new_arena(self.block)
        return Address(Buffer(Storage.ARENA, nbytes, self._arena))

    def _attrs(self, node: Node) -> Mapping[str, Any]:
        return {key: self.facts.spelled(attr) for key, attr in node.attrs.items()}


@contextlib.contextmanager
def failing_when_run(block: Block) -> Iterator[None]:
    """Sizes that can never be right are an error only if their block runs."""
    try:
        yield
    except Error as problem:
        block.append(Guard(0, str(problem)))


def _stretches(nodes: Iterable[Node], known: set[str]) -> Iterator[list[Node]]:
    """Each but the last ends with a node that reveals a size."""
    stretch = []
    for node in nodes:
        stretch.append(node)
        if revealed := symbols_in(node.type) - known:
            known |= revealed
            yield stretch
            stretch = []
    yield stretch


def _shares(macs: Size, tasks: Sequence[Size]) -> list[Size]:
    """The work counts for the last launch that has tasks: the others prepare it, or do not run."""
    if len(tasks) == 1:
        return [macs]
    shares: list[Size] = []
    for count in reversed(tasks):
        shares.insert(0, expressions.where(count, macs, 0))
        macs = expressions.where(count, 0, macs)
    return shares


def _has_elements(view: View) -> Size:
    return expressions.less(0, view.size)


def _constant(array: Any) -> Address:
    if isinstance(array, expressions.Expr):
        return Address(Buffer(Storage.CONSTANT, 0, data=array))
    return View.of(array).address


def _label(node: Node) -> str:
    """A step that the compiler added goes by the name of the tensor that it works on."""
    while not (node.name or node.origin) and node.inputs:
        node = next((x for x in node.inputs if not x.is_const), node.inputs[0])
    return node.label
