"""If, Loop, Scan, sequences and functions."""

import numpy as np
import onnx
import pytest

import relayq
from relayq.frontend import from_onnx
from relayq.ir import symbol
from support import run_onnxruntime, shared_path
from support.onnx_models import assert_matches_onnxruntime, normal, op_names, parse_onnx

targets = pytest.mark.parametrize("target", ["reference", "cpu"])


def node_of(mod, name):
    [node] = [node for node in mod.main.nodes if node.op.name == name]
    return node


BRANCHES = parse_onnx(
    """g (float[n, 4] x, bool flag) => (float[] y) {
        t = Transpose(w)  r = Relu(x)
        z = If(flag) <
            then_branch = a () => (float[] p) { p = MatMul(r, t) },
            else_branch = b () => (float[] q) { q = Identity(x) }>
        y = Neg(z) }""",
    w=normal(3, 4),
)


@targets
def test_branches_read_outer_tensors_and_may_differ_in_size(target):
    feeds = [{"x": normal(n, 4), "flag": np.array(n % 2 == 0)} for n in (2, 3, 4)]
    mod = assert_matches_onnxruntime(BRANCHES, *feeds, target=target)
    assert mod.main.outputs[0].shape[0] == symbol("n")


def test_weights_become_constants_of_the_body():
    mod, params = from_onnx(BRANCHES)
    assert params == {}
    assert {x.label for x in node_of(mod, "control.if").inputs} == {"flag", "r", "x"}


SQUEEZE_IF_ONE = parse_onnx(
    """g (float[3, n] x) => (float[] y) {
        s = Shape<start = 1>(x)  single = Equal(s, one)
        y = If(single) <
            then_branch = a () => (float[] p) { p = Squeeze(x, one) },
            else_branch = b () => (float[] q) { q = Identity(x) }> }""",
    one=[1],
)


@pytest.mark.parametrize(("width", "shape"), [(1, (3,)), (2, (3, 2))])
def test_a_branch_that_sizes_decide_is_inlined(width, shape):
    mod, _ = from_onnx(SQUEEZE_IF_ONE, {"x": (3, width)})
    assert "control.if" not in op_names(mod)
    assert mod.main.outputs[0].shape == shape


def test_branches_of_different_ranks_ask_for_a_shape():
    with pytest.raises(relayq.Error, match="fix them with `shape=`"):
        from_onnx(SQUEEZE_IF_ONE)


def one_branch_for_each_rate(second):
    return parse_onnx(
        f"""g (float[n] x, bool fast) => (float[] y) {{
            y = If(fast) <
                then_branch = a () => (float[] p) {{ p = Reshape(x, four) }},
                else_branch = b () => (float[] q) {{ {second} }}> }}""",
        four=[2, 2], six=[2, 3],
    )  # fmt: skip


@targets
@pytest.mark.parametrize(("length", "fast"), [(4, True), (6, False)])
def test_a_branch_for_other_sizes_fails_only_when_it_is_taken(target, length, fast):
    mod, params = from_onnx(one_branch_for_each_rate("q = Reshape(x, six)"), {"x": (length,)})
    model, x = relayq.build(mod, params=params, target=target), normal(length)
    np.testing.assert_array_equal(model(x, fast), x.reshape(2, -1))
    with pytest.raises(relayq.Error, match=r"a branch that does not fit .* the Reshape node"):
        model(x, not fast)


@pytest.mark.parametrize(
    ("second", "length", "message"),
    [
        ("q = Reshape(x, six)", 5, "5 elements"),
        ("axis = Cast<to = 7>(fast) q = Squeeze(x, axis)", 4, "must be a constant"),
    ],
)
def test_no_branch_that_fits_or_one_that_is_unsupported_is_refused(second, length, message):
    with pytest.raises(relayq.Error, match=message):
        from_onnx(one_branch_for_each_rate(second), {"x": (length,)})


