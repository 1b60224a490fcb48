from relayq import assert_structural_equal, parse, structural_equal
from relayq.ops.fusion import fused
from relayq.passes.lowering.fuse import MAX_GROUP
from relayq.transform import FuseOps

HEADER = "def @main(%x: float32[n, 4], %w: float32[4, 4])"


def groups(body, step=FuseOps()):  # noqa: B008 - a pass is immutable
    """The operators of each kernel, in order."""
    main = step(parse(f"{HEADER} {{ {body} }}")).main
    return [
        [n.op.name for n in node.attrs["body"].nodes if n.inputs]
        if node.op is fused
        else node.op.name
        for node in main.nodes
        if node.inputs
    ]


def test_a_layer_takes_its_bias_residual_and_activation():
    fused_mod = FuseOps()(parse(HEADER + "{ return nn.relu(add(add(nn.dense(%x, %w), 1.0), %x)) }"))
    expected = parse(
        HEADER
        + """ {
      return fused(%x, %w, 1.0, %x, body=fn(
        %0: float32[n, 4], %1: float32[4, 4], %2: float32[], %3: float32[n, 4]
      ) { return nn.relu(add(add(nn.dense(%0, %1), %2), %3)) })
    }"""
    )
    assert_structural_equal(fused_mod, expected)
    assert structural_equal(parse(str(fused_mod)), fused_mod)


def test_relu_stays_apart_when_the_layer_has_a_second_reader():
    body = "%y = nn.dense(%x, %w) return add(nn.dense(nn.relu(%y), %w), %y)"
    assert groups(body) == [["nn.dense"], ["nn.relu"], ["nn.dense", "add"]]


def test_an_output_is_never_hidden_inside_a_kernel():
    assert groups("%y = nn.dense(%x, %w) return %y, nn.relu(%y)") == [["nn.dense"], ["nn.relu"]]


def test_a_value_read_twice_by_one_epilogue_stays_in_registers():
    body = "%y = nn.dense(%x, %w) return multiply(%y, sigmoid(%y))"
    assert groups(body) == [["nn.dense", "sigmoid", "multiply"]]


def test_of_two_layers_that_meet_the_narrower_result_goes_through_memory():
    codes = 'cast(cast(nn.dense(%x, %w), dtype="uint8"), dtype="float32")'
    for body in (f"add(nn.dense(%x, %w), {codes})", f"add({codes}, nn.dense(%x, %w))"):
        first, second = groups(f"return {body}")
        assert (first, sorted(second)) == (["nn.dense", "cast"], ["add", "cast", "nn.dense"])


def test_codes_for_each_row_join_the_kernel_whose_floats_nothing_else_reads():
    start = "%y = nn.relu(%x) %codes = item(qnn.quantize_rows(%y), index=0) return %codes"
    assert groups(start) == ["fused_quantize_rows", "item"]
    assert groups(f"{start}, %y") == [["nn.relu"], "qnn.quantize_rows", "item"]


def test_a_kernel_has_one_anchor():
    body = "return add(nn.dense(%x, %w), nn.softmax(%x, axis=1))"
    assert groups(body) == [["nn.dense"], ["nn.softmax", "add"]]


def test_work_on_a_small_operand_is_not_repeated_for_every_element():
    assert groups("return add(%x, exp(mean(%x, axes=[1])))") == [["mean", "exp"], ["add"]]


def test_work_on_sizes_alone_is_a_kernel_like_any_other():
    body = 'return add(%x, exp(cast(sizes(values=[<n>], shape=[]), dtype="float32")))'
    assert groups(body) == [["cast", "exp"], ["add"]]


def test_an_operator_without_code_splits_the_chain():
    step = FuseOps(lambda node: node.op.name != "exp")
    assert groups("return tanh(exp(nn.dense(%x, %w)))", step) == [["nn.dense"], "exp", ["tanh"]]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    sizes = list(map(len, groups(f"return {'tanh(' * 60}%x{')' * 60}")))
    assert sum(sizes) == 60
    assert max(sizes) == MAX_GROUP
