"""A small file that stands for an enormous graph is refused before any of it is made."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from relayq.frontend.onnx import limits, scope
from relayq.ir.verifier import MAX_NESTING
from support.onnx_models import assert_matches_onnxruntime, parse_onnx

LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
TWICE = "b = local.NEXT(a)  c = local.NEXT(b)"
IN_BRANCHES = """k = Cast<to = 9>(a)  c = If(k) <
    then_branch = t () => (float[] p) { p = local.NEXT(a) },
    else_branch = e () => (float[] q) { q = local.NEXT(a) }>"""


@pytest.fixture
def converted(monkeypatch):
    """The nodes that the import has converted."""
    nodes, convert = [], scope.Scope._convert
    monkeypatch.setattr(scope.Scope, "_convert", lambda s, n: nodes.append(n) or convert(s, n))
    return nodes


def nested_functions(body, depth):
    text = "g (float[1] x) => (float[1] y) { y = local.f0(x) }"
    for n in range(depth):
        text += f"{LOCAL} f{n} (a) => (c) {{ {body.replace('NEXT', f'f{n + 1}')} }}"
    return parse_onnx(f"{text}{LOCAL} f{depth} (a) => (c) {{ c = Sin(a) }}")


@pytest.mark.parametrize(
    ("body", "depth", "message"),
    [
        (TWICE, 30, "over 100,000 nodes"),
        (IN_BRANCHES, 18, "over 100,000 nodes"),
        ("c = local.NEXT(a)", 41, "limit of 40 levels"),
        ("b = local.f0(a)  c = local.f0(b)", 1, "without end"),
    ],
)
def test_functions_past_a_limit(body, depth, message, converted):
    with pytest.raises(relayq.Error, match=message):
        from_onnx(nested_functions(body, depth))
    assert not converted


def test_functions_within_the_limits():
    assert len(from_onnx(nested_functions(TWICE, 6))[0].main.nodes) == 1 + 2**6


def nested_loops(depth):
    nodes = "u0 = Concat<axis = 0>(s0, x)"
    for n in range(depth):
        nodes = f"""u{n + 1} = Loop(trips, "", {f"s{n + 1}" if n + 1 < depth else "x"}) <body = b{n}
            (int64 i{n}, bool c{n}, float[?] s{n}) => (bool d{n}, float[?] u{n})
            {{ d{n} = Identity(c{n}) {nodes} }}>"""
    return parse_onnx(f"g (int64 trips, float[2] x) => (float[?] u{depth}) {{ {nodes} }}")


def test_loops_whose_state_grows_are_not_converted_exponentially_often(converted):
    depth = limits.MAX_LOOP_NESTING
    feed = {"trips": np.array(2), "x": np.float32([1, 2])}
    assert_matches_onnxruntime(nested_loops(depth), feed)
    assert len(converted) < 2 * depth**2


def test_loops_past_the_limit(converted):
    with pytest.raises(relayq.Error, match="loops nest over 8 deep"):
        from_onnx(nested_loops(limits.MAX_LOOP_NESTING + 1))
    assert not converted


@pytest.mark.parametrize(
    ("length", "inner", "message"),
    [
        (10**9, "q = Neg(p)", "taking its sequence apart"),
        (
            400,
            """t = SequenceMap<body = c (float[] a) => (float[] b) { b = Neg(a) }>(s)
            q = ConcatFromSequence<axis = 0>(t)""",
            "unrolling it",
        ),
    ],
)
def test_sequences_past_the_limit(length, inner, message, converted):
    model = parse_onnx(
        f"""g (float[{length}] x) => (float[] y) {{
            s = SplitToSequence(x)
            m = SequenceMap<body = b (float[] p) => (float[] q) {{ {inner} }}>(s)
            y = ConcatFromSequence<axis = 0>(m) }}"""
    )
    with pytest.raises(relayq.Error, match=message):
        from_onnx(model)
    assert len(converted) < 5


def nested_text(depth):
    params = "(%c: bool[], %x: float32[2])"
    text = f"{params} {{ return negative(negative(nn.relu(%x))) }}"
    for _ in range(depth):
        branches = f"then=fn{text}, otherwise=fn{params} {{ return %x }}, results=[float32[2]]"
        text = f"{params} {{ return item(control.if(%c, %c, %x, {branches}), index=0) }}"
    return f"def @main{text}"


@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_text_and_files_nest_up_to_the_limit(tmp_path):
    relayq.save(relayq.parse(nested_text(MAX_NESTING)), tmp_path / "m.rq")
    model = relayq.build(relayq.load(tmp_path / "m.rq"))
    assert model(True, np.float32([-1, 2])).tolist() == [0, 2]
    with pytest.raises(relayq.Error, match="nest over 40 deep"):
        relayq.parse(nested_text(MAX_NESTING + 1))


def test_a_kernel_within_a_kernel_is_refused():
    text = "(%x: float32[2]) { return nn.relu(%x) }"
    for _ in range(2):
        text = f"(%x: float32[2]) {{ return fused(%x, body=fn{text}) }}"
    with pytest.raises(relayq.Error, match="its body holds a function"):
        relayq.parse(f"def @main{text}")
