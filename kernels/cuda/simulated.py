"""The machine that runs kernels on Numba's simulator, where every thread is a Python thread.

Packs are NumPy arrays and indices are Python integers. It is stricter than a GPU: a stray or
misaligned access raises, and memory holds NaN until it is written or a copy has been awaited.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.numba_internals import simulated_thread
from relayq.kernels.cuda.kernel import CHUNK, PACK, TF32_MASK, WARP
from relayq.ops.elementwise import ArrayMath
from relayq.runtime.program import round_up

_UNWRITTEN = 0xFF
_PAGE = 4096
_PATIENCE_SECONDS = 600


class Memory:
    """By default its addresses need more than 32 bits, as a GPU's do."""

    def __init__(self, first: int = 1 << 40) -> None:
        self._blocks: dict[int, Array] = {}
        self._starts = [0]
        self._next = first
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> int:
        with self._lock:
            start = self._next
            self._next += round_up(nbytes, _PAGE) + _PAGE
            self._blocks[start] = np.full(nbytes, _UNWRITTEN, np.uint8)
            self._starts.append(start)
        return start

    def free(self, start: int) -> None:
        del self._blocks[start]

    def bytes_at(self, address: int, nbytes: int, alignment: int = 1) -> Array:
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        block = self._blocks.get(start)
        if block is None or not start <= address <= start + len(block) - nbytes:
            raise IndexError(f"{nbytes} bytes at {address:#x} are outside every allocation")
        if address % alignment:
            raise IndexError(f"{nbytes} bytes at {address:#x} are misaligned")
        return block[address - start : address - start + nbytes]


class _Product:
    """One `mma` of a warp: each lane brings its fragments, and takes its four sums."""

    def __init__(self) -> None:
        self.fragments: dict[int, tuple[Array, Array, Array]] = {}
        self.is_complete = threading.Event()

    @functools.cached_property
    def sums(self) -> Array:
        lanes = [self.fragments[lane] for lane in range(WARP)]
        # Lane 4g + t has words t and t + 4 of the first matrix's rows g and g + 8, and of the
        # second's row g.
        first, low, high = map(np.array, zip(*lanes, strict=True))
        a = first.reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8).copy()
        b = np.hstack([low.reshape(8, 4), high.reshape(8, 4)])
        if a.dtype.kind == "f":
            c = _tf32(a) @ _tf32(b).T
        else:
            c = a.view(np.int8).astype(np.int32) @ b.view(np.uint8).astype(np.int32).T
        # It gets columns 2t and 2t + 1 of the same rows.
        sums: Array = c.reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(WARP, PACK)
        return sums


class _Sums(NamedTuple):
    """Added up when first read, so that lanes need not meet at every `mma`."""

    start: Array
    products: list[_Product]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.turns = itertools.count()
        self.batches: list[list[tuple[Array, Array]]] = [[]]


