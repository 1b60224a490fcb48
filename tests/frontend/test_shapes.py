"""Shape arithmetic becomes symbolic sizes, and sizes that depend on data are measured."""

from itertools import product

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from relayq.ir import symbol
from support.onnx_models import assert_matches_onnxruntime, normal, op_names, parse_onnx

END = 2**63 - 1
N = symbol("n")


def vectors(*sizes):
    return [{"x": normal(size)} for size in sizes]


def test_a_computed_shape_leaves_only_the_reshape():
    model = parse_onnx(
        """g (float[n, m, 6] x) => (float[] y) {
            s = Shape(x)  rows = Gather(s, first)  doubled = Mul(rows, two)
            wanted = Concat<axis = 0>(doubled, rest)  y = Reshape(x, wanted) }""",
        first=[0], two=2, rest=[-1, 3],
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, {"x": normal(2, 5, 6)}, {"x": normal(1, 3, 6)})
    assert op_names(mod) == {"var", "reshape"}
    assert mod.main.outputs[0].shape == (2 * N, symbol("m"), 3)


def test_pytorchs_spelling_of_expand_is_resolved_after_a_convolution():
    model = parse_onnx(
        """g (float[1, 1, n] x) => (float[] y) {
            c = Conv<strides = [2]>(x, w)  s = Shape(c)  open = Equal(s, minus)
            wanted = Where(open, one, s)  y = Expand(fill, wanted) }""",
        w=normal(2, 1, 5), minus=-1, one=1, fill=3.0,
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, {"x": normal(1, 1, 9)})
    assert mod.main.outputs[0].shape == (1, 2, (N - 5) // 2 + 1)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_a_symbolic_axis_clamps_as_onnx_does(step):
    for start, end in product([0, 2, -1, -4, END, -END], [0, 3, -1, -4, 9, -END, 2**40]):
        model = parse_onnx(
            "g (float[n] x) => (float[] y) { y = Slice(x, start, end, axis, step) }",
            start=[start], end=[end], axis=[0], step=[step],
        )  # fmt: skip
        assert_matches_onnxruntime(model, *vectors(1, 3, 7))


@pytest.mark.parametrize(
    ("lines", "resolved"),
    [
        ("f = Cast<to = 1>(s)  g = Mul(f, half)  h = Floor(g)  size = Cast<to = 7>(h)", True),
        ("f = Cast<to = 1>(s)  g = Div(f, three)  h = Ceil(g)  size = Cast<to = 7>(h)", True),
        ("d = Sub(s, five)  q = Div(d, two)  size = Add(q, two)", True),
        ("d = Sub(s, five)  size = Mod(d, five)", True),
        ("small = Less(s, five)  size = Where(small, five, s)", True),
        ("same = Equal(s, five)  other = Not(same)  size = Cast<to = 7>(other)", True),
        ("both = Concat<axis = 0>(s, s)  size = ReduceProd(both)", True),
        ("f = Cast<to = 1>(s)  g = Mul(f, inexact)  size = Cast<to = 7>(g)", False),
        ("f = Cast<to = 1>(s)  g = Sqrt(f)  size = Cast<to = 7>(g)", False),
    ],
)
def test_arithmetic_on_sizes_is_resolved_only_where_that_is_exact(lines, resolved):
    model = parse_onnx(
        f"g (float[n] x) => (float[] y) {{ s = Shape(x)  {lines}  y = ConstantOfShape(size) }}",
        half=0.5, three=3.0, inexact=0.7, two=2, five=5,
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, *vectors(*range(1, 12)))
    assert ("dynamic.measure" not in op_names(mod)) == resolved


@pytest.mark.parametrize(
    "layer",
    [
        "t{m} = Slice(t{n}, one, minus)",
        "s{n} = Shape(t{n})  d{n} = Sub(s{n}, three)  h{n} = Div(d{n}, three)"
        "  e{n} = Sub(s{n}, h{n})  t{m} = Slice(t{n}, zero, e{n})",
        "s{n} = Shape(t{n})  r{n} = Mod(s{n}, three)  p{n} = Concat<axis = 0>(zero, r{n})"
        "  t{m} = Pad(t{n}, p{n})",
    ],
)
def test_sizes_stay_short_through_a_stack_of_layers(layer):
    layers = " ".join(layer.format(n=n, m=n + 1) for n in range(24))
    model = parse_onnx(
        f"g (float[n] t0) => (float[] t24) {{ {layers} }}", zero=[0], one=[1], minus=[-1], three=[3]
    )
    mod = assert_matches_onnxruntime(model, {"t0": normal(2)}, {"t0": normal(100)})
    assert len(str(mod)) < 500_000


@pytest.mark.parametrize("shift", [3, -3])
def test_a_roll_keeps_its_size(shift):
    model = parse_onnx(
        """g (float[n] x) => (float[] y) {
            tail = Slice(x, cut, end)  head = Slice(x, zero, cut)
            y = Concat<axis = 0>(tail, head) }""",
        cut=[shift], zero=[0], end=[END],
    )  # fmt: skip
    assert assert_matches_onnxruntime(model, *vectors(2, 7)).main.outputs[0].shape == (N,)


def test_sizes_used_as_data_follow_the_input():
    model = parse_onnx(
        """g (float[n] x) => (float[] y, int64[] s) {
            s = Shape(x)  n = Squeeze(s)  down = Range(n, zero, minus)
            f = Cast<to = 1>(down)  y = Mul(x, f) }""",
        zero=0, minus=-1,
    )  # fmt: skip
    mod = assert_matches_onnxruntime(model, *vectors(0, 1, 4))
    assert mod.main.outputs[0].shape == (N,)


def test_a_shape_that_is_partly_data_keeps_its_known_sizes():
    model = parse_onnx(
        """g (float[4, 6] x, int64[2] head) => (float[] y) {
            wanted = Concat<axis = 0>(head, last)  y = Reshape(x, wanted) }""",
        last=[3],
    )
    feeds = [{"x": normal(4, 6), "head": np.array(head)} for head in ([8, 1], [0, -1], [-1, 4])]
    assert assert_matches_onnxruntime(model, *feeds).main.outputs[0].shape[2] == 3


@pytest.mark.parametrize(
    "line",
    [
        "y = Slice(x, a, b)",
        "pads = Concat<axis = 0>(a, b)  y = Pad(x, pads)",
        "i = Squeeze(a)  j = Squeeze(b)  r = Range(i, j, two)  y = Cast<to = 1>(r)",
        "k = Abs(a)  y, i = TopK(x, k)",
        "k = Abs(b)  y = Tile(x, k)",
    ],
)
def test_operands_that_set_sizes_may_be_data(line):
    model = parse_onnx(f"g (float[n] x, int64[1] a, int64[1] b) => (float[] y) {{ {line} }}", two=2)
    bounds = [(1, 4), (-3, -1), (2, 9), (4, 1), (0, 0)]
    feeds = [{"x": normal(6), "a": np.array([a]), "b": np.array([b])} for a, b in bounds]
    assert_matches_onnxruntime(model, *feeds)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_node_that_only_reveals_a_size_still_runs(target):
    model = parse_onnx(
        """g (float[n] x) => (float[] ones, int64[] count, int64[] steps) {
            kept = Relu(x)  found = NonZero(kept)  count = Shape<start = 1>(found)
            ones = Expand(one, count)  end = Squeeze(count)  steps = Range(zero, end, step) }""",
        one=1.0, zero=0, step=1,
    )  # fmt: skip
    feeds = [*vectors(9, 20), {"x": -np.abs(normal(9))}]
    assert_matches_onnxruntime(model, *feeds, target=target)


def test_axes_that_are_data_are_refused_by_name():
    model = parse_onnx("g (float[2, 3] x, int64[1] which) => (float[] y) { y = Squeeze(x, which) }")
    with pytest.raises(relayq.Error, match="'which' must be a constant"):
        from_onnx(model)


def test_unnamed_negative_and_repeated_sizes_are_independent():
    model = parse_onnx("g (float[?, ?, n, n, 1] x) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[4].dim_value = -1
    assert_matches_onnxruntime(model, {"x": normal(1, 2, 3, 4, 5)})


TWO_INPUTS = parse_onnx("g (float[n, 3] a, float[n, 1] b) => (float[7] y) { y = Add(a, b) }")


def test_shape_fixes_a_symbol_in_every_input_and_the_files_output_type_is_ignored():
    main = from_onnx(TWO_INPUTS, {"a": (5, 3)})[0].main
    assert [node.shape for node in (*main.params, *main.outputs)] == [(5, 3), (5, 1), (5, 3)]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"aa": (5, 3)}, "did you mean 'a'"),
        ({"a": (5, 4)}, r"the model takes \('n', 3\)"),
        ({"a": (3,)}, r"the model takes \('n', 3\)"),
        ({"a": (5, 3), "b": (4, 1)}, "another input makes 'n' 5"),
        ({"a": (2.5, 3)}, "must be a sequence of sizes"),
        ({"a": 5}, "must be a sequence of sizes"),
        ((5, 3), "is a dict"),
    ],
)
def test_a_wrong_shape_is_refused(shape, message):
    with pytest.raises(relayq.Error, match=message):
        from_onnx(TWO_INPUTS, shape)


def test_an_input_without_a_shape_needs_one():
    model = parse_onnx("g (float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(relayq.Error, match="pass shape="):
        from_onnx(model)
    assert from_onnx(model, {"x": ("n", 2)})[0].main.outputs[0].shape == (N, 2)
