"""Timing and scoring every contender on one model."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

import relayq
from benchmarks import limit, scores
from benchmarks.contenders import LIMIT, ONNXRUNTIME_FLOAT, RELAYQ_INT8, Contenders, Start
from benchmarks.workloads import Feed, Workload

ROUNDS = 9
_BURST_SECONDS = 0.25
PAUSE_SECONDS = 0.15  # lets the last runtime's workers stop spinning


@dataclass
class Result:
    """One contender's figures; None where one does not apply."""

    rounds_ms: dict[int, list[float]] = field(default_factory=dict)  # by thread count
    sqnr_db: float | None = None
    agreement: float | None = None
    top1: float | None = None
    int8_share: float | None = None
    failure: str | None = None

    @property
    def latency_ms(self) -> dict[int, float]:
        return {threads: statistics.median(times) for threads, times in self.rounds_ms.items()}


@dataclass(frozen=True, order=True)
class Ratio:
    """The median of the rounds' ratios, and their quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        spread = f" ({self.low:.2f}-{self.high:.2f})" if self.low < self.high else ""
        return f"{self.median:.2f}{spread}"


def ratio(over: Result, under: Result, threads: int) -> Ratio | None:
    """Taken within each round, which cancels a drift in the machine's speed."""
    if threads not in over.rounds_ms or threads not in under.rounds_ms:
        return None
    each = np.divide(over.rounds_ms[threads], under.rounds_ms[threads])
    return Ratio(*np.percentile(each, [50, 25, 75]).tolist())


def measure(
    contenders: Contenders,
    workload: Workload,
    feed: Feed,
    thread_counts: Sequence[int],
    rounds: int = ROUNDS,
    left_out: tuple[str, ...] = (),
) -> dict[str, Result]:
    """Accuracy on the workload's evaluation samples, if it has any, and latency on `feed`.

    Runtimes whose names start with one of `left_out` get no row.
    """
    starts = contenders.by_name()
    results = {name: Result() for name in starts if not name.startswith(left_out)}
    if workload.evaluation:
        _score(starts, workload, max(thread_counts), results)
    macs = 0
    for threads in thread_counts:
        runners: dict[str, Callable[[Feed], object]] = {}
        for name in working(results):
            with noting_failure(name, results[name]):
                run = starts[name](threads, feed)
                run(feed)
                runners[name] = run
        if RELAYQ_INT8 in runners:
            macs = macs or _multiply_adds(contenders, feed)
            if products := limit.bare_products(macs // threads, contenders.target):
                runners[LIMIT] = products
        for name, times in rounds_ms(runners, feed, rounds).items():
            results.setdefault(name, Result()).rounds_ms[threads] = times
    if results[RELAYQ_INT8].failure is None:
        results[RELAYQ_INT8].int8_share = scores.percent_in_int8(
            relayq.layers(contenders.quantized)
        )
    return results


def _multiply_adds(contenders: Contenders, feed: Feed) -> int:
    profile = contenders.build(1, contenders.quantized).profile(feed, repeats=1)
    return sum(step.macs for step in profile.steps)


def rounds_ms(
    runners: Mapping[str, Callable[[Feed], object]], feed: Feed, rounds: int
) -> dict[str, list[float]]:
    """The median of each burst. They take turns, so that a busy spell slows all runtimes alike."""
    medians: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            medians[name].append(_burst_ms(run, feed))
    return medians


def latencies_ms(
    runners: Mapping[str, Callable[[Feed], object]], feed: Feed, rounds: int
) -> dict[str, float]:
    return {name: statistics.median(x) for name, x in rounds_ms(runners, feed, rounds).items()}


def _burst_ms(run: Callable[[Feed], object], feed: Feed) -> float:
    time.sleep(PAUSE_SECONDS)
    run(feed)
    times, now = [], time.perf_counter()
    deadline = now + _BURST_SECONDS
    while (start := now) < deadline:
        run(feed)
        now = time.perf_counter()
        times.append(now - start)
    return round(1e3 * statistics.median(times), 6)  # to the nanosecond


def _score(
    starts: Mapping[str, Start], workload: Workload, threads: int, results: Mapping[str, Result]
) -> None:
    example = workload.evaluation[0]
    floats = workload.outputs(starts[ONNXRUNTIME_FLOAT](threads, example))
    for name, result in results.items():
        with noting_failure(name, result):
            outputs = floats
            if name != ONNXRUNTIME_FLOAT:
                outputs = workload.outputs(starts[name](threads, example))
                result.sqnr_db = scores.worst_sqnr_db(floats, outputs)
            if workload.labels:
                result.agreement = scores.percent_in_class(outputs[0], floats[0].argmax(-1))
                result.top1 = scores.percent_in_class(outputs[0], workload.labels)


def working(results: Mapping[str, Result]) -> list[str]:
    return [name for name, result in results.items() if result.failure is None and name != LIMIT]


@contextmanager
def noting_failure(name: str, result: Result) -> Iterator[None]:
    """A runtime that cannot take a model is a finding, not the end of the run."""
    try:
        yield
    except Exception as problem:
        result.failure = type(problem).__name__
        print(f"{name} failed: {problem!r}", file=sys.stderr)
