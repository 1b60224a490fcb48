"""Calls that onnxscript translates wrongly, and the checks that stop others of their kind."""

import importlib
import itertools
import math

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support.torch_models import function, nn, torch

F, INF = nn.functional, math.inf
operators = pytest.importorskip("relayq.frontend.pytorch.operators")
importlib.import_module("torch.ao.quantization.fx._decomposed")

LEFT_PADDED = torch.ones(7, 7, dtype=torch.bool).tril() & (torch.arange(7) >= 2)
INDEX = torch.tensor([[0, 0, 1, 1, 1]])
EXTREMES = torch.tensor([-INF, -120, -1, -1e-8, -0.0, 0, 1e-8, 1, 120, INF, math.nan])


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def quantized(x):
    steps, qparams = torch.ops.quantized_decomposed, (0.01, 3, 0, 127, torch.uint8)
    return steps.dequantize_per_tensor(steps.quantize_per_tensor(x, *qparams), *qparams)


def assigned(x):
    y = x.clone()
    y[:, 1] = x[0, 0, 0]
    return y


def rotated(x):
    pairs = torch.view_as_complex(x[..., :8].contiguous().reshape(2, 4, 7, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(7, 4), x[0, 0, :, :4]))


CALLS = {
    "attention with a row that sees no key": lambda x: attend(x, attn_mask=LEFT_PADDED),
    "attention with a row of -inf": lambda x: attend(x, attn_mask=LEFT_PADDED.float().log()),
    "attention with a negative scale": lambda x: attend(x, scale=-0.3),
    "causal attention with no heads": lambda x: attend(x[0], is_causal=True),
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], enable_gqa=True
    ),
    "divisor_override": lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2),
    "scatter mean": lambda x: x[0, 0, :1, :3].scatter_reduce(
        1, INDEX, x[1, 0], "mean", include_self=False
    ),
    "scatter amax of -inf": lambda x: x[0, 0, :1, :3].scatter_reduce(
        1, INDEX, x[1, 0] - INF, "amax", include_self=False
    ),
    "quantize with bounds": quantized,
    "label_smoothing": lambda x: F.cross_entropy(x[0, 0, :5], INDEX[0], label_smoothing=0.5),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "conv3d with no bias": lambda x: F.conv3d(x[None], x[None, :, :2, :2, :2].abs()),
    "elu with input_scale": lambda x: torch.ops.aten.elu(x, 1.0, 2.0, 3.0),
    "beta=0 beside NaN": lambda x: torch.baddbmm(x[0, :, :, :7] * math.nan, x[0], x[1].mT, beta=0),
    "an assignment that broadcasts": assigned,
    "narrow up to the end": lambda x: x.narrow(-1, -3, 3),
    "as_strided of a transpose": lambda x: x.mT.as_strided((3, 4), (9, 2), 1),
    "as_strided of a slice": lambda x: x[1].as_strided((3, 4), (9, 2), 260),
    "diagonal among infinities": lambda x: (x[0, 0] / torch.eye(7, 9)).diagonal(),
    "cat with an empty cache": lambda x: torch.cat([torch.zeros(0), x, x], -2),
    "argmax of all, kept": lambda x: x.argmax(keepdim=True),
    "norm of all, kept": lambda x: torch.linalg.vector_norm(x, keepdim=True),
    "any of nothing": lambda x: x[:, :0].any(1),
    "large integers": lambda x: torch.stack([
        torch.div((x * 1e12).long() + 1, 7, rounding_mode=mode) for mode in ("floor", "trunc")
    ]),
    "remainder of a large number": lambda x: (x * 2**30) % 7.0,
    "floor of an exact quotient": lambda x: x.round() // 0.1,
    "hamming_window": lambda x: x * torch.hamming_window(9) * torch.hann_window(9, periodic=False),
    "logcumsumexp": lambda x: (x * 100).logcumsumexp(-1),
    "logaddexp": lambda x: torch.logaddexp(x * 100, x.mT.reshape(x.shape) * 100),
    "embedding bags": lambda x: torch.stack([
        F.embedding_bag(INDEX[0] * 2, x[0, 0], torch.tensor([0, 2, 2]), mode=mode, padding_idx=pad)
        for mode in ("sum", "mean", "max") for pad in (None, 0)
    ]),
    "rotary embedding": rotated,
    "phase of a spectrum": lambda x: torch.complex(x, torch.zeros_like(x)).angle(),
}  # fmt: skip
ON_EXTREMES = {
    "logsigmoid": F.logsigmoid,
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "signbit": torch.signbit,
    "atan2": lambda x: torch.atan2(x, x[:, None]),
    "xlogy": lambda x: torch.xlogy(x, x[:, None]),
    "logit": lambda x: torch.logit(x, 1e-3),
}


def results(calls, example, *others, **options):
    """Ours and PyTorch's, for each call and input. One trace holds all the calls."""
    module = function(lambda x: {name: call(x) for name, call in calls.items()})
    model = relayq.build(*from_pytorch(module, example, **options), target="reference")
    return [(model.run({"x": x}), module(x)) for x in (example, *others)]


