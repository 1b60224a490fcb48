"""One program for every size: its results and its errors are the interpreter's."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import Condition, Function, const, dims, free_vars, specialize, symbol
from relayq.ops import dynamic, qnn
from support.kernels import draw, kernels_of, module_of, rescaled, var, weights_for
from support.sizes import agrees_at_random_sizes, feed_for

A, B, C, D, E = map(symbol, "abcde")
RNG = np.random.default_rng(0)


def weights(*shape, dtype="float32"):
    return weights_for(RNG, shape, dtype)


def sliced(x, begin, shape, steps=None):
    return ops.strided_slice(x, begin=begin, shape=shape, steps=steps or [1] * x.rank)


def same_padding(size, taps, stride):
    total = dims.maximum((dims.ceildiv(size, stride) - 1) * stride + taps - size, 0)
    return total // 2, total - total // 2


def attention(**attrs):
    q, k = var("q", (A, 2, B, 8)), var("k", (A, 2, C, 8))
    return ops.attention(q, k, k, var("mask", (A, 1, D, E)), scale=0.3, **attrs)


def codes_conv(channels, outputs, taps, **attrs):
    x, w = var("x", (A, channels, B, C), "uint8"), weights(outputs, *taps, dtype="int8")
    return rescaled(RNG, qnn.conv(x, w, zero_point=7, **attrs), (outputs, 1, 1))


def skip_connection():
    x = var("x", (A, 4, B, C))
    small = ops.max_pool(x, window=(2, 2), strides=(2, 2))
    large = ops.conv_transpose(small, weights(4, 4, 2, 2), strides=(2, 2))
    return ops.conv(ops.concatenate(large, ops.relu(x), axis=1), weights(3, 8, 1, 1))


def positions():
    x = var("x", (A, B, 4))
    table = sliced(weights(5, 4), (0, 0), (dims.minimum(B, 5), 4))
    index = ops.cast(ops.iota(size=B), dtype="float32")
    causal = ops.less(ops.reshape(index, shape=(B, 1)), index)
    return [x + table, causal, ops.sizes(values=(A * B, 7, B // 2), shape=(3,))]


def measured():
    length = ops.bitwise_and(var("n", (1,), "int64"), const(7, "int64")) - 1
    (source,) = dynamic.measure(length, symbols=(symbol("found"),))
    x = dynamic.after(var("x", (A, 3)), source)
    return ops.relu(sliced(x, (0, 0), (symbol("found"), 3)))


GRAPHS = {
    "broadcast": lambda: var("x", (A, B)) + var("y", (C, D)) * var("z", (E, 1)),
    "broadcast to a fixed size": lambda: var("x", (A, B)) + weights(3),
    "broadcast_to": lambda: ops.broadcast_to(var("x", (A, B)), shape=(2, B, B)),
    "dense": lambda: ops.relu(ops.dense(var("x", (A, B, C)), weights(5, 3))),
    "matmul": lambda: ops.matmul(var("x", (A, B, C)), var("y", (D, C, E))),
    "attention": attention,
    "attention in int16": lambda: attention(coarse=True),
    "conv": lambda: ops.conv(var("x", (A, 3, B, C)), weights(5, 3, 3, 3), padding=[[1, 1]] * 2),
    "conv without padding": lambda: ops.conv(var("x", (A, 2, B)), weights(5, 2, 3), strides=[2]),
    "conv with same padding": lambda: ops.conv(
        var("x", (1, 2, B, C)),
        weights(4, 2, 3, 5),
        strides=(2, 3),
        padding=[same_padding(B, 3, 2), same_padding(C, 5, 3)],
    ),
    "int8 conv": lambda: codes_conv(4, 6, (4, 3, 3), padding=[[2, 2]] * 2, dilation=(2, 1)),
    "winograd": lambda: codes_conv(64, 64, (64, 3, 3), padding=[[1, 1]] * 2),
    "depthwise": lambda: codes_conv(5, 5, (1, 3, 3), padding=[[1, 1]] * 2, groups=5),
    "skip connection": skip_connection,
    "avg_pool": lambda: ops.avg_pool(
        var("x", (A, D, B, C)), window=(3, 2), strides=(2, 2), padding=[[1, 1]] * 2, ceil_mode=True
    ),
    "reductions": lambda: [ops.reduce_sum(var("x", (A, B, C)), axes=(1,))],
    "softmax": lambda: ops.softmax(var("x", (A, B + 1, B)), axis=1),
    "concatenate": lambda: ops.concatenate(ops.relu(var("x", (A, B))), var("y", (C, D)), axis=1),
    "pad": lambda: ops.pad(ops.relu(var("x", (A, B))), pad_width=[[1, B - 2], [A, 0]], pad_value=3),
    "reshape": lambda: ops.reshape(
        ops.transpose(var("x", (A, B, 2)), axes=(1, 0, 2)), shape=(B // 2, 4, A)
    ),
    "slice": lambda: ops.relu(sliced(var("x", (A, B)), (1, B - 1), (A - 2, B), (1, -1))),
    "take": lambda: ops.take(var("x", (A, 3)), const([0, -2], "int64"), axis=0),
    "many axes": lambda: ops.transpose(var("x", (A, B, C, D, E, A)), axes=(5, 3, 1, 4, 2, 0)),
    "positions": positions,
    "a size from data": measured,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_random_sizes_give_the_interpreters_results_or_its_refusal(name):
    tolerance = 2e-3 if "int16" in name else 2e-5
    assert agrees_at_random_sizes(module_of(GRAPHS[name]()), tolerance=tolerance) >= 3


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("broadcast to a fixed size", {"a": 2, "b": 4}, "sizes 4 and 3 do not broadcast"),
        ("dense", {"a": 1, "b": 1, "c": 4}, "the last axes differ"),
        ("conv without padding", {"a": 1, "b": 2}, "a window of 3 does not fit a padded size of 2"),
        ("skip connection", {"a": 1, "b": 5, "c": 4}, "the parts differ along axis"),
        ("reshape", {"a": 1, "b": 3}, r"6 elements do not fill \[1, 4, 1\]"),
        ("pad", {"a": 1, "b": 1}, "padding is negative"),
    ],
)
def test_a_size_that_breaks_a_guard_gets_the_type_rules_words(name, sizes, message):
    mod = module_of(GRAPHS[name]())
    with pytest.raises(relayq.Error, match=message):
        relayq.build(mod).run(feed_for(mod, sizes, RNG))


@pytest.mark.parametrize("relation", ["equal", "not_equal", "at_least", "at_most", "multiple_of"])
def test_a_condition_is_a_guard(relation):
    y = ops.concatenate(var("x", (A,)), var("y", (B,)), axis=0)
    function = Function(free_vars(y), y, conditions=[Condition(A, relation, B, "it needs")])
    assert 0 < agrees_at_random_sizes(relayq.IRModule.from_expr(function)) < 60


def test_sizes_that_overflow_a_word_are_an_error_and_no_crash():
    (source,) = dynamic.measure(var("n", (1,), "int64"), symbols=(A,))
    x = dynamic.after(var("x", (1,)), source)
    model = relayq.build(module_of(ops.relu(ops.broadcast_to(x, shape=(A, A, A)))))
    for size in (2**20, 2**22, 2**32, 2**62):
        with pytest.raises(relayq.Error, match=r"too large|needs"):
            model(np.ones(1, np.float32), np.array([size]))
    assert model(np.ones(1, np.float32), np.array([2])).shape == (2, 2, 2)


def test_an_empty_result_whose_other_sizes_no_array_can_have_is_an_error():
    (source,) = dynamic.measure(var("n", (1,), "int64"), symbols=(A,))
    x = dynamic.after(var("x", (1,)), source)
    model = relayq.build(module_of(ops.broadcast_to(x, shape=(A, A, 0))))
    with pytest.raises(relayq.Error, match="not enough memory"):
        model(np.ones(1, np.float32), np.array([2**40]))


def test_sizes_are_read_from_a_tensor_in_any_layout():
    values = ops.transpose(var("n", (2, 2, 1), "int64"), axes=(1, 0, 2))
    model = relayq.build(module_of(list(dynamic.measure(values, symbols=(A, B, C, D)))))
    assert [y.shape[1] for y in model(np.arange(4).reshape(2, 2, 1))] == [0, 2, 1, 3]


def test_sizes_that_a_guard_finds_equal_need_no_more_copies_than_fixed_ones():
    mod, feed = module_of(skip_connection()), {"x": draw(RNG, (1, 4, 6, 8))}
    sized = mod.with_main(specialize(mod.main, {"a": 1, "b": 6, "c": 8}))
    anysize, onesize = (kernels_of(relayq.build(m), feed).count("copy") for m in (mod, sized))
    assert anysize == onesize
