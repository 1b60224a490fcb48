"""A dataset of consecutive chunks, as feeds that hold the state which the float model carries."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.ir import Array, Function, IRModule
from relayq.ir.language import language_of
from relayq.passes.batching import BatchSignature
from relayq.passes.quantization.encodings import zero_points
from relayq.passes.quantization.profiling.dataset import Batch, arrays_of, items_of
from relayq.passes.quantization.profiling.profile import SAMPLE_BYTES, Profile
from relayq.runtime.state import State, pairs_of
from relayq.tuning.running import Runner, compiled

# Past either, a growing state starts again. Few models were trained on more positions than this,
# and a profile must have room for samples to fit on and to check on.
LONGEST_CACHE, LARGEST_CACHE_BYTES = 2048, SAMPLE_BYTES // 8
# The first chunks are kept in order: enough for a state that forgets a hundredth on each step.
_EXCERPT_STEPS, _EXCERPT_BYTES = 512, SAMPLE_BYTES // 8


def with_carried_state(dataset: Any, mod: IRModule) -> Any:
    """The dataset as it is, unless the float module has state."""
    if not (pairs := pairs_of(mod)):
        return dataset
    state = State(mod.main, pairs, zero_points(mod))
    return Recordings(dataset, mod.main, state, are_passages=language_of(mod) is not None)


def with_excerpt(profile: Profile, dataset: Any) -> Profile:
    """With the first chunks of a dataset that `with_carried_state` gave, once it has been read."""
    is_ours = isinstance(dataset, Recordings)
    return dataclasses.replace(profile, excerpt=dataset.excerpt) if is_ours else profile


class Recordings:
    """Read once. None parts two recordings. Items that give the state pass as they are.

    Passages of text are each a recording of their own.
    """

    def __init__(self, dataset: Any, function: Function, state: State, are_passages: bool) -> None:
        self._are_passages = are_passages
        self._dataset, self._function, self.state = dataset, function, state
        self._signature = BatchSignature(state.chunk)
        self._names = [param.label for param in function.params]
        self.is_carried = False  # known once reading has begun
        self.continues = False  # whether the latest feed has its state from the one before
        self.excerpt: list[tuple[Array, ...]] = []
        self._bytes = 0

    def __iter__(self) -> Iterator[Any]:
        items = iter(items_of(self._dataset, self._signature, self.state.chunk))
        head = list(itertools.islice(items, 1))
        items = itertools.chain(head, items)
        self.is_carried = not (head and self._gives_state(head[0]))
        return self._carried(items) if self.is_carried else items

    @functools.cached_property
    def _run(self) -> Runner:
        return compiled(self._function)

    def _gives_state(self, item: Any) -> bool:
        """A pair that does not fit the inputs is `(chunk, labels)`."""
        item = item.data if hasattr(item, "provide_data") else item
        if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
            item = item[0]
        if isinstance(item, Mapping):
            return any(name in item for name in self.state.names)
        if not isinstance(item, tuple | list) or len(item) != len(self._names):
            return False
        try:
            BatchSignature(self._function).ordered(item)
        except Error:
            return len(item) > 2
        return True

    def _carried(self, items: Iterable[Any]) -> Iterator[Batch]:
        values: Sequence[Array] | None = None
        for index, item in enumerate(items):
            if item is None or getattr(item, "starts_recording", False):
                values = None
            try:
                for chunk in self._chunks(item):
                    if self._are_passages:
                        arrays = self.state.joined(chunk, self.state.initial(chunk, {}))
                    else:
                        arrays, values = self._step(chunk, values)
                        self._keep(chunk if self.continues else arrays)
                    feed = dict(zip(self._names, arrays, strict=True))
                    yield Batch(feed, getattr(item, "samples", ()))
            except Error as problem:
                hint = "; None parts two recordings" * isinstance(item, list | Iterator)
                raise Error(f"calibration item {index}: {problem}{hint}") from None

    def _chunks(self, item: Any) -> Iterable[list[Array]]:
        if item is None:
            return []
        arrays = arrays_of(item, self._signature, self.state.chunk)
        if arrays and not any(array.size for array in arrays):
            return []
        return self._signature.samples(arrays) if self._signature.is_too_large(arrays) else [arrays]

    def _step(
        self, chunk: Sequence[Array], values: Sequence[Array] | None
    ) -> tuple[Sequence[Array], Sequence[Array] | None]:
        """All the inputs, and the next state if it is fit to go on from."""
        self.continues = values is not None
        try:
            arrays = self.state.joined(chunk, values or self.state.initial(chunk, {}))
            values = self.state.next_state(self._run(arrays))
        except Error:
            if not self.continues:
                raise
            return self._step(chunk, None)  # another batch size, or the model has no more positions
        is_spoilt = any(np.isnan(value).any() for value in values)
        return arrays, None if is_spoilt or (self.continues and self._is_full(values)) else values

    def _keep(self, arrays: Sequence[Array]) -> None:
        self._bytes += sum(array.nbytes for array in arrays)
        if len(self.excerpt) < _EXCERPT_STEPS and self._bytes <= _EXCERPT_BYTES:
            self.excerpt.append(tuple(array.copy() for array in arrays))

    def _is_full(self, values: Sequence[Array]) -> bool:
        pairs = zip(self.state.pairs, values, strict=True)
        caches = [(value, pair.growing_axes) for pair, value in pairs if pair.growing_axes]
        is_long = any(x.shape[axis] >= LONGEST_CACHE for x, axes in caches for axis in axes)
        return is_long or sum(x.nbytes for x, _ in caches) > LARGEST_CACHE_BYTES
