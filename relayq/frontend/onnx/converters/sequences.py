"""Sequences and optional values, which exist only during import: the IR has tensors alone."""

import dataclasses

from onnx import GraphProto

from relayq import ops
from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, Chunks, Stacked, Tensors, Value, converts
from relayq.frontend.onnx.converters.movement import whole_split
from relayq.frontend.onnx.limits import MAX_MADE_NODES, require_few
from relayq.frontend.onnx.loading import all_nodes
from relayq.ir import Node, const, dims, fixed
from relayq.ir.types import require

Listed = Tensors | Stacked | Chunks


def rows(sequence: Listed) -> Node:
    if isinstance(sequence, Stacked):
        return sequence.rows
    if isinstance(sequence, Chunks):
        raise Error("the parts of a symbolic size may differ; fix that size with `shape=`")
    require(sequence.items, "the sequence is empty")
    return compose.stack(sequence.items, 0)


def _items(sequence: Listed) -> list[Node]:
    if isinstance(sequence, Tensors):
        return list(sequence.items)
    stack = rows(sequence)
    (count,) = fixed(stack.shape[:1])
    require_few(count, "taking its sequence apart")
    return [compose.pick(stack, 0, n) for n in range(count)]


@converts("SequenceEmpty", "SequenceConstruct")
def construct(call: Call, *items: Node, dtype: int = 1) -> Tensors:
    return Tensors(items)


@converts("SequenceLength")
def length(call: Call, sequence: Listed) -> Node:
    if isinstance(sequence, Chunks):
        return compose.size_scalar(dims.ceildiv(sequence.whole.shape[sequence.axis], sequence.each))
    count = len(sequence.items) if isinstance(sequence, Tensors) else sequence.rows.shape[0]
    return compose.size_scalar(count)


@converts("SequenceAt")
def at(call: Call, sequence: Listed, position: Node) -> Node:
    known = call.builder.number(position)
    if known is not None and isinstance(sequence, Tensors):
        return sequence.items[int(known.item())]
    if isinstance(sequence, Chunks):
        size, each = sequence.whole.shape[sequence.axis], sequence.each
        (index,) = call.sizes(compose.from_start(position, dims.ceildiv(size, each)))
        call.require(size, "at_least", index * each + 1, "reads beyond the end of its sequence")
        count = call.builder.arithmetic.minimum(each, size - index * each)
        return compose.narrow(sequence.whole, sequence.axis, index * each, count)
    return ops.take(rows(sequence), compose.reshape(position, ()), axis=0)


@converts("SequenceInsert")
def insert(call: Call, sequence: Listed, x: Node, position: Node | None = None) -> Listed:
    if position is None and isinstance(sequence, Stacked):
        return Stacked(ops.concatenate(sequence.rows, compose.unsqueeze(x, 0), axis=0))
    items = _items(sequence)
    index = len(items) if position is None else call.number(position)
    require(abs(index) <= len(items), f"a sequence of {len(items)} has no position {index}")
    items.insert(index, x)
    return Tensors(tuple(items))


@converts("SequenceErase")
def erase(call: Call, sequence: Listed, position: Node | None = None) -> Tensors:
    items = _items(sequence)
    del items[-1 if position is None else call.number(position)]
    return Tensors(tuple(items))


@converts("SequenceMap")
def map_(call: Call, *operands: Value, body: GraphProto) -> list[Tensors]:
    columns = [None if isinstance(x, Node) else _items(x) for x in operands]
    count, results = len(columns[0] or ()), []
    require(all(c is None or len(c) == count for c in columns), "its sequences differ in length")
    scope = dataclasses.replace(call.scope, copies=call.scope.copies * count)
    require_few(scope.copies * len(list(all_nodes(body.node))), "unrolling it")
    for n in range(count):
        pairs = zip(operands, columns, strict=True)
        arguments = [x if items is None else call.accept(items[n])[0] for x, items in pairs]
        results.append(scope.subgraph(body, arguments, body=False))
    return [Tensors(items) for items in zip(*results, strict=True)]


@converts("SplitToSequence")
def split_to_sequence(
    call: Call, x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> Listed:
    axis = compose.from_front(axis, x.rank)
    if split is not None and split.rank:
        return Tensors(tuple(whole_split(call, x, axis, call.sizes(split))))
    size, each = x.shape[axis], 1 if split is None else call.sizes(split)[0]
    call.require(each, "at_least", 1, "needs a length for its parts")
    squeezed = split is None and not keepdims
    if isinstance(size, int) and isinstance(each, int) and size <= each * MAX_MADE_NODES:
        parts = compose.split(x, axis, (min(each, size - n) for n in range(0, size, each)))
        return Tensors(tuple(compose.squeeze(part, axis) if squeezed else part for part in parts))
    if size % each != 0:
        return Chunks(x, axis, each)
    shape = (*x.shape[:axis], size // each, *([] if squeezed else [each]), *x.shape[axis + 1 :])
    return Stacked(compose.move_axis(compose.reshape(x, shape), axis, 0))


@converts("ConcatFromSequence")
def concat_from_sequence(call: Call, sequence: Listed, *, axis: int, new_axis: int = 0) -> Node:
    if new_axis:
        return compose.move_axis(rows(sequence), 0, axis)
    if isinstance(sequence, Tensors):
        return compose.concatenate(sequence.items, axis)
    stack = rows(sequence)
    axis = compose.from_front(axis, stack.rank - 1)
    return compose.flatten(compose.move_axis(stack, 0, axis), axis, axis + 2)


@converts("Optional", "OptionalGetElement")
def optional(call: Call, value: Value | None = None, *, type: object = None) -> Value:
    if value is None:
        raise Error("an optional with no value is not supported")
    return value


@converts("OptionalHasElement")
def has_element(call: Call, value: Value | None = None) -> Node:
    return const(value is not None)
