"""The rewrite driver and `Sequential`."""

import pytest

from relayq import Error, ops
from relayq.ir import Function, Origin, assert_structural_equal, rewrite, rule
from relayq.passes.base import Sequential
from relayq.passes.simplification import FoldConstant, SimplifyExpr
from support.graphs import module

X = "%x: float32[2]"


@rule(ops.negative)
def negate_by_subtracting(node, uses):
    return 0 - ops.absolute(node.inputs[0])


@rule(ops.absolute)
def drop_absolute(node, uses):
    return node.inputs[0]


@rule(ops.sqrt)
def read_twice(node, uses):
    return node.inputs[0] * node.inputs[0]


def test_rules_see_the_nodes_that_rules_make():
    result = rewrite(module(X, "negative(%x)").main, [negate_by_subtracting, drop_absolute])
    assert_structural_equal(result, module(X, "subtract(0, %x)").main)


def test_a_function_that_no_rule_changes_is_returned_itself():
    function = module(X, "exp(%x)").main
    assert rewrite(function, [drop_absolute]) is function


def test_new_nodes_inherit_the_origin_and_the_last_one_the_name():
    function = module(X, '%y = negative(%x) from Neg "y" return %y').main
    (last,) = rewrite(function, [negate_by_subtracting]).outputs
    inner, origin = last.inputs[1], Origin("y", "Neg")
    assert (last.name, last.origin, inner.name, inner.origin) == ("y", origin, None, origin)


def test_an_output_keeps_its_name_when_its_node_goes():
    result = rewrite(module(X, "%y = abs(%x) return %y").main, [drop_absolute])
    assert (result.outputs[0].name, result.output_names) == ("x", ("y",))


@pytest.mark.parametrize(
    ("body", "readers"),
    [
        ("tanh(abs(exp(%x)))", 1),
        ("%e = exp(%x) return sqrt(%e), tanh(%e)", 3),
        ("%a = abs(exp(%x)) return %a, tanh(%a)", 2),
    ],
)
def test_reader_counts_stay_true_within_a_pass(body, readers):
    counts = []
    watch = rule(ops.tanh)(lambda node, uses: counts.append(uses[node.inputs[0]]))
    rewrite(module(X, body).main, [drop_absolute, read_twice, watch])
    assert counts == [readers, readers]


def test_a_rule_leaves_the_nodes_that_it_avoids():
    careful = rule(ops.absolute, avoid=lambda function: function.outputs)(drop_absolute.apply)
    result = rewrite(module(X, "abs(exp(abs(%x)))").main, [careful])
    assert_structural_equal(result, module(X, "abs(exp(%x))").main)


def test_sequential_runs_its_passes_in_order():
    before = module(X, "divide(%x, sqrt(16.0))")
    after = Sequential([FoldConstant(), SimplifyExpr()])(before)
    assert_structural_equal(after, module(X, "multiply(%x, 0.25)"))
    after = Sequential([SimplifyExpr(), FoldConstant()])(before)
    assert_structural_equal(after, module(X, "divide(%x, 4)"))


def test_sequential_names_the_pass_that_breaks_a_module():
    def drop_inputs(mod):
        return mod.with_main(Function([], mod.main.outputs))

    with pytest.raises(Error, match=r"after .*drop_inputs.*not a parameter"):
        Sequential([FoldConstant(), drop_inputs], verify=True)(module(X, "exp(%x)"))


def test_sequential_refuses_a_class_and_a_front_ends_pair():
    with pytest.raises(Error, match="takes passes"):
        Sequential([FoldConstant])
    with pytest.raises(Error, match=r"\(mod, params\)"):
        Sequential([])((module(X, "%x"), {}))
