"""A model that is called on one chunk after another, and keeps its state between them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relayq.ir import Array
from relayq.report.text import printable
from relayq.report.timing import Timing, median_timing
from relayq.runtime.executor import StepTime

if TYPE_CHECKING:
    from relayq.api.model import Model, TensorInfo


class Stream:
    """Called as its model is, without the state's inputs and outputs. Calls take turns.

    It gives the same bytes as passing the state by hand. A call that fails leaves the state as it
    was. It pickles, with its model. On the CPU, and with no interpreted step, a cache that the
    model concatenates onto is appended to in place, in room that doubles when it is full.

    State starts as zeros, or as the zero point of an integer state. The first chunk decides its
    sizes, so another batch size needs `reset()`. A free axis takes the first that applies: the size
    of its symbol in the chunk or a first value; 0, if it grows; its size in the output, if the
    chunk decides that; the first axis of the chunk's first input.
    """

    def __init__(
        self, model: Model, start: Mapping[str, Array], values: Sequence[Array] | None = None
    ) -> None:
        self._model, self._layout, self._signature = model, model._state, model._chunk_signature
        self._start = start
        self._values = values  # None until a first chunk has decided their sizes
        self._lock = threading.Lock()

    @property
    def inputs(self) -> list[TensorInfo]:
        return [info for info in self._model.inputs if info.name not in self._layout.names]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._layout.without_state(self._model.outputs))

    @property
    def state(self) -> dict[str, Array]:
        """Copies, by input name. Before the first chunk, a batch that is not fixed is 1."""
        with self._lock:
            values = self._values or self._layout.initial(None, self._start)
            return dict(zip(self._layout.names, map(np.array, values), strict=True))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They are the caller's to keep."""
        names = self._layout.without_state(self._model._output_names)
        return dict(zip(names, self._advance(self._signature.arrays(feed)), strict=True))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """One array, or a tuple of several."""
        signature = self._signature
        outputs = self._advance(
            signature.mixed(arrays, named) if named else signature.ordered(arrays)
        )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def reset(self) -> None:
        """Go back to the state that the stream was made with."""
        with self._lock:
            self._values = None

    def copy(self) -> Stream:
        """A stream that goes its own way from here."""
        with self._lock:
            values = self._values and [np.array(value) for value in self._values]
        return Stream(self._model, self._start, values)

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> Timing:
        """`Model.profile` of the next call. The state stays as it is."""
        chunk = self._signature.arrays(feed)
        with self._lock:
            return median_timing(lambda times: self._step(chunk, times), repeats)

    def _advance(self, chunk: Sequence[Array]) -> Sequence[Array]:
        with self._lock:
            outputs, self._values = self._step(chunk, None)
        return outputs

    def _step(
        self, chunk: Sequence[Array], times: list[StepTime] | None
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        """The outputs and the next state. The present one must stay valid: this call may fail."""
        layout = self._layout
        values = self._values or layout.initial(chunk, self._start)
        results = self._model._outputs(layout.joined(chunk, layout.with_room(values)), times)
        return list(map(np.asarray, layout.without_state(results))), layout.next_state(results)

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Stream:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            values = self._values and [np.array(value) for value in self._values]
        return Stream, (self._model, self._start, values)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(spelled, side)) for side in (self.inputs, self.outputs))
        return printable(f"<relayq.Stream ({inputs}) -> {outputs}>")


def spelled(info: TensorInfo) -> str:
    return f"{info.name}: {info.dtype}[{', '.join(map(str, info.shape))}]"
