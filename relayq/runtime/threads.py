"""The one pool of worker threads that all models share.

Workers are Python threads that spend their time in native code, without the GIL. When that code
has found nothing to do for a moment it returns, and the worker sleeps on an ordinary event.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable

import numpy as np

from relayq.host import system
from relayq.runtime.abi import LINE_WORDS, MAX_THREADS, WORD, PoolField
from relayq.runtime.program import aligned_bytes

NativeFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)


class _Worker(threading.Thread):
    def __init__(self, work: Callable[..., int], state: int, slot: int) -> None:
        super().__init__(name=f"relayq-{slot}", daemon=True)
        self._work = functools.partial(work, state, slot, 0, 0)
        self.wanted = threading.Event()
        self.start()

    def run(self) -> None:
        while self.wanted.wait():
            self._work()
            # A wake-up lost here costs one call its help: callers wait for tasks, not threads.
            self.wanted.clear()


class ThreadPool:
    def __init__(self) -> None:
        self._reset()
        system.after_fork(self._reset)

    def _reset(self) -> None:
        self._state = aligned_bytes((PoolField.CLAIMS + MAX_THREADS * LINE_WORDS) * WORD)
        self._state[:] = 0
        offer_core = system.c_function("SwitchToThread" if system.IS_WINDOWS else "sched_yield")
        self._state.view(np.int64)[PoolField.YIELD] = offer_core
        self._address = self._state.ctypes.data
        system.keep_forever(self._state)
        self._workers: list[_Worker] = []
        self._in_use = threading.Lock()

    def run(
        self,
        run: Callable[..., int],
        work: Callable[..., int],
        steps: int,
        frame: int,
        threads: int,
    ) -> int:
        """Run a table of steps. A caller that finds the pool busy does its own work alone."""
        if threads == 1 or not self._in_use.acquire(blocking=False):
            return run(steps, frame, 0, 1)
        try:
            if len(self._workers) < threads - 1:
                self._grow(work, threads - 1)
            for worker in self._workers[: threads - 1]:
                if not worker.wanted.is_set():
                    worker.wanted.set()
            return run(steps, frame, self._address, threads)
        finally:
            self._in_use.release()

    def _grow(self, work: Callable[..., int], count: int) -> None:
        # At a limit on threads, or while the interpreter exits, those that exist do all the tasks.
        with contextlib.suppress(RuntimeError):
            while len(self._workers) < count:
                self._workers.append(_Worker(work, self._address, len(self._workers) + 1))


POOL = ThreadPool()
