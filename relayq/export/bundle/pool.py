"""Worker threads for a bundle. All their state is in memory that the caller owns.

They run the same native loops as the threads of `relayq.runtime`, and sleep on semaphores.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from relayq.export.bundle.native import Body, Library, Status, as_int
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Index, Variable
from relayq.runtime.abi import LINE_WORDS, WORD, PoolField
from relayq.runtime.program import ALIGNMENT


class _Field(enum.IntEnum):
    OWNER = 0  # the bundle's tag, from start to stop
    THREADS = 1  # those that exist, the caller included
    STOPPING = 2
    BUSY = 3


class _WorkerField(enum.IntEnum):
    POOL = 0
    NUMBER = 1
    ASLEEP = 2
    HANDLE = 3
    SEMAPHORE = 4  # the rest of the line; glibc and musl need four words


@dataclass(frozen=True)
class Pool:
    """A line of `_Field`s, a line for each worker, then the state of the native loops."""

    max_threads: int
    tag: int
    step_loop: str
    worker_loop: str

    @property
    def nbytes(self) -> int:
        words = PoolField.CLAIMS + 2 * self.max_threads * LINE_WORDS
        return words * WORD if self.max_threads > 1 else 0

    def add_functions(self, library: Library) -> None:
        """With one thread they do nothing, and the bundle needs no pthreads."""
        threaded = self.max_threads > 1
        if threaded:
            with library.function("relayq.worker", 1) as v:
                self._work(v, *v.given)
        with library.function("stop_threads", 1, public=True) as v:
            if threaded:
                [pool] = v.given
                v.leave_if(pool.equals(0), Status.OK)
                v.leave_if(~self._is_started(v, pool), Status.NO_THREADS)
                self._stop(v, pool)
        with library.function("start_threads", 2, public=True) as v:
            pool, threads = v.given[0], as_int(v.given[1])
            v.leave_if((threads < 1) | (threads > self.max_threads), Status.NO_THREADS)
            if threaded:
                v.leave_if(pool.equals(0), Status.NULL_POINTER)
                v.leave_if(pool % ALIGNMENT > 0, Status.MISALIGNED)
                self._start(v, pool, threads)

    def run(self, v: Body, pool: Value, steps: Value, frame: Value, has_work: Index) -> Value:
        """The step loop's result. A caller that finds the pool busy works alone."""
        state, threads = Variable(v.constant(0)), Variable(v.constant(1))
        if self.max_threads > 1:
            with v.when(~pool.equals(0)):
                v.leave_if(~self._is_started(v, pool), Status.NO_THREADS)
            is_wanted = ~pool.equals(0) & (v.index(has_work) > 0)
            with v.when(is_wanted), v.when(v.exchange(pool, _Field.BUSY, True).equals(0)):
                state.value, threads.value = self._state(pool), v.get(pool, _Field.THREADS)
            with v.loop(1, threads.value) as number:
                # A wake-up missed here costs one call its help: callers wait for tasks.
                worker = _worker(pool, number)
                with v.when(v.exchange(worker, _WorkerField.ASLEEP, False) > 0):
                    v.invoke("sem_post", _semaphore(worker))
        failed = v.invoke(self.step_loop, steps, frame, state.value, threads.value)
        with v.when(~state.value.equals(0)):
            v.set(pool, _Field.BUSY, False)
        return failed

    def _start(self, v: Body, pool: Value, threads: Value) -> None:
        with v.loop(0, self.nbytes // WORD) as word:
            v.set(pool, word, 0)
        v.set(self._state(pool), PoolField.YIELD, v.address_of(v.declared("sched_yield").name))
        v.set(pool, _Field.THREADS, 1)
        with v.loop(1, threads) as number:
            worker = _worker(pool, number)
            v.set(worker, _WorkerField.POOL, pool)
            v.set(worker, _WorkerField.NUMBER, number)
            v.invoke("sem_init", _semaphore(worker), 0, 0)
            handle, work = worker + _WorkerField.HANDLE * WORD, v.address_of("relayq.worker")
            with v.when(~as_int(v.invoke("pthread_create", handle, 0, work, worker)).equals(0)):
                v.invoke("sem_destroy", _semaphore(worker))
                self._stop(v, pool)
                v.leave(Status.NO_THREADS)
            v.set(pool, _Field.THREADS, number + 1)
        v.set(pool, _Field.OWNER, self.tag)

    def _stop(self, v: Body, pool: Value) -> None:
        v.set(pool, _Field.OWNER, 0)
        v.set(pool, _Field.STOPPING, True)
        with v.loop(1, v.get(pool, _Field.THREADS)) as number:
            worker = _worker(pool, number)
            v.invoke("sem_post", _semaphore(worker))
            v.invoke("pthread_join", v.get(worker, _WorkerField.HANDLE), 0)
            v.invoke("sem_destroy", _semaphore(worker))

    def _work(self, v: Body, worker: Value) -> None:
        pool, number = v.get(worker, _WorkerField.POOL), v.get(worker, _WorkerField.NUMBER)
        with v.repeat(lambda: v.get(pool, _Field.STOPPING).equals(0)):
            v.invoke(self.worker_loop, self._state(pool), number, 0, 0)
            v.set(worker, _WorkerField.ASLEEP, True)
            v.invoke("sem_wait", _semaphore(worker))

    def _is_started(self, v: Body, pool: Value) -> Value:
        started = Variable(v.constant(False, "bool"))
        with v.when((pool % ALIGNMENT).equals(0)):
            started.value = v.get(pool, _Field.OWNER).equals(self.tag)
        return started.value

    def _state(self, pool: Value) -> Value:
        return _worker(pool, self.max_threads)


def _worker(pool: Value, number: Index) -> Value:
    return pool + number * (LINE_WORDS * WORD)


def _semaphore(worker: Value) -> Value:
    return worker + _WorkerField.SEMAPHORE * WORD
