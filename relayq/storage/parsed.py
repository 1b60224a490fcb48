"""Parsed and checked graphs in the kernel cache, by the digest of their files.

They are pickles that this machine made, and hold no weights: those stay in the file's own arrays.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq.backend import cache, sources
from relayq.backend.snapshots import OWN_OPERATORS
from relayq.ir import Array, IRModule, Node
from relayq.ir.node import freeze

# A shorter text is parsed in the time that it takes to find the cache.
LEAST_CHARACTERS = 10_000


def recall(digest: bytes, arrays: Sequence[Array]) -> IRModule | None:
    if (pickled := cache.read(_name(digest))) is None:
        return None
    mod: IRModule = _Unpickler(io.BytesIO(pickled), arrays).load()
    return mod


def keep(digest: bytes, arrays: Sequence[Array], mod: IRModule) -> None:
    if sources.are_unchanged():
        with contextlib.suppress(pickle.PicklingError, RecursionError):
            _Pickler(stream := io.BytesIO(), arrays).dump(mod)
            cache.write(_name(digest), stream.getvalue())


def _name(digest: bytes) -> str:
    return f"{cache.entry_name('model', digest, sources.BUILD_DIGEST)}.graph"


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, arrays: Sequence[Array]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._numbers = {id(array): number for number, array in enumerate(arrays)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return freeze, (value.copy(),)
        if not isinstance(value, Node):
            return NotImplemented
        if value.op not in OWN_OPERATORS:
            raise pickle.PicklingError("a user's type rule may change")
        fields = value.op, value.inputs, dict(value.attrs), value.name, value.origin
        return _typed, (value.type, *fields)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, arrays: Sequence[Array]) -> None:
        super().__init__(stream)
        self._arrays = arrays

    def persistent_load(self, number: int) -> Array:
        array: Array = freeze(self._arrays[number])
        return array


def _typed(kind: Any, *fields: Any) -> Node:
    return Node(*fields, known_type=kind)
