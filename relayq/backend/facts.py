"""What a program knows of its sizes at one point: which have values, and what guards have shown."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.errors import Error, listed
from relayq.host.limits import require_memory, usable_memory
from relayq.ir import (
    ITEM,
    Condition,
    Dim,
    Function,
    Fusion,
    Node,
    Shape,
    Symbolic,
    TensorType,
    dims,
    variable,
)
from relayq.ir.rewriting import specialize_nodes
from relayq.ir.types import sizes_in, symbols_in
from relayq.ops.fusion import fused, fused_quantize_rows
from relayq.runtime import expressions
from relayq.runtime.expressions import Number
from relayq.runtime.program import Block, Guard, MemoryLimit, no_more_to_say
from relayq.runtime.views import View


class Need(NamedTuple):
    """An assumption, and what to say if it fails."""

    cases: dims.Assumption
    problem: str
    explain: Callable[[Mapping[str, int]], object] = no_more_to_say


class Facts:
    """Sizes that a guard has found equal are spelled alike after it, so that views line up."""

    def __init__(self, known: Iterable[str], given: Mapping[str, int]) -> None:
        self.known = {*known, *given}
        self.given = given
        self._own: set[str] = set()  # variables that no type mentions, in the whole program
        self._equations: list[tuple[Symbolic, Dim]] = []
        self._spellings: dict[Symbolic, Dim] = {}
        self._met: set[object] = set()
        self._waiting: list[Need] = []  # for a symbol that the data will reveal

    def inside(self) -> Facts:
        """For a branch or a loop's body, whose guards prove nothing outside it."""
        inner = copy.copy(self)
        inner.known, inner._met, inner._waiting = set(self.known), set(self._met), []
        inner._equations, inner._spellings = list(self._equations), dict(self._spellings)
        return inner

    def variable(self, purpose: str) -> str:
        self._own.add(name := f"{purpose} {len(self._own) + 1} of the program")
        return name

    def knows(self, value: Any) -> bool:
        return symbols_in(value) <= self.known

    def require_values(self, value: Any) -> None:
        if missing := symbols_in(value) - self.known:
            raise Error(f"nothing gives the size {listed(sorted(missing))} its value")

    def spelled(self, value: Any) -> Any:
        """A size, or a tuple of them, in its one spelling. Anything else stays as it is."""
        if isinstance(value, tuple):
            return tuple(map(self.spelled, value))
        if not isinstance(value, Symbolic) or not (self.given or self._equations):
            return value
        if value not in self._spellings:
            dim = dims.substitute(value, self.given) if self.given else value
            for old, new in self._equations:
                dim = dims.replace(dim, old, new)
            self._spellings[value] = dim
        return self._spellings[value]

    def view(self, view: View) -> View:
        if not (self.given or self._equations):
            return view
        moved = view._replace(offset=self.spelled(view.offset))
        return moved.laid_out(self.spelled(view.shape), self.spelled(view.strides))

    def equate(self, old: Symbolic, new: Dim) -> None:
        # An arena is sized before its stretch runs, when such a variable may have no value yet.
        if self._own.isdisjoint(dims.symbols(new)):
            self._equations.append((old, new))
            self._spellings.clear()

    def require(self, needs: Iterable[Need], block: Block) -> None:
        """Add guards, now or once their symbols have values."""
        waiting, self._waiting = [*self._waiting, *needs], []
        for need in waiting:
            if need.cases in self._met:
                continue
            if not self.knows(need.cases):
                self._waiting.append(need)
                continue
            self._met.add(need.cases)
            cases = self.spelled(need.cases)
            self.guard(holds(cases), need, block)
            is_equation = len(cases) == 1 and _is_zero(cases[0])
            if is_equation and (solution := dims.solve(cases[0][0])):
                self.equate(*solution)

    def guard(self, condition: Number, need: Need, block: Block, kind: type[Guard] = Guard) -> None:
        """One that can never hold ends the block: its sizes are not fit to plan with."""
        if condition == 1 or (condition != 0 and condition in self._met):
            return
        self._met.add(condition)
        explain = functools.partial(_explain, need.explain, frozenset(self.known), self.given)
        block.append(kind(condition, need.problem, explain))
        if condition == 0:
            raise Error(need.problem)

    def require_room(self, nodes: Iterable[Node], block: Block) -> None:
        """A result may be a view that takes no memory, but its readers would never finish."""
        limit = int(min(usable_memory() / 2, 2**62))
        for kind, node in {node.type: node for node in reversed(list(nodes))}.items():
            if isinstance(kind, TensorType) and self.knows(kind):
                nbytes = nbytes_of(self.spelled(kind.shape), kind.dtype)
                what = f"the tensor {node.label!r}"
                need = Need((), f"{what} is too large", functools.partial(_measure, kind, what))
                self.guard(expressions.at_most(nbytes, limit), need, block, MemoryLimit)

    def match(
        self, types: Sequence[TensorType], shapes: Sequence[Shape], free: set[str], block: Block
    ) -> dict[str, Dim]:
        """The values that tensors of these shapes give the `free` symbols of their types.

        All other sizes are guarded.
        """
        pairs = list(zip(types, shapes, strict=True))
        values: dict[str, Dim] = {}
        for kind, shape in pairs:
            for dim, size in zip(kind.shape, shape, strict=True):
                if isinstance(dim, Symbolic) and dim.name is not None and dim.name in free:
                    values.setdefault(dim.name, size)
        for kind, shape in pairs:
            for dim, size in zip(kind.shape, shape, strict=True):
                if (wanted := dims.substitute(dim, values)) != size:
                    self.require_values(wanted)
                    problem = f"a tensor of type {kind} has the shape {shape}"
                    self.require([Need((dims.zero(wanted - size),), problem)], block)
        return values


