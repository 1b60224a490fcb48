"""Conditions on the sizes of a model's inputs, checked once for a whole call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relayq.backend.compiled import Compiled
from relayq.backend.facts import holds
from relayq.backend.schedule import named_sizes
from relayq.ir import Array, Function, check_conditions
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import Values, all_of, evaluate
from relayq.runtime.shapes import KnownSizes, ShapeBinder


class Checked:
    """A batch may then run in parts, whose sizes need not meet the conditions."""

    def __init__(self, function: Function, compile: Callable[[Function], Compiled]) -> None:
        types = [param.tensor for param in function.params]
        given = set(named_sizes(types))
        self._bind = ShapeBinder(types)
        self._conditions = [c for c in function.conditions if c.symbols <= given]
        self._all_hold = all_of(*(holds(c.assumption) for c in self._conditions))
        others = (c for c in function.conditions if c not in self._conditions)
        self._run = compile(function.with_conditions(others))
        self._passed: list[tuple[int, ...]] | None = None
        self.is_native = self._run.is_native

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        shapes = [array.shape for array in arrays]
        if shapes != self._passed:
            sizes: KnownSizes = {}
            self._bind(arrays, sizes)
            if not evaluate(self._all_hold, Values(sizes)):
                check_conditions(self._conditions, sizes)
            self._passed = shapes
        return self._run(arrays, times=times)
