"""Branches, loops and sizes that the data decides, in bundles."""

import numpy as np
import pytest
from backend import test_control as graphs

import relayq
from relayq import ops
from relayq.export.bundle import to_bundle
from relayq.ir import const, symbol
from relayq.ops import dynamic
from support.bundles import Built, Loaded, RefusedError, assert_same_bytes
from support.kernels import module_of, var

SEARCH = """def @main(%x: float32[n]) {
    %found = nonzero(nn.relu(%x), count=<m>)
    return cumsum(%found, axis=1)
}"""


@pytest.mark.parametrize(
    ("graph", "bounds"),
    [
        (graphs.branches_of_one_shape, {}),
        (graphs.branches_of_two_shapes, {}),
        (graphs.a_guard_in_one_branch, {}),
        (graphs.states_that_swap, {}),
        (graphs.rows_until_the_data_says_stop, {"rounds": 4}),
        (graphs.a_state_that_grows, {"length": 9 << 5}),
        (graphs.rows_of_sizes_that_only_the_body_knows, {"rounds": 5}),
        (graphs.nested_loops, {"rounds": 5}),
    ],
)
def test_random_sizes_give_the_bytes_of_the_model_or_its_refusal(graph, bounds, tmp_path):
    mod = module_of(graph())
    assert Loaded.up_to(9, mod, tmp_path, bounds).agrees_at_random_sizes(mod) >= 10


@pytest.mark.parametrize("target", ["cpu", "cpu:neon-dot"])
@pytest.mark.parametrize("option", ["shape", "max_shape"])
def test_a_search_has_room_for_all_that_it_could_find(option, target, tmp_path):
    mod = relayq.parse(SEARCH)
    built = Built(mod, tmp_path, target=target, **{option: (5,)})
    assert built.bundle.outputs[0].shape == (1, 5)
    for x in np.float32([[0] * 5, [1] * 5, [0, 1, -1, 1, 0]]):
        assert_same_bytes(built([x]), [relayq.build(mod)(x)])


def test_a_bound_on_a_search_saves_room_and_is_a_status(tmp_path):
    loaded = Loaded(relayq.parse(SEARCH), tmp_path, shape=(5,), max_shape={"m": 2})
    assert loaded.bundle.outputs[0].shape == (1, 2)
    assert loaded.agrees(relayq.build(relayq.parse(SEARCH)), {"x": np.float32([0, 1, 0, 1, 0])})
    with pytest.raises(RefusedError, match="nonzero at 'found' makes the size 'm' larger than 2"):
        loaded.run({"x": np.float32([0, 1, 1, 1, 0])})


def test_a_loop_that_nothing_bounds_is_refused_until_it_has_a_bound(tmp_path):
    mod = graphs.counting(var("count", (), "int64"))
    with pytest.raises(relayq.Error, match=r"'rounds' in .*loop at .* max_shape={'rounds': most}"):
        to_bundle(mod, tmp_path)
    loaded, model = Loaded(mod, tmp_path, max_shape={"rounds": 20_000}), relayq.build(mod)
    for count in -3, 0, 1, 20_000:
        assert loaded.agrees(model, {"x": np.ones(2, np.float32), "count": np.array(count)})
    with pytest.raises(RefusedError, match="'rounds' larger than 20000"):
        loaded.run({"x": np.ones(2, np.float32), "count": np.array(2**62)})


def test_a_size_from_a_tensor_needs_a_bound(tmp_path):
    k = symbol("k")
    [source] = dynamic.measure(var("count", (1,), "int64"), symbols=(k,))
    mod = module_of(dynamic.WAITING[ops.iota](source, size=k))
    with pytest.raises(relayq.Error, match=r"'k' in dynamic.measure at"):
        to_bundle(mod, tmp_path)
    loaded, model = Loaded(mod, tmp_path, max_shape={"k": 6}), relayq.build(mod)
    assert [loaded.agrees(model, {"count": np.array([k])}) for k in (-1, 0, 6)] == [0, 1, 1]
    with pytest.raises(RefusedError, match="'k' larger than 6"):
        loaded.run({"count": np.array([7])})


@pytest.mark.parametrize("rounds", [0, 1, 2, 7])
def test_a_fixed_number_of_rounds_bounds_a_state_that_grows(rounds, tmp_path):
    def step(index, so_far):
        return [const(True), graphs.twice(so_far)]

    x, result, inner = var("x", (3,)), graphs.kind(graphs.LENGTH), [(graphs.M,)]
    mod = module_of(graphs.loop(step, [x], [result], limit=graphs.whole(rounds), shapes=inner))
    loaded = Loaded(mod, tmp_path)
    assert loaded.bundle.outputs[0].shape == (3 << rounds,)
    assert loaded.agrees(relayq.build(mod), {"x": np.float32([1, -2, 3])})
