"""Nothing is split along its first axis, or run a row at a time, unless that is a batch."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import Op
from relayq.passes.batching import find_batch
from support.files import taking
from support.onnx_models import parse_onnx

RNG = np.random.default_rng(0)
CONSTANTS = {
    **{name: RNG.normal(size=shape).astype(np.float32) for name, shape in [
        ("W", (1, 9, 4)), ("R", (1, 9, 3)), ("K", (2, 6, 3)), ("M", (4, 4)), ("F", (2, 24, 3)),
    ]},
    "zero": np.int64(0), "one": np.int64(1), "six": np.int64(6), "minus": np.int64(-1),
    "axis0": np.int64([0]), "axis1": np.int64([1]), "rows": np.int64([-1, 4]),
    "flat": np.int64([0, 24]), "back": np.int64([6, -1, 4]), "two": np.int64([2]),
}  # fmt: skip
COUNT = "s = Shape(x) n = Gather(s, zero) i = Range(zero, n, one)"
BEST = "m = ReduceMax<axes=[2], keepdims=0>(x) best = ArgMax<axis=1, keepdims=0>(m)"
SUMMING = """body = b (float[?, 4] total, float[?, 4] row) => (float[?, 4] sum, float[?, 4] out)
    { sum = Add(total, row) out = Identity(sum) }"""

# Each takes x of (batch, 6, 4).
BATCHES = {
    "a convolution": "y = Conv<pads=[1,1]>(x, K)",
    "a recurrence, batch first": "t = Transpose<perm=[1,0,2]>(x) s = GRU<hidden_size=3>(t, W, R)"
    "y = Transpose<perm=[2,0,1,3]>(s)",
    "rows with the time outermost": "t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, rows)"
    "m = MatMul(r, M) b = Reshape(m, back) p = Softmax<axis=0>(b) y = Transpose<perm=[1,0,2]>(p)",
    "a running total of each": "y = CumSum(x, one)",
    "the best of each": "y, where = TopK<axis=1>(x, two)",
    "a stack": "u = Unsqueeze(x, axis1) y = Concat<axis=1>(u, u)",
    "a scan of each": "first = ReduceMean<axes=[1], keepdims=0>(x) last, y = Scan"
    f"<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], {SUMMING}>(first, x)",
    "a row of each, by two indices": f"{COUNT} {BEST} a = Unsqueeze(i, axis1)"
    "b = Unsqueeze(best, axis1) both = Concat<axis=1>(a, b) y = GatherND(x, both)",
    "a row of each, by a flat index": f"{COUNT} {BEST} r = Reshape(x, rows) start = Mul(i, six)"
    "at = Add(start, best) y = Gather(r, at)",
    "elements of each": "best = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, best)",
}
SEQUENCES = {
    "a recurrence": "y = GRU<hidden_size=3>(x, W, R)",
    "a softmax": "y = Softmax<axis=0>(x)",
    "a running total": "y = CumSum(x, zero)",
    "centring": "m = ReduceMean<axes=[0]>(x) y = Sub(x, m)",
    "a convolution": "r = Reshape(x, flat) t = Transpose(r) u = Unsqueeze(t, axis0)"
    "c = Conv<pads=[1,1]>(u, F) y = Transpose<perm=[2,1,0]>(c)",
    "attention": "q = Transpose<perm=[1,0,2]>(x) k = Transpose<perm=[1,2,0]>(x) s = MatMul(q, k)"
    "p = Softmax(s) a = MatMul(p, q) y = Transpose<perm=[1,0,2]>(a)",
    "a scan": "first = ReduceMax<axes=[0], keepdims=0>(x)"
    f"last, y = Scan<num_scan_inputs=1, {SUMMING}>(first, x)",
}
MIXING_INDICES = {
    "the sample before": f"{COUNT} at = Add(i, minus) y = Gather(x, at)",
    "rows of the first samples": f"{COUNT} r = Reshape(x, rows) y = Gather(r, i)",
    "the numbers": f"{COUNT} y = Mul(i, six)",
}


def imported(nodes, first):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    model = parse_onnx(f"g (float[{first}, 6, 4] x) => (y) {{ {nodes} }}", opset=17, **used)
    mod, params = relayq.frontend.from_onnx(model)
    return relayq.transform.BindParams(params)(mod)


def run(mod, x):
    return relayq.build(mod, target="reference")(x)


def samples(count):
    return np.random.default_rng(count).normal(size=(count, 6, 4)).astype(np.float32)


@pytest.mark.parametrize("first", ["n", 1, 3])
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_proved_and_each_sample_stands_alone(name, first):
    nodes = BATCHES[name]
    mod, x = imported(nodes, first), samples(3)
    for form in mod, relayq.transform.Simplify()(mod):
        batch = find_batch(form.main)
        assert (str(batch.size), batch.leads_outputs) == (str(first), True), batch.doubt
    alone = [run(imported(nodes, "n"), sample[None])[0] for sample in x]
    np.testing.assert_allclose(run(mod, x), alone, atol=1e-5)


@pytest.mark.parametrize("first", ["n", 1, 3])
@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_is_not_cut(name, first, tmp_path):
    mod, x = imported(SEQUENCES[name], first), samples(6)
    assert find_batch(mod.main).size is None
    np.save(tmp_path / "x.npy", x)
    if first == "n":
        [whole] = relayq.data.load(tmp_path / "x.npy", mod)
        np.testing.assert_array_equal(whole["x"], x)
        [sample] = relayq.profile(mod, None, x).samples.values()
        np.testing.assert_array_equal(sample.inputs[0], x)
        with pytest.raises(relayq.Error, match="would join samples"):
            relayq.data.load(tmp_path / "x.npy", mod, minibatch=2)
        return
    for call in [
        lambda: relayq.data.load(tmp_path / "x.npy", mod),
        lambda: relayq.profile(mod, None, x),
        *[lambda: run(mod, x)] * (first == 1),
    ]:
        with pytest.raises(relayq.Error, match=r"not proved to be a batch: \w+ at '\w+' may work"):
            call()
    np.save(tmp_path / "x.npy", x.reshape(-1, first, 6, 4))
    assert len(relayq.data.load(tmp_path / "x.npy", mod)) == 6 // first


@pytest.mark.parametrize("first", ["n", 3])
@pytest.mark.parametrize("name", MIXING_INDICES)
def test_an_index_that_leaves_its_sample_is_found(name, first):
    assert not find_batch(imported(MIXING_INDICES[name], first).main).leads_outputs


def test_a_quantized_recurrence_is_still_no_batch():
    mod = imported(SEQUENCES["a recurrence"], 1)
    with pytest.raises(relayq.Error, match="not proved"):
        run(relayq.quantize(mod, dataset=samples(40)[:, None]), samples(5))


@pytest.mark.parametrize(
    ("shape", "given"),
    [
        ((1, "t"), (600, 1)),
        ((1, "t"), (600, 2)),
        ((1, 1, "t"), (600, 1, 1)),
        ((1, 8, "t"), (9, 8, 1)),
    ],
)
def test_a_transposed_signal_is_no_batch(shape, given, tmp_path):
    mod, x = taking(x=shape), np.ones(given, np.float32)
    np.save(tmp_path / "x.npy", x)
    for call in [
        lambda: run(mod, x),
        lambda: relayq.profile(mod, None, x),
        lambda: relayq.data.load(tmp_path / "x.npy", mod),
    ]:
        with pytest.raises(relayq.Error, match="transpose it"):
            call()
    assert run(mod, np.ones((3, *shape[1:-1], 50), np.float32)).shape[0] == 3


def test_a_stack_keeps_the_axis_that_its_own_could_be(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((5, 6, 4)))
    mod = relayq.parse("def @main(%x: float32[t, 1, 4]) { return cumsum(%x, axis=0) }")
    with pytest.raises(relayq.Error, match="not that of samples"):
        relayq.data.load(tmp_path / "x.npy", mod)


def test_results_of_different_sizes_are_not_joined(tmp_path):
    text = """g (float[1, 3] x) => (y) {
        f = Reshape(x, flat) c = Greater(f, zero) y = Compress<axis=1>(x, c) }"""
    mod, params = relayq.frontend.from_onnx(parse_onnx(text, flat=[-1], zero=np.float32(0)))
    x = np.float32([[1, 1, -1], [1, -1, -1]])
    with pytest.raises(relayq.Error, match=r"output 'y'.*call it for each sample"):
        relayq.build(mod, params, target="reference")(x)
    np.save(tmp_path / "x.npy", x)
    assert len(relayq.data.load(tmp_path / "x.npy", mod, params, minibatch=None)) == 2


def test_a_batch_that_must_have_several_samples_stays_whole():
    mod = relayq.parse("""def @main(%x: float32[n, 2]) {
        require at_least(n, 2) "it was traced so"
        return nn.relu(%x) }""")
    assert "it was traced so" in find_batch(mod.main).doubt


@pytest.mark.parametrize("says", [False, True])
def test_a_new_operator_keeps_a_batch_whole_unless_its_record_says_otherwise(says):
    pool = ops.max_pool
    trait = pool.keeps_apart if says else None
    op = Op(f"test.pool_{says}", pool.infer, pool.evaluate, keeps_apart=trait, extends=pool)
    mod = relayq.parse(f"def @main(%x: float32[n, 2, 4]) {{ return {op}(%x, window=[2]) }}")
    assert bool(find_batch(mod.main).doubt) != says
