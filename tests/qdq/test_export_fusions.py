"""What ONNX Runtime's optimizer would compute more coarsely than the file says."""

import numpy as np
import onnx
import pytest

import relayq
from relayq import const, ops
from relayq.ops import qnn
from support import qdq
from support.onnx_models import normal, parse_onnx

FEEDS = qdq.samples(2, 16, 16, 16, count=2)
# Rows of very different sizes, which one scale would ruin.
UNEVEN = normal(16, 16) * np.geomspace(0.02, 0.5, 16, dtype=np.float32)[:, None]
MATRIX, FILTERS, BIAS = const(UNEVEN), const(UNEVEN[..., None, None]), const(normal(16))
BORDER = [(0, 0), (0, 0), (3, 3), (3, 3)]

# What lies between two conversions, and the scale and zero point of the second.
STEPS = {
    "conv": (lambda x: ops.conv(x, FILTERS), 0.05, 128),
    "conv and relu": (lambda x: ops.relu(ops.conv(x, FILTERS)), 0.03, 0),
    "padded conv": (lambda x: ops.conv(ops.pad(x, pad_width=BORDER), FILTERS), 0.05, 128),
    "transposed conv": (lambda x: ops.conv_transpose(x, FILTERS), 0.05, 128),
    "gemm": (lambda x: ops.dense(ops.reshape(x, shape=(512, 16)), MATRIX), 0.05, 128),
    "matmul and bias": (lambda x: ops.dense(x, MATRIX) + BIAS, 0.05, 128),
    "two activations": (lambda x: ops.matmul(x, x), 0.13, 128),
    "softmax": (lambda x: ops.softmax(x, axis=3), 0.002, 0),
    "softmax, fine": (lambda x: ops.softmax(x, axis=3), 0.0003, 30),
    "sigmoid": (ops.sigmoid, 0.004, 3),
    "another scale": (lambda x: x, 0.31, 30),
    "another scale, moved": (lambda x: ops.transpose(x, axes=(0, 2, 1, 3)), 0.31, 30),
    "another scale, clamped": (ops.relu, 0.31, 0),
    "another scale, pooled": (lambda x: ops.max_pool(x, window=(2, 2)), 0.31, 30),
    "padded maximum": (
        lambda x: ops.max_pool(ops.pad(x, pad_width=BORDER), window=(2, 2)),
        0.0317,
        120,
    ),
}


def rounded(x, scale, zero_point):
    codes = qnn.quantize(x, const(scale, "float32"), const(zero_point, "uint8"))
    return qnn.dequantize(codes, const(scale, "float32"), zero_point=zero_point)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_between_two_conversions_is_computed_as_written(name, tmp_path):
    step, *qparams = STEPS[name]
    x = relayq.var("x", shape=(2, 16, 16, 16))
    mod = relayq.IRModule.from_expr(rounded(step(rounded(x, 0.0317, 120)), *qparams))
    relayq.export.to_onnx(mod, tmp_path / "model.onnx")
    assert qdq.agreement(mod, tmp_path / "model.onnx", FEEDS) >= 55


def test_an_output_that_is_rounded_later_stays_exact(tmp_path):
    text = """g (float[2, 16, 16, 16] x) => (float[] features, float[] y) {
        curved = Tanh(x)
        features = MaxPool <kernel_shape = [2, 2]> (curved)
        turned = Transpose <perm = [0, 1, 3, 2]> (features)
        y = Conv(turned, filters)
    }"""
    imported = relayq.frontend.from_onnx(parse_onnx(text, filters=FILTERS.value))
    qmod = relayq.quantize(*imported, FEEDS, calibrate_mode="max")
    relayq.export.to_onnx(qmod, tmp_path / "model.onnx")
    assert qdq.agreement(qmod, tmp_path / "model.onnx", FEEDS) >= 55


def test_integer_layers_get_no_fence(tmp_path):
    imported = relayq.frontend.from_onnx(qdq.residual_network())
    qmod = relayq.quantize(*imported, qdq.samples(2, 3, 12, 12), calibrate_mode="max")
    relayq.export.to_onnx(qmod, tmp_path / "model.onnx")
    assert "Sum" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
