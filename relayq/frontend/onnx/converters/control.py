"""Loop and Scan, and what they share with If."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import (
    Call,
    Stacked,
    Tensors,
    Value,
    converts,
    supports,
)
from relayq.frontend.onnx.converters.sequences import rows
from relayq.ir import Dim, Node, TensorType, const, dims
from relayq.ir.types import require
from relayq.ops import control

# From the iteration, the flag and the state, to the flag, the state and the rows.
Step = Callable[[Node, Node, list[Value]], Sequence[Value]]


def as_tensor(value: Value) -> Node:
    return value if isinstance(value, Node) else rows(value)


def like(model: Value, node: Node) -> Value:
    return node if isinstance(model, Node) else Stacked(node)


def results_like(node: Node, models: Sequence[Value]) -> list[Value]:
    return [like(model, node[index]) for index, model in enumerate(models)]


def common_type(call: Call, start: int, a: TensorType, b: TensorType) -> TensorType:
    """A type, as seen from outside a body, for a tensor that has either of two."""
    supports(a.dtype == b.dtype, f"a result that is either {a} or {b}")
    builder = call.builder
    return a.with_shape(
        m if m == n and not builder.is_inner(m, start) else builder.data_symbol("size")
        for m, n in zip(a.shape, b.shape, strict=True)
    )


@converts("Loop")
def loop(
    call: Call,
    limit: Node | None = None,
    go_on: Node | None = None,
    *state: Value,
    body: GraphProto,
) -> list[Value]:
    # The body may declare its counter and its flag as vectors of one element.
    ranks = [len(value.type.tensor_type.shape.dim) for value in body.input[:2]]

    def step(iteration: Node, flag: Node, carried: list[Value]) -> Sequence[Value]:
        shaped = map(compose.reshape, (iteration, flag), ((1,) * rank for rank in ranks))
        again, *results = call.scope.subgraph(body, [*call.accept(*shaped), *carried], body=True)
        return [flag if go_on is None else again, *results]

    limit = limit or const(np.iinfo(np.int64).max, "int64")
    return _loop(call, limit, go_on or const(True), list(state), step)


def _loop(call: Call, limit: Node, go_on: Node, state: list[Value], step: Step) -> list[Value]:
    builder, carried = call.builder, len(state)
    initial = call.accept(*_initial_tensors(call, state, step))
    # Each round may find more.
    key = call.origin, hash(call.proto.SerializeToString())
    varying = call.scope.model.varying.setdefault(key, set())
    while True:
        start = builder.now
        iteration, flag = _counter_and_flag(call)
        params = [_state_param(call, n, x, varying) for n, x in enumerate(initial)]
        with builder.conditions_apart() as conditions:
            again, *values = step(iteration, flag, list(map(like, state, params)))
        outputs = call.accept(compose.reshape(as_tensor(again), ()), *map(as_tensor, values))
        changed = _changed_sizes(params, outputs[1:])
        if changed <= varying:
            break
        varying |= changed

    count = _trip_count(call, limit, go_on, outputs[0], flag)
    results = [
        common_type(call, start, x.tensor, x.tensor) for x in (*params, *outputs[1 + carried :])
    ]
    results[carried:] = [row.with_shape((count, *row.shape)) for row in results[carried:]]
    (body,), captured = builder.close(start, [iteration, flag, *params], outputs)
    body = body.with_conditions(conditions)
    operands = (compose.reshape(limit, ()), compose.reshape(go_on, ()), *initial, *captured)
    return results_like(
        control.loop(*operands, body=body, carried=carried, results=results), values
    )


def _initial_tensors(call: Call, state: list[Value], step: Step) -> list[Node]:
    """An empty sequence has no shape of its own: a trial of the body shows what goes into it."""
    empty = Tensors(())
    if empty not in state:
        return list(map(as_tensor, state))
    start = call.builder.now
    tensors = []
    with call.builder.conditions_apart():
        _, *trial = step(*_counter_and_flag(call), state)
    for before, after in zip(state, trial, strict=False):
        tensor = as_tensor(after if before == empty else before)
        if before == empty:
            inner = any(call.builder.is_inner(size, start) for size in tensor.shape[1:])
            supports(not inner, "a sequence of tensors whose shapes depend on the iteration")
            tensor = compose.zeros((0, *tensor.shape[1:]), tensor.dtype)
        tensors.append(tensor)
    return tensors


def _counter_and_flag(call: Call) -> tuple[Node, Node]:
    counter, flag = (call.builder.variable(None, TensorType((), t)) for t in ("int64", "bool"))
    return counter, flag


def _state_param(call: Call, index: int, initial: Node, varying: set[tuple[int, int]]) -> Node:
    shape = [
        call.builder.data_symbol("size") if (index, axis) in varying else size
        for axis, size in enumerate(initial.shape)
    ]
    return call.builder.variable(None, initial.tensor.with_shape(shape))


def _changed_sizes(before: Sequence[Node], after: Sequence[Node]) -> set[tuple[int, int]]:
    changed = set()
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        require(old.rank == new.rank, f"its state changes rank, from {old.type} to {new.type}")
        changed |= {(index, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis]}
    return changed


def _trip_count(call: Call, limit: Node, go_on: Node, again: Node, flag: Node) -> Dim:
    builder = call.builder
    never_stops = builder.number(go_on) and (again is flag or builder.number(again))
    (count,) = builder.elements(limit)
    if never_stops and count is not None:
        return builder.arithmetic.maximum(count, 0)
    return builder.data_symbol("iterations")


@converts("Scan")
def scan(call: Call, *operands: Any, body: GraphProto, num_scan_inputs: int, **attrs: Any) -> Any:
    if call.opset >= 9:
        return _scan(call, operands, body, num_scan_inputs, **attrs)
    # Opset 8 scans each sample of a batch.
    lengths, *batched = operands
    supports(lengths is None, "a length for each sample")
    directions = attrs.get("directions", ())

    def sample(index: Node, flag: Node, state: list[Value]) -> Sequence[Value]:
        parts = [ops.take(x, index, axis=0) for x in batched]
        return [flag, *_scan(call, parts, body, num_scan_inputs, scan_input_directions=directions)]

    return _loop(call, compose.size_scalar(batched[0].shape[0]), const(True), [], sample)


def _scan(
    call: Call,
    operands: Sequence[Node],
    body: GraphProto,
    scanned: int,
    *,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    carried = len(operands) - scanned
    sources = []
    for n, x in enumerate(operands[carried:]):
        x = compose.move_axis(x, _entry(scan_input_axes, n), 0)
        sources += call.accept(compose.flip(x, 0) if _entry(scan_input_directions, n) else x)
    steps = sources[0].shape[0]
    require(all(dims.may_equal(x.shape[0], steps) for x in sources), "its inputs differ in length")
    for x in sources[1:]:
        call.require(x.shape[0], "equal", steps, "scans inputs of one length")

    def step(index: Node, flag: Node, state: list[Value]) -> Sequence[Value]:
        items = call.accept(*(ops.take(x, index, axis=0) for x in sources))
        return [flag, *call.scope.subgraph(body, [*state, *items], body=True)]

    results = _loop(call, compose.size_scalar(steps), const(True), list(operands[:carried]), step)
    for n, stack in enumerate(map(as_tensor, results[carried:])):
        stack = compose.flip(stack, 0) if _entry(scan_output_directions, n) else stack
        results[carried + n] = compose.move_axis(stack, 0, _entry(scan_output_axes, n))
    return results


def _entry(values: Sequence[int], index: int) -> int:
    return values[index] if values else 0
