"""The native step loop, and the loop that workers help it from.

Each thread gets a run of neighbouring tasks, so that it mostly reads what it wrote in the step
before. When its own are done it takes from the others. The caller waits for tasks and never for
threads, so a worker that is asleep or has no core costs nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from relayq.kernels.common.values import Value, llvm_type
from relayq.kernels.cpu.builder import Builder, Index, Variable
from relayq.runtime.abi import (
    LINE_WORDS,
    MAX_TASKS,
    PAUSED,
    TASK_BITS,
    WORD,
    FrameField,
    PoolField,
    StepField,
)

# A waiting thread spins for some tens of microseconds, then offers its core between looks. A
# worker sleeps once no program has run for about half a millisecond.
SPINS = 1_000
IDLE_LOOKS = 2_500
_OUTCOME = (StepField.FAULT, StepField.GOES_ON, StepField.NEXT, StepField.JUMP)


@dataclass(frozen=True)
class StepLoop:
    """`status = run(steps, frame, pool, threads)`: 0, `PAUSED`, or the number of a fault."""

    def emit(self, v: Builder) -> None:
        steps, frame, state, threads = v.parameters
        pool, shared = _Pool(v, state), threads > 1
        step, budget = Variable(steps), Variable(_field(v, frame, FrameField.BUDGET))
        with v.when(shared):
            pool.write(PoolField.FRAME, frame)
            pool.write(PoolField.FAILED, 0)
            pool.write(PoolField.THREADS, threads)
        with v.repeat(
            lambda: (_field(v, step.value, StepField.NEXT) > 0) & v.status.value.equals(0)
        ):
            record = _patched(v, step.value, frame)
            tasks, failed = _field(v, record, StepField.TASKS), Variable(v.constant(0))
            together = shared & (tasks > 1) & (tasks <= MAX_TASKS)
            with v.when(together):
                failed.value = pool.run_together(record, tasks, threads)
            with v.when(~together), v.loop(0, tasks) as task:
                failed.value |= _run_task(v, record, frame, task, 0)
            fault, goes_on, following, jump = (_field(v, record, field) for field in _OUTCOME)
            budget.value -= 1
            has_run = failed.value.equals(0)
            step.value += has_run.select(goes_on.equals(0).select(jump, following), 0)
            pause = (budget.value > 0).select(0, PAUSED)
            v.status.value = has_run.select(pause, (fault > 0).select(fault, failed.value))
        v.store(frame + FrameField.STEP * WORD, step.value)
        with v.when(shared):
            pool.write(PoolField.THREADS, 0)


def _field(v: Builder, record: Value, field: Index) -> Value:
    return v.load(record + field * WORD)


def _patched(v: Builder, step: Value, frame: Value) -> Value:
    """The step, or a copy of it in the frame with this call's sizes filled in."""
    record, patches = Variable(step), _field(v, step, StepField.PATCHES)
    with v.when(patches > 0):
        record.value = copy = frame + _field(v, frame, FrameField.ROOM)
        end = _field(v, step, StepField.NEXT)
        length = end - patches * (2 * WORD)
        with v.loop(0, length, 2 * WORD) as at:
            v.store(copy + at, v.load(step + at, "int64", 2))
        with v.loop(step + length, step + end, 2 * WORD) as patch:
            v.store(copy + _field(v, patch, 0) * WORD, _field(v, frame, _field(v, patch, 1)))
    return record.value


@dataclass(frozen=True)
class WorkerLoop:
    """`work(pool, thread, 0, 0)` returns when the worker should sleep."""

    def emit(self, v: Builder) -> None:
        state, thread = v.parameters[:2]
        pool, looks = _Pool(v, state), Variable(v.constant(0))
        with v.repeat(lambda: looks.value < IDLE_LOOKS):
            threads, helped = pool.read(PoolField.THREADS), Variable(v.constant(0))
            with v.when(thread < threads):
                helped.value = pool.help(thread, threads)
                looks.value = looks.value.minimum(SPINS)
            pool.wait(looks.value)
            looks.value = (helped.value > 0).select(0, looks.value + 1)


def _run_task(v: Builder, step: Value, frame: Value, task: Value, thread: Index) -> Value:
    kernel = v.load(step + StepField.KERNEL * WORD)
    return v.call(kernel, step + StepField.ARGUMENTS * WORD, frame, task, thread)


@dataclass
class _Pool:
    v: Builder
    state: Value

    def run_together(self, step: Value, tasks: Value, threads: Value) -> Value:
        v = self.v
        self.write(PoolField.STEP, step)
        self.write(PoolField.DONE, 0)
        with v.loop(0, threads) as thread:
            first, end = (((thread + i) * tasks + threads - 1) // threads for i in (0, 1))
            self.write(self._claims(thread), (threads << TASK_BITS | end) << TASK_BITS | first)
        self.help(v.constant(0), threads)
        looks = Variable(v.constant(0))
        with v.repeat(lambda: self.read(PoolField.DONE) < tasks):
            self.wait(looks.value)
            looks.value += 1
        return self.read(PoolField.FAILED)

    def help(self, thread: Value, threads: Value) -> Value:
        """Run tasks until none is left to claim, and give their number."""
        v, done, turn = self.v, Variable(self.v.constant(0)), Variable(self.v.constant(0))
        with v.repeat(lambda: turn.value < threads):
            claims = self._claims((thread + turn.value) % threads)
            word = self.read(claims)
            task, end = word & MAX_TASKS, word >> TASK_BITS & MAX_TASKS
            # The word says who may claim it, because `threads` may be an earlier program's.
            is_open = (task < end) & (thread < word >> 2 * TASK_BITS)
            turn.value += (~is_open).cast("int64")
            with v.when(is_open):
                # A run is eaten from the front by its owner, and from the back by the others.
                is_own = turn.value.equals(0)
                rest = is_own.select(word + 1, word - (1 << TASK_BITS))
                with v.when(self._swap(claims, word, rest)):
                    # A step cannot end while it has a claimed task, so these are still its own.
                    step, frame = self.read(PoolField.STEP), self.read(PoolField.FRAME)
                    status = _run_task(v, step, frame, is_own.select(task, end - 1), thread)
                    with v.when(~status.equals(0)):
                        self.write(PoolField.FAILED, status)
                    done.value += 1
        with v.when(done.value > 0):
            v.b.atomic_rmw("add", self._field(PoolField.DONE), done.value.raw, "acq_rel")
        return done.value

    def wait(self, looks: Value) -> None:
        self.v.isa.pause(self.v)
        with self.v.when(looks >= SPINS):
            offer_core = self.read(PoolField.YIELD)
            with self.v.when(~offer_core.equals(0)):
                self.v.call(offer_core)

    def read(self, field: Index) -> Value:
        return self.state.like(self.v.b.load_atomic(self._field(field), "acquire", WORD))

    def write(self, field: Index, value: Index) -> None:
        self.v.b.store_atomic(self.v.index(value).raw, self._field(field), "release", WORD)

    def _swap(self, field: Index, old: Value, new: Value) -> Value:
        outcome = self.v.b.cmpxchg(self._field(field), old.raw, new.raw, "acq_rel", "acquire")
        return old.like(self.v.b.extract_value(outcome, 1), "bool")

    def _claims(self, thread: Value) -> Value:
        return thread * LINE_WORDS + PoolField.CLAIMS

    def _field(self, field: Index) -> object:
        return self.v.pointer(self.state + field * WORD, llvm_type("int64"))
