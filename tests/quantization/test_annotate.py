"""Where Annotate rounds. `A(x)` stands for a rounded activation and `W` for rounded weights."""

import re

import pytest

import relayq
from relayq.ir import assert_structural_equal
from relayq.passes.quantization import fake_quant
from relayq.transform import Annotate
from support.graphs import module, op_names, weights
from support.quantizing import IMAGE, ROWS, conv, nodes_of, residual_network

FILTERS = "float32[2, 2, 1, 1](127, 1, -2, 254)"
ANNOTATED_FILTERS = (
    f"simulated_quantize({FILTERS}, float32[2, 1, 1, 1](1, 2), uint8[](0), "
    'kind="weight", bounds=[-127, 127])'
)


def spelled(text, filters):
    text = re.sub(r"A\((%\w+)\)", r"simulated_quantize(\1, float32[](0.0625), uint8[](128))", text)
    return module("%x: float32[1, 2, 4, 4]", text.replace("W", filters).replace("F", FILTERS))


def assert_annotates(expected, **options):
    """The float graph is the expected one without its fake quantizers."""
    after = spelled(expected, ANNOTATED_FILTERS)
    before = relayq.IRModule.from_expr(fake_quant.strip(after.main)[0])
    assert_structural_equal(Annotate(**options)(before).main, after.main)


def test_a_layer_reads_rounded_data_and_weights_and_its_result_is_not_rounded():
    assert_annotates("nn.conv(A(%x), W)")


def test_bias_and_clamp_come_before_the_one_rounding():
    assert_annotates("%y = nn.relu(add(nn.conv(A(%x), W), 0.5))  return nn.conv(A(%y), W)")


def test_a_residual_is_added_to_the_accumulator_and_shares_the_layers_codes():
    assert_annotates(
        """%y = nn.conv(A(%x), W)  %codes = A(%y)
        %z = nn.relu(add(nn.conv(%codes, W), %codes))
        return nn.conv(A(%z), W)"""
    )


def test_the_second_of_two_accumulators_is_narrowed_first():
    assert_annotates(
        """%codes = A(%x)  %b = nn.conv(%codes, W)  %z = add(nn.conv(%codes, W), A(%b))
        return nn.conv(A(%z), W)"""
    )


def test_an_accumulator_is_narrowed_before_it_moves():
    assert_annotates(
        """%y = nn.conv(A(%x), W)  %z = transpose(A(%y), axes=[0, 1, 3, 2])
        return nn.conv(A(%z), W)"""
    )


def test_a_tail_that_reaches_no_layer_stays_float():
    assert_annotates("nn.softmax(transpose(nn.conv(A(%x), W), axes=[0, 2, 3, 1]), axis=3)")


def test_an_output_that_a_layer_reads_too_is_not_rounded():
    assert_annotates("%y = nn.conv(A(%x), W)  return %y, nn.conv(A(%y), W)")


def test_a_pointwise_function_is_a_float_epilogue_under_auto():
    assert_annotates(
        "%y = nn.conv(A(%x), W)  %z = multiply(%y, sigmoid(%y))  return nn.conv(A(%z), W)"
    )


def test_a_pointwise_function_reads_codes_under_a_named_mode():
    assert_annotates(
        """%y = nn.conv(A(%x), W)  %codes = A(%y)  %z = multiply(%codes, sigmoid(%codes))
        return nn.conv(A(%z), W)""",
        calibrate_mode="max",
    )


@pytest.mark.parametrize("mode", ["auto", "max"])
def test_the_statistics_of_a_norm_are_not_rounded(mode):
    assert_annotates(
        """%y = nn.conv(A(%x), W)
        %z = multiply(%y, power(mean(multiply(%y, %y), axes=[2, 3]), -0.5))
        return nn.conv(A(%z), W)""",
        calibrate_mode=mode,
    )


def test_a_skipped_layer_gets_no_quantizers_and_causes_none():
    assert_annotates("nn.conv(nn.relu(nn.conv(A(%x), W)), F)", skip_conv_layers=[1])


def test_a_skipped_operator_is_fenced_off():
    assert_annotates(
        "%y = nn.relu(simulated_dequantize(nn.conv(A(%x), W)))  return nn.conv(A(%y), W)",
        skip="relu",
    )


@pytest.mark.parametrize(
    ("options", "by_rows"),
    [
        ({}, True),
        ({"calibrate_mode": "mse"}, False),
        ({"weight_scale": "power2"}, False),
        ({"partition_conversions": "enabled"}, False),
        ({"nbit_input": 6}, False),
    ],
)
def test_only_auto_gives_a_scale_to_each_row(options, by_rows):
    mod = module(ROWS, f"nn.dense(nn.layer_norm(%x), {weights(4, 8)})")
    assert ("qnn.quantize_rows" in op_names(Annotate(**options)(mod))) == by_rows


def test_layers_that_read_one_tensor_share_its_row_scales():
    first, second = (f"nn.dense(%y, {weights(4, 8, seed=seed)})" for seed in range(2))
    mod = module(ROWS, f"%y = nn.layer_norm(%x)  return {first}, {second}")
    assert len(nodes_of(Annotate()(mod), relayq.ops.qnn.quantize_rows)) == 1


def test_a_residual_stream_between_norms_is_never_rounded():
    branch = f"nn.dense(nn.layer_norm(%s), {weights(8, 8)})"
    text = f"%s = nn.dense(%x, {weights(8, 8)})  return nn.layer_norm(add({branch}, %s))"
    annotated = Annotate(calibrate_mode="max")(module(ROWS, text))
    rounded = [
        node.inputs[0].op.name for node in annotated.main.nodes if fake_quant.qparams_of(node)
    ]
    assert rounded == ["var", "nn.layer_norm"]


def test_annotating_twice_is_refused():
    with pytest.raises(relayq.Error, match="annotated or quantized already"):
        Annotate()(Annotate()(module(IMAGE, conv("%x"))))


def test_an_annotated_module_survives_as_text():
    annotated = Annotate()(residual_network())
    assert_structural_equal(relayq.parse(str(annotated)), annotated)


def test_weights_that_are_not_bound_are_named_as_the_reason():
    mod = module("%x: float32[3, 8], %w: float32[4, 8]", "nn.dense(%x, %w)")
    [row] = relayq.layers(Annotate()(mod))
    assert "BindParams" in row.reason
