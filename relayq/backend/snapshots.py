"""Built programs in the cache, so that a saved model starts without the compiler.

A snapshot is a pickle of what `build` made: the table of steps and its kernels' objects. The
packed weights are a file of their own, which is mapped. `snapshot_writer.py` makes both.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq import ops  # noqa: F401 - which defines the operators
from relayq.backend import cache, sources
from relayq.host.limits import usable_memory
from relayq.ir import Array, Function, attr_key
from relayq.ir.node import operators
from relayq.runtime import loader
from relayq.runtime.executor import Executor, Linked, StepTime, for_kernels
from relayq.runtime.features import host_features
from relayq.runtime.table import Table

# What a user's operator means is in no file that a key could cover.
OWN_OPERATORS = frozenset(operators())
_files: weakref.WeakKeyDictionary[Function, bytes] = weakref.WeakKeyDictionary()


def note_file(function: Function, digest: bytes) -> None:
    """A function never changes, so the digest of its file stands for all that it holds."""
    if _has_own_operators(function):
        _files[function] = digest


def source_of(function: Function, *changes: Any) -> Hashable | None:
    """A key for a function from a file, with the attributes that change what is built from it."""
    return (_files[function], attr_key(changes)) if function in _files else None


def _has_own_operators(function: Function) -> bool:
    bodies = (x for node in function.nodes for x in node.attrs.values() if isinstance(x, Function))
    is_own = OWN_OPERATORS.issuperset(node.op for node in function.nodes)
    return is_own and all(map(_has_own_operators, bodies))


class Snapshot(NamedTuple):
    """Where one is in the cache. Those for any number of threads share their weights."""

    stem: str
    threads: int

    @staticmethod
    def of(source: Hashable, target: str, threads: int) -> Snapshot:
        machine = target, sorted(host_features())
        return Snapshot(cache.entry_name("model", source, sources.BUILD_DIGEST, machine), threads)

    @property
    def name(self) -> str:
        """Guards hold the limit on memory."""
        return f"{cache.entry_name('model', self, usable_memory())}.program"

    def restored(self) -> Any:
        """None unless the cache has all of it. It is trusted as the code in it is."""
        try:
            return (pickled := cache.read(self.name)) and pickle.loads(pickled)
        except _NoWeights:
            return None


class _NoWeights(Exception):
    pass


class Restored:
    """Stands in for a `Compiled` that is one native call. Its table names kernels by symbol."""

    is_native = True

    def __init__(
        self,
        table: Table,
        objects: Mapping[str, bytes],
        loops: tuple[str, str],
        weights_name: str,
        threads: int,
    ) -> None:
        if (weights := cache.read_weights(weights_name)) is None:
            raise _NoWeights
        with cache.COMPILING:
            for symbol, image in objects.items():
                if not loader.is_loaded(symbol):
                    loader.load(symbol, image)
        step_loop, worker_loop = map(loader.address_of, loops)
        executor = Executor(step_loop, worker_loop, threads)
        self._run = Linked(table, executor, loader.address_of, weights)
        self._dtypes = [np.dtype(kind.dtype) for kind in table.program.inputs]

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]:
        return self._run(list(map(for_kernels, arrays, self._dtypes)), None, times)