class Simulated(ArrayMath):
    """For one launch. Its methods mean what those of `Native` mean."""

    def __init__(self, memory: Memory, blocks: int, shared_bytes: int) -> None:
        self._memory = memory
        self._own = _Thread()
        self._shared_memory = Memory()
        self._shared = [self._shared_memory.allocate(shared_bytes) for _ in range(blocks)]
        self._products: dict[tuple[int, ...], _Product] = {}
        self._offers: dict[tuple[int, ...], Array] = {}

    def inline(self, piece: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with np.errstate(all="ignore"):
                return piece(self, *arguments)

        return run

    def constant(self, number: float, dtype: str, width: int = 1) -> Array:
        return np.full(width, number, dtype)

    def constant_index(self, number: int) -> int:
        return number

    def index(self, x: Array) -> int:
        return int(x.astype(np.int64)[0])

    def repeat(self, x: Array, width: int) -> Array:
        return x.repeat(width)

    def lanes(self, x: Array | _Sums) -> list[Array]:
        if isinstance(x, _Sums):
            lane = self.thread() % WARP
            if not x.products[-1].is_complete.wait(_PATIENCE_SECONDS):
                raise RuntimeError("only some lanes of a warp reached an mma")
            x = sum((product.sums[lane] for product in x.products), x.start)
        return list(x[:, None])

    def pack(self, lanes: Sequence[Array]) -> Array:
        return np.concatenate(lanes)

    def load(self, address: int, dtype: str, width: int = 1) -> Array:
        return _at(self._memory, address, width * np.dtype(dtype).itemsize).view(dtype).copy()

    def load_index(self, address: int, dtype: str = "int64") -> int:
        return self.index(self.load(address, dtype))

    def store(self, address: int, x: Array) -> None:
        _at(self._memory, address, x.nbytes).view(x.dtype)[:] = x

    def store_if(self, condition: bool, address: int, word: int) -> None:
        if condition:
            self.store(address, np.array([word], np.int64))

    def table(self, address: int) -> Array:
        return self._memory.bytes_at(address, 256)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, bool):
            return a if condition else b
        return np.where(condition, a, b)

    def equal(self, a: Any, b: Any) -> Any:
        return a == b

    def minimum(self, a: Any, b: Any) -> Any:
        return min(a, b) if isinstance(a, int) else np.minimum(a, b)

    def cast(self, x: Any, dtype: str) -> Array:
        return np.atleast_1d(x).astype(dtype)

    def fma(self, a: Array, b: Array, total: Array) -> Any:
        return (a.astype(np.float64) * b + total).astype(np.float32)

    def thread(self) -> int:
        return int(simulated_thread().threadIdx.x)

    def block(self) -> int:
        return int(simulated_thread().blockIdx.x)

    def synchronize(self) -> None:
        simulated_thread().syncthreads()

    def await_inputs(self) -> None:
        """One kernel runs at a time."""

    def exchange(self, x: Array, distance: int) -> Array:
        turn = self.block(), next(self._own.turns)
        self._offers[*turn, self.thread()] = x
        self.synchronize()
        return self._offers.pop((*turn, self.thread() ^ distance))

    def shared_memory(self) -> int:
        return self._shared[self.block()]

    def load_shared(self, address: int, dtype: str, width: int = PACK) -> Array:
        return (
            _at(self._shared_memory, address, width * np.dtype(dtype).itemsize).view(dtype).copy()
        )

    def store_shared(self, address: int, x: Array) -> None:
        _at(self._shared_memory, address, x.nbytes).view(x.dtype)[:] = x

    def store_shared_if(self, condition: bool, address: int, x: Array) -> None:
        if condition:
            self.store_shared(address, x)

    def start_copy(self, condition: bool, target: int, source: int, nbytes: int) -> None:
        if not condition:
            return
        space = _at(self._shared_memory, target, nbytes)
        space[:] = _UNWRITTEN
        self._own.batches[-1].append((space, _at(self._memory, source, nbytes)))

    def end_batch(self) -> None:
        self._own.batches.append([])

    def await_batches(self, left: int) -> None:
        while len(self._own.batches) > left + 1:
            for target, source in self._own.batches.pop(0):
                target[:] = source

    def dp4a(self, weights: Array, codes: Array, total: Array) -> Any:
        return total + weights.view(np.int8).reshape(-1, 4) @ codes.view(np.uint8).astype(np.int32)

    def dp2a(self, weights: Array, codes: Array, total: Array) -> Any:
        pairs = weights.view(np.int8).reshape(-1, 4)[:, :2]
        return total + pairs @ codes.view(np.int16).astype(np.int32)

    def tf32(self, x: Array) -> Array:
        return _tf32(x)

    def mma(self, first: Array, low: Array, high: Array, total: Array | _Sums) -> _Sums:
        warp, lane = divmod(self.thread(), WARP)
        key = self.block(), warp, next(self._own.turns)
        product = self._products.setdefault(key, _Product())
        product.fragments[lane] = first, low, high
        if len(product.fragments) == WARP:
            self._products.pop(key, None)
            product.is_complete.set()
        start, earlier = total if isinstance(total, _Sums) else (total, [])
        return _Sums(start, [*earlier, product])


def _tf32(x: Array) -> Array:
    return (x.view(np.int32) & TF32_MASK).view(np.float32)


def _at(memory: Memory, address: int, nbytes: int) -> Array:
    return memory.bytes_at(address, nbytes, alignment=min(nbytes, CHUNK))
