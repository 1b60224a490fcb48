"""A small model to put under load, ways to wait that do not assert on time, and arenas."""

import multiprocessing
import time
import warnings

import numpy as np

from benchmarks.service import program_for
from relayq import ops
from relayq.backend.memory import lives_of, plan_arena
from relayq.runtime.program import Storage, addresses_in
from support.kernels import draw, module_of, var, weights_for

# Only a hang takes this long.
PATIENCE_SECONDS = 300


def small_network(shape):
    rng = np.random.default_rng(0)
    y = ops.conv(var("x", shape), weights_for(rng, (24, 3, 3, 3), "float32"), padding=[[1, 1]] * 2)
    y = ops.max_pool(ops.relu(y), window=(2, 2), strides=(2, 2), ceil_mode=True)
    y = ops.conv(y, weights_for(rng, (24, 1, 3, 3), "float32"), groups=24, padding=[[1, 1]] * 2)
    flat = ops.reshape(y, shape=(y.shape[0], 24 * y.shape[2] * y.shape[3]))
    return module_of([ops.softmax(flat, axis=1), ops.mean(y, axes=(2, 3))])


def images(count=1, seed=0):
    """Large enough that the network's steps are shared between threads."""
    return draw(np.random.default_rng(seed), (count, 3, 64, 64))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def exit_code_in_child(action):
    """Of a forked child that runs `action`: 0 if it returns, and None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=action, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
        child.start()
    child.join(PATIENCE_SECONDS)
    code = child.exitcode
    child.kill()
    return code


def arena_overhead(steps):
    """The arena's size over that of the largest set of tensors that are alive at once."""
    used = [{a.buffer for a in addresses_in(step)} for step in steps]
    alive = (set().union(*used[: i + 1]) & set().union(*used[i:]) for i in range(len(steps)))
    largest = max(sum(b.nbytes for b in now if b.storage is Storage.ARENA) for now in alive)
    return plan_arena(lives_of(steps), int).nbytes / largest


def steps_for(mod, feed):
    return program_for(mod, feed).steps
