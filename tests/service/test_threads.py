"""Callers and models that share the one pool of workers."""

import concurrent.futures
import os
import threading
import time

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.runtime import executor, threads
from support.kernels import module_of, var
from support.service import images, small_network, wait_until
from support.systems import on_linux

NETWORK = small_network(("n", 3, 64, 64))
BATCHES = [images(1 + seed % 3, seed) for seed in range(8)]


@pytest.fixture(scope="module")
def expected():
    model = relayq.build(NETWORK, threads=1)
    return [model(x)[0] for x in BATCHES]


@pytest.fixture
def pool(monkeypatch):
    """One that has no workers yet."""
    monkeypatch.setattr(executor, "POOL", threads.ThreadPool())
    return executor.POOL


def assert_right_from_eight_threads(models, expected):
    def call(turn):
        model, index = models[turn % len(models)], turn % len(BATCHES)
        np.testing.assert_array_equal(model(BATCHES[index])[0], expected[index])

    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(160)))


def test_eight_threads_call_one_model_at_different_sizes(expected):
    assert_right_from_eight_threads([relayq.build(NETWORK, threads=2)], expected)


def test_models_share_their_workers(pool, expected):
    before = set(threading.enumerate())
    models = [relayq.build(NETWORK, threads=count) for count in (2, 4, 3, 4, 1)]
    for model in models:
        model(BATCHES[0])
    assert_right_from_eight_threads(models, expected)
    names = sorted(thread.name for thread in set(threading.enumerate()) - before)
    assert names == ["relayq-1", "relayq-2", "relayq-3"]


def test_a_bad_index_fails_only_the_call_that_gave_it():
    rows = ops.take(var("table", (5, 300)), var("ids", (4000,), "int64"), axis=0)
    model, table = relayq.build(module_of(rows), threads=2), np.ones((5, 300), np.float32)

    def succeeds(index):
        try:
            return model(table, np.append(np.zeros(3999, np.int64), index)).all()
        except relayq.Error:
            return False

    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        assert list(callers.map(succeeds, [4, 5] * 40)) == [True, False] * 40


@on_linux
def test_idle_workers_use_no_processor_time(pool):
    relayq.build(NETWORK, threads=3)(BATCHES[0])
    clocks = [time.pthread_getcpuclockid(worker.ident) for worker in pool._workers]
    assert len(clocks) == 2

    def none_is_used():
        before = list(map(time.clock_gettime_ns, clocks))
        time.sleep(0.3)
        return list(map(time.clock_gettime_ns, clocks)) == before

    wait_until(lambda: not any(worker.wanted.is_set() for worker in pool._workers))
    wait_until(none_is_used)


def test_a_call_does_not_wait_for_a_worker_that_gets_no_core(pool, expected, monkeypatch):
    monkeypatch.setattr(threads._Worker, "run", lambda self: None)
    np.testing.assert_array_equal(relayq.build(NETWORK, threads=4)(BATCHES[0])[0], expected[0])
    assert len(pool._workers) == 3


def test_a_call_goes_on_when_no_thread_can_be_started(pool, expected, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    model = relayq.build(NETWORK, threads=2)
    with monkeypatch.context() as patch:
        patch.setattr(threads._Worker, "start", refuse)
        np.testing.assert_array_equal(model(BATCHES[0])[0], expected[0])
    model(BATCHES[0])
    assert [worker.is_alive() for worker in pool._workers] == [True]


@pytest.mark.parametrize(("count", "workers"), [(None, 0), (8, 7)])
@on_linux
def test_workers_keep_to_the_affinity(pool, expected, count, workers):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert_right_from_eight_threads([relayq.build(NETWORK, threads=count)], expected)
    finally:
        os.sched_setaffinity(0, cores)
    assert [os.sched_getaffinity(w.native_id) for w in pool._workers] == [{min(cores)}] * workers
