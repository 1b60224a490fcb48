"""Conditions on symbolic sizes hold wherever a module goes."""

import pickle

import numpy as np
import pytest

import relayq
from relayq import nn
from relayq.backend import batches
from relayq.ir import Condition, specialize, symbol
from support import run_onnxruntime

N = symbol("n")
TOO_MANY = r"it has few rows \(n must be at most 8, but n is 9\)"


def rows(count, width=16):
    return np.random.default_rng(count).standard_normal((count, width)).astype(np.float32)


def network(*conditions):
    x = relayq.var("x", shape=("n", 16))
    hidden = nn.relu(nn.dense(x, relayq.const(rows(32)))).replace(name="hidden")
    main = relayq.Function([x], nn.dense(hidden, relayq.const(rows(4, 32))), ["y"])
    return relayq.IRModule.from_expr(main.with_conditions(conditions))


def bounded():
    return network(Condition(N, "at_most", 8, "it has few rows"))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("size", "relation", "other", "allowed"),
    [
        (N, "equal", 4, [4]),
        (N, "not_equal", 1, [2, 3, 4, 5, 6]),
        (N // 2, "at_least", 2, [4, 5, 6]),
        (N * N, "at_most", N + 6, [1, 2, 3]),
        (N, "multiple_of", 3, [3, 6]),
        (6, "multiple_of", N - 1, [2, 3, 4]),
    ],
)
def test_each_relation_admits_its_sizes_alone(size, relation, other, allowed, target):
    model = relayq.build(network(Condition(size, relation, other, "why")), target=target)
    for count in [*range(1, 7)] * 2:
        if count in allowed:
            assert model(rows(count)).shape == (count, 4)
        else:
            with pytest.raises(relayq.Error, match=rf"why \(.*, but n is {count}\)"):
                model(rows(count))


def saved(mod, path):
    relayq.save(mod, path)
    return relayq.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda mod, path: relayq.transform.Simplify()(mod),
        lambda mod, path: relayq.quantize(mod, dataset=[rows(8)]),
        lambda mod, path: relayq.cut(mod, outputs="y"),
        lambda mod, path: relayq.parse(str(mod)),
        lambda mod, path: pickle.loads(pickle.dumps(mod)),
        saved,
    ],
)
def test_conditions_survive(change, tmp_path):
    model = relayq.build(change(bounded(), tmp_path / "m.rq"))
    assert model(rows(8)).shape == (8, 4)
    with pytest.raises(relayq.Error, match=TOO_MANY):
        model(rows(9))


def test_conditions_change_no_node():
    plain, checked = (relayq.quantize(mod, dataset=[rows(8)]) for mod in (network(), bounded()))
    assert not relayq.structural_equal(plain, checked)
    relayq.assert_structural_equal(plain.main, checked.main.with_conditions([]))
    assert relayq.build(checked)._run.is_native


def test_a_batch_that_runs_in_parts_is_checked_whole(monkeypatch):
    monkeypatch.setattr(batches.InParts, "_share", lambda *_: 1)
    assert relayq.build(network(Condition(N, "at_least", 2, "why")))(rows(3)).shape == (3, 4)
    with pytest.raises(relayq.Error, match=TOO_MANY):
        relayq.build(bounded())(rows(9))


@pytest.mark.parametrize("integer_io", [False, True])
def test_a_bundle_is_refused_for_sizes_that_fail(integer_io, tmp_path):
    qmod = relayq.quantize(bounded(), dataset=[rows(8)])
    with pytest.raises(relayq.Error, match=TOO_MANY):
        relayq.export.to_bundle(qmod, tmp_path / "out", shape={"x": (9, 16)}, integer_io=integer_io)


def test_the_module_is_exported(tmp_path):
    relayq.export.to_onnx(bounded(), tmp_path / "m.onnx")
    (theirs,) = run_onnxruntime(tmp_path / "m.onnx", {"x": rows(3)}).values()
    np.testing.assert_allclose(theirs, relayq.build(bounded())(rows(3)), rtol=1e-4, atol=1e-4)


def test_fixing_a_size_settles_its_conditions():
    assert not specialize(bounded().main, {"n": 8}).conditions
    with pytest.raises(relayq.Error, match=TOO_MANY):
        specialize(bounded().main, {"n": 9})


def test_a_cut_keeps_the_conditions_of_its_own_layers_in_its_own_sizes():
    mod = relayq.parse("""def @main(%x: float32[n]) {
      require multiple_of(2*n, 4) "in fours" from "b"
      %a = concatenate(%x, %x, axis=0) from Concat "a"
      %b = nn.relu(%a) from Relu "b"
      return %b
    }""")
    assert not relayq.cut(mod, outputs="a").main.conditions
    tail = relayq.build(relayq.cut(mod, inputs="a"))
    assert tail(np.ones(8, "float32")).shape == (8,)
    with pytest.raises(relayq.Error, match="in fours"):
        tail(np.ones(6, "float32"))


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_branch_checks_its_conditions_only_when_it_runs(target):
    mod = relayq.parse("""def @main(%c: bool[], %x: float32[n]) {
      %r = control.if(%c, %x, results=[float32[n]],
        then=fn(%a: float32[n]) { require equal(n, 2) "a pair" return nn.relu(%a) },
        otherwise=fn(%b: float32[n]) { return negative(%b) })
      return item(%r, index=0)
    }""")
    model, x = relayq.build(mod, target=target), np.ones(3, "float32")
    np.testing.assert_array_equal(model(False, x), -x)
    with pytest.raises(relayq.Error, match="a pair"):
        model(True, x)
    with pytest.raises(relayq.Error, match="a pair"):
        relayq.build(mod, {"c": np.array(True)}, target=target)(x)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_size_that_the_data_decides_is_checked(target):
    mod = relayq.parse("""def @main(%k: int64[1]) {
      require not_equal(m, 1) "not one"
      return item(dynamic.measure(%k, symbols=[<m>]), index=0)
    }""")
    model = relayq.build(mod, target=target)
    assert model([3]).shape == (0, 3)
    with pytest.raises(relayq.Error, match=r"not one \(m must not be 1, but m is 1\)"):
        model([1])


@pytest.mark.parametrize("line", ['require near(n, 2) "why"', 'require equal(n) "why"'])
def test_a_malformed_condition_is_refused(line):
    with pytest.raises(relayq.Error, match=r"relation|two sizes"):
        relayq.parse(f"def @main(%x: float32[n]) {{ {line} return %x }}")