def after_a_squeeze(rest):
    """PyTorch writes `x.squeeze(2)` so."""
    return parse_onnx(
        f"""g (float[2, 3, n] x, bool flag) => (float[] y) {{
            s = Shape<start = 2>(x)  single = Equal(s, one)
            z = If(single) <
                then_branch = a () => (float[] p) {{ p = Squeeze(x, two) }},
                else_branch = b () => (float[] q) {{ q = Identity(x) }}>
            {rest} }}""",
        one=[1], two=[2], w=normal(3, 4),
    )  # fmt: skip


def squeezed_feed(length, flag=True):
    return {"x": normal(2, 3, length), "flag": np.array(flag)}


def test_a_rank_that_its_readers_cannot_take_becomes_a_condition():
    model = after_a_squeeze("t = Transpose<perm = [0, 1]>(z)  y = MatMul(t, w)")
    mod = assert_matches_onnxruntime(model, squeezed_feed(1))
    assert "control.if" not in op_names(mod)
    with pytest.raises(relayq.Error, match="n is 2"):
        relayq.build(*from_onnx(model), target="reference").run(squeezed_feed(2))


@pytest.mark.parametrize(
    "rest",
    [
        "m = Softmax(z)  y = Flatten(m)",
        """m = Softmax(z)  several = Not(single)  y = If(several) <
            then_branch = c () => (float[] u) { u = Neg(m) },
            else_branch = d () => (float[] v) { v = Unsqueeze(m, two) }>""",
        """m = If(flag) <
            then_branch = c () => (float[] u) { u = If(single) <
                then_branch = e () => (float[] i) { i = Unsqueeze(z, one) },
                else_branch = f () => (float[] j) { j = Neg(z) }> },
            else_branch = d () => (float[] v) { v = Flatten<axis = 2>(z) }>
        k = Softmax(m)  y = Flatten(k)""",
    ],
)
def test_ranks_may_differ_until_the_outputs(rest):
    feeds = [squeezed_feed(n, flag) for n in (1, 4) for flag in (True, False)]
    assert_matches_onnxruntime(after_a_squeeze(rest), *feeds)


