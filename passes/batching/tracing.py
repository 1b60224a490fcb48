"""Following the samples through a function, and through the functions that its nodes hold."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from relayq import ops
from relayq.ir import ITEM, Function, Node
from relayq.ops import control, qnn
from relayq.ops.fusion import fused, fused_quantize_rows
from relayq.passes.batching.axes import result_types

Where = TypeVar("Where", bound=Hashable)


@dataclass(frozen=True)
class Mixed:
    """A tensor in which a sample may depend on the others, because of this node."""

    by: Node


# None is a tensor that owes nothing to the samples.
State: TypeAlias = Where | Mixed | None


class Tracer(abc.ABC, Generic[Where]):
    """A subclass says what is known of where a tensor holds its samples."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, tuple[State[Where], ...]] = {}

    @abc.abstractmethod
    def step(self, node: Node, inputs: Sequence[State[Where]]) -> Sequence[State[Where]]:
        """The state of each result, for a node that holds no function."""

    @abc.abstractmethod
    def either(self, node: Node, a: Where | None, b: Where | None) -> State[Where]:
        """Of a tensor that is one of two, as after a branch."""

    @abc.abstractmethod
    def may_steer(self, condition: Where) -> bool:
        """Whether a branch or a loop may depend on such a tensor."""

    def outputs(
        self, function: Function, params: Sequence[State[Where]]
    ) -> tuple[State[Where], ...]:
        key = (function, *params)
        if key not in self._traced:  # else nested loops would take exponential time
            known: dict[Node, Sequence[State[Where]]]
            known = {param: [state] for param, state in zip(function.params, params, strict=True)}
            for node in function.nodes[len(params) :]:
                if node.op is ITEM:
                    known[node] = [known[node.inputs[0]][node.attrs["index"]]]
                else:
                    known[node] = self._results(node, [known[x][0] for x in node.inputs])
            self._traced[key] = tuple(known[output][0] for output in function.outputs)
        return self._traced[key]

    def _results(self, node: Node, inputs: Sequence[State[Where]]) -> Sequence[State[Where]]:
        if node.op is fused:
            return self.outputs(node.attrs["body"], inputs)
        if node.op is fused_quantize_rows:
            body = node.attrs["body"]
            return self.step(qnn.quantize_rows(*body.outputs), self.outputs(body, inputs))
        if node.op is control.if_:
            sides = (self.outputs(node.attrs[side], inputs[1:]) for side in ("then", "otherwise"))
            return self._steered(node, inputs[:1], self._merged(node, *sides))
        if node.op is control.loop:
            return self._loop(node, inputs)
        return self.step(node, inputs)

    def _loop(self, node: Node, inputs: Sequence[State[Where]]) -> Sequence[State[Where]]:
        body, count = node.attrs["body"], node.attrs["carried"]
        carried, captured = list(inputs[2 : 2 + count]), inputs[2 + count :]
        while True:
            again, *results = self.outputs(body, [None, None, *carried, *captured])
            before, carried = carried, self._merged(node, carried, results[:count])
            if carried == before:
                break
        stacks = zip(map(_stacked, body.outputs[1 + count :]), results[count:], strict=True)
        rows = [self.step(stack, [state])[0] for stack, state in stacks]
        return self._steered(node, [*inputs[:2], again], [*carried, *rows])

    def _merged(
        self, node: Node, first: Sequence[State[Where]], second: Sequence[State[Where]]
    ) -> list[State[Where]]:
        return [
            a if isinstance(a, Mixed) else b if isinstance(b, Mixed) else self.either(node, a, b)
            for a, b in zip(first, second, strict=True)
        ]

    def _steered(
        self, node: Node, conditions: Sequence[State[Where]], results: Sequence[State[Where]]
    ) -> Sequence[State[Where]]:
        for condition in conditions:
            if isinstance(condition, Mixed):
                return everywhere(node, condition)
            if condition is not None and not self.may_steer(condition):
                return everywhere(node, Mixed(node))
        return results


def _stacked(row: Node) -> Node:
    """A loop's rows gain a first axis."""
    return ops.broadcast_to(row, shape=(1, *row.shape))


def everywhere(node: Node, state: State[Where]) -> list[State[Where]]:
    return [state] * len(result_types(node))


def first_mixed(states: Sequence[object]) -> Mixed | None:
    return next((state for state in states if isinstance(state, Mixed)), None)
