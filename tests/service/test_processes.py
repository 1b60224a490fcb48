"""Models in forked children and in other processes, and the end of a process."""

import concurrent.futures
import contextlib
import multiprocessing
import threading
import time

import numpy as np
import pytest

import relayq
from relayq.backend import cache
from relayq.ir import function
from relayq.runtime.executor import POOL
from support.project import run_python
from support.service import PATIENCE_SECONDS, exit_code_in_child, images, small_network
from support.systems import on_posix

NETWORK = small_network(("n", 3, 64, 64))
X = images(2)


@pytest.fixture
def model():
    return relayq.build(NETWORK, threads=2)


@pytest.fixture
def expected(model):
    return model(X)[0]


@pytest.fixture
def child_works(model, expected):
    """Whether a child can call, plan a new size, build, and start workers of its own."""

    def work():
        np.testing.assert_array_equal(model(X)[0], expected)
        np.testing.assert_array_equal(model(X[:1])[0], expected[:1])
        np.testing.assert_array_equal(relayq.build(NETWORK)(X)[0], expected)
        assert "relayq-1" in [thread.name for thread in threading.enumerate()]
        with cache.COMPILING:
            pass

    def from_two_threads():
        work()  # a new thread may get the identity of one that is gone, and its locks with it
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(work).result()

    return lambda: exit_code_in_child(from_two_threads) == 0


@contextlib.contextmanager
def beside(action):
    """Runs `action(inside, stop)` in a thread. The block starts once that has set `inside`."""
    inside, stop = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(action, inside, stop)
        assert inside.wait(PATIENCE_SECONDS)
        try:
            yield
        finally:
            stop.set()
        running.result()


@pytest.mark.parametrize(
    "lock",
    [lambda: cache.COMPILING, lambda: POOL._in_use],
    ids=["compiling", "pool"],
)
@on_posix
def test_fork_while_another_thread_holds_a_lock(child_works, lock):
    def hold(inside, stop):
        with lock():
            inside.set()
            time.sleep(0.2)

    with beside(hold):
        assert child_works()


@on_posix
def test_fork_while_another_thread_is_in_a_call(child_works, model, expected):
    def call(inside, stop):
        while not stop.is_set():
            np.testing.assert_array_equal(model(X)[0], expected)
            inside.set()

    with beside(call):
        assert all(child_works() for _ in range(5))


@on_posix
def test_fork_while_another_thread_walks_a_graph(child_works, monkeypatch):
    unseen, walk = relayq.Function(NETWORK.main.params, NETWORK.main.outputs), function.walk

    def stall(inside, stop):
        def slow_walk(*arguments):
            monkeypatch.undo()
            inside.set()
            stop.wait()
            return walk(*arguments)

        monkeypatch.setattr(function, "walk", slow_walk)
        assert unseen.nodes

    with beside(stall):
        assert child_works()


@pytest.mark.slow
@on_posix
def test_fork_while_another_thread_imports_numba_and_compiles(tmp_path):
    job = """
import multiprocessing, sys, threading, time, relayq
def run(operator):
    text = f"def @main(%x: float32[1]) {{ return {operator}(%x) }}"
    print(relayq.build(relayq.parse(text))([-4]).item(), flush=True)
def child():
    sys.stdout = None
    run("nn.relu")
builder = threading.Thread(target=run, args=["abs"])
builder.start()
while "numba" not in sys.modules:
    time.sleep(0.001)
forked = multiprocessing.get_context("fork").Process(target=child, daemon=True)
forked.start()
builder.join()
forked.join(300)
print(forked.exitcode)
"""
    assert run_python("-c", job, RELAYQ_CACHE_DIR=tmp_path).split() == ["4.0", "0"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_model_goes_to_multiprocessing_workers(model, expected, method):
    with multiprocessing.get_context(method).Pool(1) as workers:
        results = workers.map_async(model, [X, X[1:]]).get(PATIENCE_SECONDS)
    np.testing.assert_array_equal(results[0][0], expected)
    np.testing.assert_array_equal(results[1][0], expected[1:])


@pytest.mark.slow
def test_a_model_goes_to_dask_workers(model, expected):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **settings) as client:
        sent = client.scatter(model, broadcast=True)
        calls = [client.submit(relayq.Model.__call__, sent, X, pure=False) for _ in range(8)]
        for result, _ in client.gather([*calls, client.submit(model, X)]):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "ending",
    [
        "model(x)  # the workers are still spinning",
        "atexit.register(model, x)  # and have yet to start",
        "threading.Thread(target=call_for_ever, daemon=True).start(); called.wait()",
    ],
    ids=["after a call", "with a call at exit", "during a call"],
)
def test_the_interpreter_exits_cleanly(model, tmp_path, ending):
    relayq.save(NETWORK, tmp_path / "model.rq")
    job = f"""
import atexit, os, sys, threading, numpy, relayq
os.dup2(1, 2)
model = relayq.build(relayq.load(sys.argv[1]), threads=4)
x, called = numpy.ones((16, 3, 64, 64), "f"), threading.Event()
def call_for_ever():
    while model(x):
        called.set()
{ending}
"""
    assert run_python("-X", "dev", "-c", job, tmp_path / "model.rq") == ""
