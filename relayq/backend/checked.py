"""Conditions on the size of a batch, checked once for a whole call."""

from __future__ import annotations

from collections.abc import Sequence

from relayq.backend.facts import holds
from relayq.backend.runnable import Runnable
from relayq.ir import Array, Condition, Function, TensorType, check_conditions
from relayq.ir.types import symbols_in
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import Values, all_of, evaluate
from relayq.runtime.shapes import KnownSizes, ShapeBinder, named_sizes


def split_conditions(function: Function) -> tuple[list[Condition], Function]:
    """Those on the inputs' first axis, and the function with the others, which become guards."""
    given = set(named_sizes(param.type for param in function.params))
    firsts = symbols_in(tuple(param.shape[:1] for param in function.params))
    early = [c for c in function.conditions if c.symbols <= given and c.symbols & firsts]
    return early, function.with_conditions(c for c in function.conditions if c not in early)


class Checked:
    """A batch may then run in parts, whose sizes need not meet the conditions."""

    def __init__(
        self, run: Runnable, types: Sequence[TensorType], conditions: Sequence[Condition]
    ) -> None:
        self._run = run
        self._bind = ShapeBinder(types)
        self._conditions = conditions
        self._all_hold = all_of(*(holds(c.assumption) for c in conditions))
        self._symbols = {name for condition in conditions for name in condition.symbols}
        self._passed: list[int] | None = None
        self.is_native = getattr(run, "is_native", True)

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        sizes: KnownSizes = {}
        self._bind(arrays, sizes)
        if (values := [sizes[name] for name in self._symbols]) != self._passed:
            if not evaluate(self._all_hold, Values(sizes)):
                check_conditions(self._conditions, sizes)
            self._passed = values
        return self._run(arrays, times=times)