def needs_of(nodes: Iterable[Node]) -> Iterator[Need]:
    """What their type rules took for granted."""
    broadcasts = set()
    for node in nodes:
        types = tuple(x.type for x in node.inputs)
        if node.op is ITEM or not any(sizes_in((node.type, *types, *node.attrs.values()))):
            continue
        inner = [node]
        if node.op in (fused, fused_quantize_rows):
            inner = [x for x in node.attrs["body"].nodes if x.inputs]
        for each in inner:
            if each.op.fusion is Fusion.ELEMENTWISE:  # which are many, and need the same
                if (shapes := tuple(x.shape for x in each.inputs)) in broadcasts:
                    continue
                broadcasts.add(shapes)
            yield from _assumed_by(each)


def _assumed_by(node: Node) -> Iterator[Need]:
    problem = f"{node.op.name} at {node.label!r} cannot take these sizes"
    sizes = list(sizes_in((node.type, *node.attrs.values())))
    with dims.assumptions() as assumed:
        for divisor in (divisor for size in sizes for divisor in dims.divisors(size)):
            dims.may_hold((divisor - 1,), (-divisor - 1,))
        # A body has symbols of its own, and is matched to its operands where it runs.
        if not any(isinstance(attr, Function) for attr in node.attrs.values()):
            node.op.infer(*(x.type for x in node.inputs), **node.attrs)
        for size in sizes_in(node.type):
            dims.may_reach(size, 0)
    yield from (Need(cases, problem, functools.partial(_retype, node)) for cases in assumed)


def need_of(condition: Condition) -> Need:
    return Need(condition.assumption, condition.problem, condition.check)


def holds(assumption: dims.Assumption) -> Number:
    return expressions.any_of(*map(_holds, assumption))


def nbytes_of(shape: Shape, dtype: str) -> Number:
    return expressions.product((*shape, np.dtype(dtype).itemsize))


def _is_zero(case: Shape) -> bool:
    return len(case) == 2 and case[0] == -case[1]


def _holds(case: Shape) -> Number:
    if _is_zero(case):
        return expressions.equal(case[0], 0)
    open_sizes = (size for size in case if not dims.is_nonnegative(size))
    return expressions.all_of(*(expressions.less(-1, size) for size in open_sizes))


def _explain(
    explain: Callable[[Mapping[str, int]], object],
    known: frozenset[str],
    given: Mapping[str, int],
    variables: Mapping[str, int],
) -> None:
    explain({**{name: size for name, size in variables.items() if name in known}, **given})


def _retype(node: Node, sizes: Mapping[str, int]) -> None:
    """The type rule has the clearest words, once it sees numbers."""
    inputs = [variable(None, x.tensor) for x in node.inputs]
    specialize_nodes([*inputs, node.with_inputs(inputs)], sizes)


def _measure(kind: TensorType, what: str, sizes: Mapping[str, int]) -> None:
    nbytes = nbytes_of(tuple(dims.substitute(dim, sizes) for dim in kind.shape), kind.dtype)
    if isinstance(nbytes, int):
        require_memory(nbytes, what)
