"""If, and the rest of a graph after an If whose branches differ in rank."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto

from relayq.frontend import compose
from relayq.frontend.onnx.call import (
    Call,
    Flag,
    NodeError,
    RanksDiffer,
    Unsupported,
    Value,
    converts,
)
from relayq.frontend.onnx.converters.control import as_tensor, common_type, like, results_like
from relayq.ir import Condition, Function, Node, Symbolic, const
from relayq.ops import control

# Converts what runs when the flag has this value.
Side = Callable[[bool], list[Value]]


@converts("If")
def if_(
    call: Call, condition: Node, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Value]:
    graphs, known = {True: then_branch, False: else_branch}, call.builder.number(condition)
    if known is not None:
        return call.scope.subgraph(graphs[bool(known.item())], [], body=False)
    (size,) = call.builder.elements(condition)
    flag = size if isinstance(size, Symbolic) else condition
    if flag in call.scope.taken:
        return call.scope.subgraph(graphs[call.scope.taken[flag]], [], body=False)

    def side(value: bool) -> list[Value]:
        return call.scope.assuming(flag, value).subgraph(graphs[value], [], body=True)

    return either(call, flag, side)


def either(call: Call, flag: Flag, side: Side) -> list[Value]:
    """The results of the side that the flag picks.

    A side may be for other sizes than the inputs have, as one for each sample rate is, or give a
    rank that its readers cannot take. It then has no meaning, and a call that takes it is refused.
    """
    start = call.builder.now
    values, conditions, problem = _sides(call, side)
    if len(values) == 1:
        ((valid, results),) = values.items()
        reason = f"took a branch that does not fit the inputs' shapes: {problem}"
        if isinstance(flag, Symbolic):  # no branch is left, so calibration sees these layers
            for condition in conditions[valid]:
                call.builder.require(condition)
            call.require(flag, "equal", int(valid), reason)
            return results
        values[not valid] = [_blank(call, start, value) for value in results]
        conditions[not valid] = [call.condition(0, "equal", 1, reason)]
    yes, no = (call.accept(*map(as_tensor, values[value])) for value in (True, False))
    for a, b in zip(yes, no, strict=True):
        if a.rank != b.rank:
            raise RanksDiffer(a.tensor, b.tensor, flag)
    types = [common_type(call, start, a.tensor, b.tensor) for a, b in zip(yes, no, strict=True)]
    branches, captured = call.builder.close(start, [], yes, no)
    then, otherwise = map(Function.with_conditions, branches, (conditions[True], conditions[False]))
    chooser = flag if isinstance(flag, Node) else compose.size_scalar(flag, "bool")
    node = control.if_(
        compose.reshape(chooser, ()), *captured, then=then, otherwise=otherwise, results=types
    )
    return results_like(node, values[True])


def _sides(
    call: Call, side: Side
) -> tuple[dict[bool, list[Value]], dict[bool, Sequence[Condition]], str]:
    """The results and the conditions of those that have a meaning, and why the other has none."""
    values: dict[bool, list[Value]] = {}
    conditions: dict[bool, Sequence[Condition]] = {}
    problems: list[NodeError] = []
    for value in (True, False):
        with call.builder.conditions_apart() as conditions[value]:
            try:
                values[value] = side(value)
            except NodeError as problem:
                if isinstance(problem.__cause__, Unsupported | RanksDiffer):  # our own limits
                    raise
                problems.append(problem)
    if not values:
        raise problems[-1]
    return values, conditions, "".join(map(str, problems))


def _blank(call: Call, start: int, value: Value) -> Value:
    """Stands for a result that is never computed."""
    model = as_tensor(value)
    shape = [0 if call.builder.is_inner(size, start) else size for size in model.shape]
    fill = const(np.nan if compose.is_float(model) else 0, model.dtype)
    return like(value, compose.broadcast_to(fill, shape))
