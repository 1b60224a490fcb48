"""Gathering a profile on the workers of a `concurrent.futures.Executor`."""

from __future__ import annotations

import collections
import functools
import pickle
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from relayq.errors import Error
from relayq.ir import Array, Function
from relayq.passes.quantization.profiling.dataset import Census, batches
from relayq.passes.quantization.profiling.profile import Profile
from relayq.tuning.observe import (
    Observer,
    completed,
    tensors_to_profile,
)

Chunk = list[list[Array]]

_CHUNK_BATCHES, _CHUNK_BYTES = 16, 8 << 20
# This bounds the memory of the reader, and so how many workers it can keep busy.
_CHUNKS_IN_FLIGHT = 64

# In a worker: the observer of the latest job, so that the model is sent and compiled once.
_observers: dict[str, Observer] = {}


def observe_on(executor: Executor, function: Function, dataset: Any) -> Profile:
    if not hasattr(executor, "submit"):
        kind = type(executor).__name__
        raise Error(f"executor must be a concurrent.futures.Executor, not {kind}")
    census = Census(function)
    profiles = _profiles(executor, pickle.dumps(function), batches(dataset, function, census))
    return completed(functools.reduce(Profile.merge, profiles), function, census)


def _profiles(executor: Executor, model: bytes, data: Iterable[list[Array]]) -> Iterator[Profile]:
    job = secrets.token_hex(16)
    pending: collections.deque[tuple[Chunk, Future[Profile | None]]] = collections.deque()

    def finish(left: int) -> Iterator[Profile]:
        while len(pending) > left:
            chunk, future = pending.popleft()
            if (profile := future.result()) is not None:
                yield profile
            else:  # that worker has not met the model yet
                pending.append((chunk, executor.submit(_gather, job, chunk, model)))

    try:
        for index, chunk in enumerate(_chunks(data)):
            pending.append((chunk, executor.submit(_gather, job, chunk, None if index else model)))
            # Starting slowly gives the first workers the model before many chunks miss it.
            yield from finish(min(1 + index // 2, _CHUNKS_IN_FLIGHT))
        yield from finish(0)
    finally:
        for _, future in pending:
            future.cancel()


def _chunks(data: Iterable[list[Array]]) -> Iterator[Chunk]:
    chunk: Chunk = []
    for batch in data:
        chunk.append([array.copy() for array in batch])  # a loader may reuse its buffer
        size = sum(array.nbytes for arrays in chunk for array in arrays)
        if len(chunk) == _CHUNK_BATCHES or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _gather(job: str, chunk: Chunk, model: bytes | None) -> Profile | None:
    observer = _observers.get(job)
    if observer is None:
        if model is None:
            return None
        function = pickle.loads(model)
        observer = Observer(function, tensors_to_profile(function), threads=1)
        _observers.clear()
        _observers[job] = observer
    return observer.gather(chunk)
