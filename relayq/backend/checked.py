"""Conditions on the sizes of a model's inputs, checked once for a whole call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relayq.backend.compiled import Compiled
from relayq.ir import Array, Function, check_conditions, dims
from relayq.ops.interpreter import KnownSizes, bind_sizes
from relayq.runtime.executor import StepTime


class Checked:
    """A batch may then run in parts, whose sizes need not meet the conditions."""

    def __init__(self, function: Function, compile: Callable[[Function], Compiled]) -> None:
        self._types = [param.tensor for param in function.params]
        given = {name for kind in self._types for dim in kind.shape for name in dims.symbols(dim)}
        self._conditions = [c for c in function.conditions if c.symbols <= given]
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
            bind_sizes(self._types, arrays, sizes)
            check_conditions(self._conditions, sizes)
            self._passed = shapes
        return self._run(arrays, times=times)
