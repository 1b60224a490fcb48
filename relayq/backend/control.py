"""Branches, loops, and sizes that are read from tensors, as instructions of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relayq.backend.facts import Need
from relayq.ir import Dim, Function, Node, Op, Shape, TensorType, dims
from relayq.ir.types import symbols_in
from relayq.ops import control, dynamic
from relayq.runtime.expressions import all_of, less
from relayq.runtime.program import Assign, Block, Branch, Buffer, Loop, Reserve, Storage
from relayq.runtime.views import View

if TYPE_CHECKING:
    from relayq.backend.planner import Planner


class _Slot(NamedTuple):
    """Where a body leaves a tensor. If its size is open, it has an arena to itself."""

    kind: TensorType
    buffer: Buffer
    is_open: bool

    @staticmethod
    def of(planner: Planner, kind: TensorType, *, is_open: bool = False) -> _Slot:
        if not is_open and planner.facts.knows(kind):
            return _Slot(kind, planner.allocate(kind.shape, kind.dtype).buffer, False)
        return _Slot(kind, Buffer(Storage.ARENA, 0, planner.builder.new_arena()), True)

    def view(self, shape: Shape | None = None) -> View:
        itemsize = np.dtype(self.kind.dtype).itemsize
        return View.dense(self.buffer, self.kind.shape if shape is None else shape, itemsize)

    def reserve(self, planner: Planner, shape: Shape) -> View:
        view = self.view(shape)
        if self.is_open:
            planner.block.append(Reserve(Storage.ARENA, self.buffer.index, view.nbytes))
        return view


def _deliver(
    planner: Planner, node: Node, views: Sequence[View], slots: Sequence[_Slot], free: set[str]
) -> dict[str, Dim]:
    """Copy tensors to their slots. It gives the values that the `free` symbols should then take."""
    shapes = [view.shape for view in views]
    values = planner.facts.match([slot.kind for slot in slots], shapes, free, planner.block)
    buffers = {slot.buffer for slot in slots}
    # A loop may pass one state on as another, which an earlier copy would overwrite.
    sources = [
        planner.dense_copy(node, view)
        if view.buffer in buffers and view != slot.view(view.shape)
        else view
        for view, slot in zip(views, slots, strict=True)
    ]
    for source, slot in zip(sources, slots, strict=True):
        planner.copy(node, source, slot.reserve(planner, source.shape))
    return values


def _types(node: Node) -> tuple[TensorType, ...]:
    assert isinstance(node.type, tuple)
    return node.type


def _branch(planner: Planner, node: Node) -> list[View]:
    flag, *operands = node.inputs
    condition, views = planner.value(flag), list(map(planner.view, operands))
    free = symbols_in(node.type) - planner.facts.known
    slots = [_Slot.of(planner, kind) for kind in _types(node)]
    targets = [None if slot.is_open else slot.view() for slot in slots]
    then: Block = []
    otherwise: Block = []
    for function, block in ((node.attrs["then"], then), (node.attrs["otherwise"], otherwise)):
        with planner.inside(block) as inner:
            inner.learn([param.tensor for param in function.params], [x.shape for x in views])
            outputs = inner.run(function, views, targets)
            block.append(Assign(_deliver(inner, node, outputs, slots, free)))
    planner.block.append(Branch(condition, then, otherwise))
    planner.facts.known |= free
    return [slot.view() for slot in slots]


class _Stack(NamedTuple):
    """The rows that a loop gathers. A size that only its body knows has a variable here."""

    slot: _Slot
    row: Shape
    variables: dict[str, Dim]  # with their values if there is no round

    @staticmethod
    def of(planner: Planner, result: TensorType) -> _Stack:
        row, variables = list(result.shape[1:]), {}
        for axis, size in enumerate(row):
            if not planner.facts.knows(size):
                variables[name := planner.facts.variable("row size")] = 0
                row[axis] = dims.symbol(name)
        return _Stack(_Slot.of(planner, result, is_open=True), tuple(row), dict(variables))

    def push(self, planner: Planner, node: Node, view: View, index: Dim) -> dict[str, Dim]:
        values = {}
        for size, actual in zip(self.row, view.shape, strict=True):
            cases = [dims.zero(size - actual)]
            if not isinstance(size, int) and size.name in self.variables:
                values[str(size.name)] = actual
                cases.append(dims.zero(index))
            problem = f"{node.op.name} at {node.label!r}: the rows that it stacks differ in shape"
            planner.facts.require([Need(tuple(cases), problem)], planner.block)
        rows = self.slot.reserve(planner, (index + 1, *view.shape))
        planner.copy(
            node, view, rows.laid_out(view.shape, rows.strides[1:], index * rows.strides[0])
        )
        return values


def _loop(planner: Planner, node: Node) -> list[View]:
    body: Function = node.attrs["body"]
    facts, carried = planner.facts, 1 + node.attrs["carried"]  # the flag is a state too
    limit, views = planner.value(node.inputs[0]), list(map(planner.view, node.inputs[1:]))
    types = [param.tensor for param in body.params[1:]]
    free = symbols_in(tuple(types[:carried])) - facts.known
    slots = [_Slot.of(planner, kind) for kind in types[:carried]]
    stacks = [_Stack.of(planner, kind) for kind in _types(node)[carried - 1 :]]
    counter, flag = facts.variable("iteration"), facts.variable("flag")
    index, unset = dims.symbol(counter), {k: n for x in stacks for k, n in x.variables.items()}

    planner.block.append(Assign({**_deliver(planner, node, views[:carried], slots, free), **unset}))
    planner.read(flag, slots[0].view().address, "bool")
    facts.known |= {counter, *unset}
    block: Block = []
    with planner.inside(block) as inner:
        inner.facts.known |= free
        inner.learn(types[carried:], [view.shape for view in views[carried:]])
        iteration = planner.allocate((), "int64")
        inner.count(node, index, iteration)
        outputs = inner.run(body, [iteration, *(slot.view() for slot in slots), *views[carried:]])
        values: dict[str, Dim] = {}
        for stack, row in zip(stacks, outputs[carried:], strict=True):
            values |= stack.push(inner, node, row, index)
        block.append(Assign(values | _deliver(inner, node, outputs[:carried], slots, free)))
        inner.read(flag, slots[0].view().address, "bool")
    planner.block.append(Loop(counter, limit, dims.symbol(flag), block))

    # The body's symbols are its own: another loop may have the same body.
    last = {name: facts.variable("last size") for name in sorted(free)}
    planner.block.append(Assign({last[name]: dims.symbol(name) for name in last}))
    facts.known.update(last.values())
    renamed = {name: dims.symbol(other) for name, other in last.items()}
    shapes = [tuple(dims.substitute(n, renamed) for n in slot.kind.shape) for slot in slots[1:]]
    planner.learn(_types(node), [*shapes, *((index, *stack.row) for stack in stacks)])
    ends = [*slots[1:], *(stack.slot for stack in stacks)]
    return [slot.view(kind.shape) for slot, kind in zip(ends, _types(node), strict=True)]


def _measure(planner: Planner, node: Node) -> list[View]:
    sizes = [planner.value(node.inputs[0], index) for index in range(len(_types(node)))]
    problem = f"{node.op.name} at {node.label!r}: the sizes must not be negative"
    # Not as an assumption: those take every symbol to be 0 or more.
    planner.facts.guard(all_of(*(less(-1, n) for n in sizes)), Need((), problem), planner.block)
    planner.learn(_types(node), [(0, size) for size in sizes])
    nothing = View.of(np.empty(0, bool)).buffer
    return [View.dense(nothing, kind.shape, 1) for kind in _types(node)]


CONTROL: dict[Op, Callable[[Planner, Node], list[View]]] = {
    control.if_: _branch,
    control.loop: _loop,
    dynamic.measure: _measure,
}