def test_silero_vad_runs_at_both_rates_with_no_shape():
    path = shared_path("models/onnx/silero_vad.onnx")
    model = relayq.build(*from_onnx(path), target="reference")
    for batch, samples, rate in (1, 576, 16000), (3, 288, 8000):
        feed = {"input": normal(batch, samples) / 9, "state": normal(2, batch, 128)}
        feed["sr"] = np.array(rate)
        expected = run_onnxruntime(onnx.load(path), feed).values()
        for got, want in zip(model.run(feed).values(), expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4)
    with pytest.raises(relayq.Error, match="input_1 is 2000"):
        model.run({**feed, "input": normal(3, 2000)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_silero_vad_streams_in_int8():
    mod, params = from_onnx(shared_path("models/onnx/silero_vad.onnx"))
    frames = np.load(shared_path("models/expected/silero_vad_16k_sequence.npz"))["in:input"]
    chunks, state = [{"input": x[None], "sr": np.array(16000)} for x in frames], {"stateN": "state"}
    qmod = relayq.quantize(mod, params, chunks[:150], state=state)
    streams = relayq.build(mod, params, state=state).stream(), relayq.build(qmod).stream()
    want, got = ([stream(**chunk) for chunk in chunks[150:]] for stream in streams)
    assert np.abs(np.subtract(want, got)).max() < 0.05
    assert [x.precision for x in relayq.layers(qmod) if x.op == "nn.lstm"] == ["int8"] * 2


@targets
def test_a_loop_stops_at_its_condition_and_its_state_may_grow(target):
    model = parse_onnx(
        """g (float[n] x, int64 most) => (float[] last, float[] totals) {
            last, totals = Loop(most, yes, x) <
                body = b (int64 i, bool c, float[] s) => (bool again, float[] t, float total) {
                    t = Concat<axis = 0>(s, x)  total = ReduceL1<keepdims = 0>(t)
                    again = Less(total, limit) }> }""",
        yes=True, limit=20.0,
    )  # fmt: skip
    feeds = [{"x": normal(n), "most": np.array(most)} for n, most in [(2, 3), (5, 99), (5, 0)]]
    assert_matches_onnxruntime(model, *feeds, target=target)


@targets
def test_a_branch_in_a_loop_reads_a_size_from_outside_both(target):
    model = parse_onnx(
        """g (float[n] x) => (float[] y) {
            r = Relu(x)  found = NonZero(r)  count = Size(found)
            y = Loop(three, "", x) <
                body = b (int64 i, bool c, float[] s) => (bool again, float[] t) {
                    again = Identity(c)  first = Equal(i, zero)
                    t = If(first) <
                        then_branch = p () => (float[] u) { k = Cast<to = 1>(count) u = Mul(s, k) },
                        else_branch = q () => (float[] v) { v = Add(s, r) }> }> }""",
        three=3, zero=0,
    )  # fmt: skip
    assert_matches_onnxruntime(model, {"x": normal(6)}, {"x": normal(11)}, target=target)


@targets
def test_scan_follows_its_axes_and_directions(target):
    model = parse_onnx(
        """g (float[2, n] x) => (float[] total, float[] y) {
            total, y = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] s, float[2] item) => (float[2] t, float[2] row) {
                    m = MatMul(s, w)  t = Add(m, item)  row = Tanh(t) }> }""",
        start=normal(2), w=normal(2, 2),
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, {"x": normal(2, 1)}, {"x": normal(2, 4)}, target=target)
    assert mod.main.outputs[1].shape == (2, symbol("n"))


def test_a_list_that_a_loop_fills_becomes_a_tensor():
    model = parse_onnx(
        """g (float[n, 3] x) => (float[] y) {
            parts = SplitToSequence<keepdims = 0>(x)  n = SequenceLength(parts)
            none = SequenceEmpty()
            all = Loop(n, yes, none) <
                body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) t) {
                    again = Identity(c)  part = SequenceAt(parts, i)  e = Exp(part)
                    t = SequenceInsert(s, e) }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(all) }""",
        yes=True,
    )
    assert_matches_onnxruntime(model, {"x": normal(1, 3)}, {"x": normal(4, 3)})


def test_a_sequence_of_known_length_leaves_no_trace():
    model = parse_onnx(
        """g (float[n, 5] x) => (float[] y) {
            parts = SplitToSequence<axis = 1>(x, two)  fewer = SequenceErase(parts, zero)
            more = SequenceInsert(fewer, x, zero)  y = ConcatFromSequence<axis = -1>(more) }""",
        two=2, zero=0,
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, {"x": normal(2, 5)})
    assert op_names(mod) == {"var", "strided_slice", "concatenate"}


@pytest.mark.parametrize("position", [0, 1, -1])
def test_a_symbolic_axis_splits_into_unequal_chunks(position):
    model = parse_onnx(
        """g (float[n] x) => (float[] y, int64 count) {
            size = Size(x)  up = Add(size, one)  each = Div(up, two)
            parts = SplitToSequence(x, each)  y = SequenceAt(parts, position)
            count = SequenceLength(parts) }""",
        one=1, two=2, position=position,
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, {"x": normal(4)}, {"x": normal(7)})
    assert "dynamic.measure" not in op_names(mod)


def test_local_functions_take_attributes_defaults_and_omitted_inputs():
    model = parse_onnx(
        """g (float[n] x) => (float[] y) {
            a = local.Outer<slope = 0.5>(x)  y = local.Inner(a, top) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (x) => (y) { t = Neg(x)  y = local.Inner<alpha: float = @slope>(t) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha: float = 3.0> (x, high) => (y) {
            t = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(t, "", high) }""",
        top=0.25,
    )
    mod = assert_matches_onnxruntime(model, {"x": normal(20)})
    names = [node.name for node in mod.main.nodes]
    assert len(set(names)) == len(names)
    assert names[-1] == "y"


def test_a_function_that_calls_itself_is_refused():
    model = parse_onnx(
        """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]> F (x) => (y) { y = local.F(x) }"""
    )
    with pytest.raises(relayq.Error, match="nest without end"):
        from_onnx(model)
