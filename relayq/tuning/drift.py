"""Noise that builds up in a state, which no single step shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from relayq.errors import Error
from relayq.ir import Array, Function, IRModule, Node
from relayq.passes.quantization.profiling.profile import Excerpt
from relayq.runtime.feeds import Signature
from relayq.runtime.state import State, pairs_of
from relayq.tuning.running import Runner, compiled

# Neighbouring steps tell much the same, so only about this many are measured.
_MEASURED_STEPS = 32


class Replay:
    """A profile's consecutive chunks, run as a stream in which each model carries its own state."""

    def __init__(self, mod: IRModule, compared: Sequence[Node], excerpt: Excerpt) -> None:
        main, self._count = mod.main, len(compared)
        self._state = State(main, pairs_of(mod))
        self._signatures = Signature(main), Signature(self._state.chunk)
        self.steps = excerpt if self._state.pairs and compared else ()
        self._expected: list[Sequence[Array]] = []
        if self.steps:
            run = compiled(Function(main.params, [*compared, *self.state_of(main)]))
            try:
                self._expected = list(self._measured(run))
            except Error:  # the profile was made at another batch size, or with another state
                self.steps = ()

    def state_of(self, function: Function) -> Sequence[Node]:
        """What a runner for `results` must give after the compared tensors."""
        return self._state.next_state(function.outputs) if self.steps else ()

    def results(self, run: Runner) -> Iterator[tuple[Sequence[Array], Sequence[Array]]]:
        """The compared tensors of the float model and of `run`, at the steps that are measured."""
        return zip(self._expected, self._measured(run), strict=True)

    def _measured(self, run: Runner) -> Iterator[Sequence[Array]]:
        (whole, chunk), stride = self._signatures, len(self.steps) // _MEASURED_STEPS + 1
        values: Sequence[Array] = ()
        for index, step in enumerate(self.steps):
            continues = bool(values) and len(step) < len(whole.names)
            arrays = (
                self._state.joined(chunk.ordered(step), values)
                if continues
                else whole.ordered(step)
            )
            results = run(arrays)
            values = results[self._count :]
            if continues and index % stride == 0:
                yield results[: self._count]
