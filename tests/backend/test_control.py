"""Branches and loops run natively, in one program."""

import _thread
import signal
import threading

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import Function, TensorType, const, symbol
from relayq.ops import control
from support.kernels import kernels_of, module_of, var, weights_for
from support.service import exit_code_in_child
from support.sizes import agrees, agrees_at_random_sizes, builds, feed_for
from support.systems import on_posix

N, M, LENGTH, ROUNDS = map(symbol, ("n", "m", "length", "rounds"))
RNG = np.random.default_rng(0)


def kind(*shape):
    return TensorType(shape)


def small(limit=5):
    """A number from the data, from 0 to `limit`."""
    return ops.minimum(ops.bitwise_and(var("count", (), "int64"), whole(7)), whole(limit))


def whole(number):
    return const(number, "int64")


def loop(step, state, results, captured=(), limit=None, shapes=None):
    """`step(index, *state, *captured)` gives the flag, the state and the rows."""
    index, flag = var("index", (), "int64"), var("flag", (), "bool")
    shapes = [*(shapes or [x.shape for x in state]), *(x.shape for x in captured)]
    params = [var(f"p{n}", shape) for n, shape in enumerate(shapes)]
    body = Function([index, flag, *params], step(index, *params))
    operands = (small() if limit is None else limit, const(True), *state, *captured)
    return list(control.loop(*operands, body=body, carried=len(state), results=results))


def branch(condition, x, then, otherwise, result):
    p = var("p", x.shape)
    then, otherwise = (Function([p], make(p)) for make in (then, otherwise))
    return control.if_(condition, x, then=then, otherwise=otherwise, results=[result])[0]


def twice(x):
    return ops.concatenate(x, ops.relu(x), axis=0)


def branches_of_one_shape():
    x = ops.relu(var("x", (N, 3)))
    layer = weights_for(RNG, (3, 3), "float32")
    return branch(var("c", (), "bool"), x, lambda p: ops.dense(p, layer), lambda p: p, x.type) + x


def branches_of_two_shapes():
    y = branch(var("c", (), "bool"), var("x", (N, 3)), twice, ops.negative, kind(LENGTH, 3))
    return [ops.reduce_sum(y * y, axes=(1,)), y]


def a_guard_in_one_branch():
    def pairs(p):
        return ops.reshape(ops.relu(ops.reshape(p, shape=(N // 2, 2))), shape=(N,))

    return branch(var("c", (), "bool"), var("x", (N,)), pairs, ops.negative, kind(N))


def states_that_swap():
    x, y = var("x", (N, 2)), var("y", (N, 2))
    return loop(lambda i, a, b: [const(True), b, a], [x, ops.relu(y)], [x.type, y.type])


def rows_until_the_data_says_stop():
    def step(index, total, x):
        more = total + x * ops.cast(index, dtype="float32")
        return [ops.less(index, whole(3)), more, ops.transpose(more, axes=(1, 0))]

    x = var("x", (N, M))
    return loop(step, [ops.relu(x)], [x.type, kind(ROUNDS, M, N)], [x])


def a_state_that_grows():
    def step(index, so_far):
        return [const(True), twice(so_far)]

    (y,) = loop(step, [var("x", (N, 2))], [kind(LENGTH, 2)], shapes=[(symbol("inner"), 2)])
    return y * 2


def rows_of_sizes_that_only_the_body_knows():
    def step(index, x):
        return [const(True), branch(ops.less(index, whole(2)), x, twice, ops.relu, kind(M))]

    return loop(step, [], [kind(ROUNDS, LENGTH)], [var("x", (N,))])


def nested_loops():
    def outer(index, x):
        def inner(_, y):
            return [const(True), y * 0.5 + 1]

        return [const(True), *loop(inner, [x], [x.type], limit=index), x]

    x = var("x", (N,))
    return loop(outer, [x], [x.type, kind(ROUNDS, N)])


@pytest.mark.parametrize(
    "graph",
    [
        branches_of_one_shape,
        branches_of_two_shapes,
        a_guard_in_one_branch,
        states_that_swap,
        rows_until_the_data_says_stop,
        a_state_that_grows,
        rows_of_sizes_that_only_the_body_knows,
        nested_loops,
    ],
)
def test_it_is_one_native_call_with_the_interpreters_results(graph):
    assert agrees_at_random_sizes(module_of(graph()), trials=40) >= 10


def test_a_branch_that_can_never_be_right_fails_only_if_it_runs():
    p, q = var("p", (M,)), var("q", (N,))
    then, otherwise = Function([p], ops.reshape(p, shape=(4,))), Function([q], q)
    x, c = var("x", (3,)), var("c", (), "bool")
    y = control.if_(c, x, then=then, otherwise=otherwise, results=[kind(LENGTH)])[0]
    models = builds(module_of(y))
    for flag in (False, True, False):
        assert agrees(*models, {"c": np.array(flag), "x": np.ones(3, np.float32)}) != flag


def test_a_size_that_equals_the_count_of_rounds_is_known_before_the_loop():
    length = symbol("the_length_of_the_input_sequence_in_frames")  # long names give way to short
    x, start = var("x", (length, 64)), var("start", (64,))
    rounds = ops.sizes(values=(length,), shape=())
    _, rows = loop(lambda i, a: [const(True), a + 1, a], [start], [start.type, x.type], (), rounds)
    mod = module_of(ops.softmax(ops.softmax(rows + x, axis=1) * 2, axis=1))
    models = relayq.build(mod), relayq.build(mod, target="reference")
    for size in (3, 2000, 7):
        assert agrees(*models, feed_for(mod, {length.name: size}, RNG))


@pytest.mark.parametrize("is_output", [True, False])
def test_a_result_of_a_negative_size_is_refused_in_the_words_of_its_layer(is_output):
    def layer(p):
        return ops.max_pool(p, window=(9,))

    x = ops.softmax(var("x", (1, 64, N)), axis=2)
    y = branch(var("c", (), "bool"), x, layer, layer, kind(1, 64, N - 8))
    model = relayq.build(module_of(y if is_output else ops.reduce_sum(y, axes=(2,))))
    with pytest.raises(relayq.Error, match="a window of 9 does not fit"):
        model(c=np.array(True), x=np.ones((1, 64, 2), np.float32))


def counting(limit):
    x = var("x", (2,))
    return module_of(
        loop(lambda i, a: [const(True), a + 1, a], [x], [x.type, kind(ROUNDS, 2)], limit=limit)
    )


def test_a_long_loop_goes_on_after_each_pause_and_profiles_as_one_row_a_step():
    model = relayq.build(counting(var("count", (), "int64")))
    last, rows = model(count=np.array(20_000), x=np.zeros(2, np.float32))
    assert last.tolist() == [20_000] * 2
    np.testing.assert_array_equal(rows[:, 0], np.arange(20_000))
    feed = {"x": np.zeros(2, np.float32)}
    few, many = (kernels_of(model, {**feed, "count": np.array(n)}) for n in (1, 9))
    assert few == many


@on_posix
def test_a_loop_that_never_ends_can_be_interrupted():
    x = var("x", (2,))
    endless = loop(lambda i, a: [const(True), -a], [x], [x.type], limit=whole(2**62))
    model = relayq.build(module_of(endless))

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            model(np.zeros(2, np.float32))

    assert exit_code_in_child(run) == 0