def assert_same(ours, theirs, name, rtol=1e-4, atol=1e-5):
    expected = theirs[name].numpy()
    assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(ours[name], expected, rtol, atol, err_msg=name)
    else:
        np.testing.assert_array_equal(ours[name], expected, name)


@pytest.fixture(scope="module")
def on_noise():
    x = torch.randn(2, 4, 7, 9, generator=torch.Generator().manual_seed(0))
    return results(CALLS, x, dynamic_shapes={})[0]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_pytorchs_result(on_noise, name):
    assert_same(*on_noise, name)


def test_very_small_and_very_large_numbers_keep_their_digits():
    [(ours, theirs)] = results(ON_EXTREMES, EXTREMES, dynamic_shapes={})
    for name in ON_EXTREMES:
        assert_same(ours, theirs, name, atol=1e-30)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate_reads_pytorchs_pixels_at_any_size(mode):
    targets = [{"scale_factor": 0.6}, {"scale_factor": (1.1, 2.0)}, {"size": (46, 5)}]
    options = [{}]
    if mode.startswith("bi"):
        options += [{"antialias": True}, {"align_corners": True}]
    calls = {
        str(given): lambda x, given=given: F.interpolate(x, mode=mode, **given)
        for given in (a | b for a, b in itertools.product(targets, options))
    }
    inputs = [torch.randn(1, 2, *sizes) for sizes in [(14, 9), (7, 12), (23, 70)]]
    for ours, theirs in results(calls, *inputs, dynamic_shapes=({2: "h", 3: "w"},)):
        for name in calls:
            assert_same(ours, theirs, name, atol=1e-4)


def test_arithmetic_on_sizes_is_pythons():
    calls = {
        "ceiling": lambda x: x[: -(-x.shape[0] // 3)],
        "scaled": lambda x: x[: torch.sym_int(x.shape[0] * 0.29)],
        "quotient": lambda x: x * (x.shape[0] / 8) + x.shape[0] ** -0.5,
        "repeats": lambda x: x[:2].repeat_interleave(x.shape[0]),
    }
    inputs = map(torch.randn, (20, 100, 31))
    for ours, theirs in results(calls, *inputs, dynamic_shapes=({0: "n"},)):
        for name in calls:
            assert_same(ours, theirs, name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (torch.randn_like, r"random aten.randn_like.default \(1x\)"),
        (torch.fft.fft, "returns complex numbers"),
        (lambda x: torch.view_as_real(torch.fft.fft(x) + 1), "unsupported operators: .*add"),
        (lambda x: x[x[:, 0] > 0, torch.tensor([1])], "with a mask among other indices"),
        (lambda x: x[:, 1:].as_strided((2,), (1,)), "as_strided reads memory outside"),
        (torch.special.erfcx, "erfcx"),
    ],
)
def test_what_has_no_right_translation_is_refused(body, message):
    with pytest.raises(relayq.Error, match=message):
        from_pytorch(function(body), torch.randn(3, 4), dynamic_shapes={})


def test_as_strided_of_an_example_that_is_a_view_is_refused():
    with pytest.raises(relayq.Error, match="example of 'x' is a view"):
        from_pytorch(function(lambda x: x.as_strided((2,), (1,), 1)), torch.randn(5)[1:])


@pytest.fixture
def translate(monkeypatch):
    """Puts a translation in place of onnxscript's, as a new release might."""

    def replace(name, translation):
        registry = operators.registry()
        monkeypatch.setitem(registry.functions, name, list(registry.functions[name]))
        registry.register_op(operators.internals.operator_named(name), translation)

    return replace


def test_a_translation_is_not_used_with_an_argument_that_it_never_reads(translate):
    onnx = importlib.import_module("onnxscript").opset20
    translate("aten::leaky_relu", lambda self, negative_slope=0.01: onnx.LeakyRelu(self))
    translate("aten::topk", lambda self, k, dim=-1, largest=True: onnx.TopK(self, [k], axis=dim))
    x = torch.randn(3, 4)
    calls = {"leaky": lambda x: F.leaky_relu(x, 0.5), "top": lambda x: x.topk(2)[0]}
    [(ours, theirs)] = results(calls, x, dynamic_shapes={})
    for name in calls:
        assert_same(ours, theirs, name)
    with pytest.raises(relayq.Error, match=r"aten\.topk\.default with largest"):
        from_pytorch(function(lambda x: x.topk(2, largest=False)[0]), x, dynamic_shapes={})


def test_a_translation_that_gives_another_shape_is_refused(translate):
    onnx = importlib.import_module("onnxscript").opset20
    translate("aten::tanh", lambda self: onnx.Transpose(self))
    with pytest.raises(
        relayq.Error, match=r"aten\.tanh.*gives float32\[4, 3\], not float32\[3, 4\]"
    ):
        from_pytorch(function(lambda x: x.tanh().sum()), torch.randn(3, 4), dynamic_shapes={})
