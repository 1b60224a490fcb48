"""The translations in `verified.py` that PyTorch's own samples do not reach."""

import importlib

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support.torch_models import function, nn, torch

F, aten, prims = nn.functional, torch.ops.aten, torch.ops.prims
importlib.import_module("torch.ao.quantization.fx._decomposed")

SCALES, ZEROS = torch.tensor([0.01, 0.02, 0.03, 0.04]), torch.tensor([0, 3, 5, 9]).int()
UNARY = "acos asin asinh atan atanh ceil cos cosh erf exp floor log round sin sinh sqrt tan tanh"
BINARY = "add eq ge gt le lt mul ne pow sub"


def on_integers(x):
    n = (x * 200).long() - 100
    shifts = n.abs() % 8
    with_numbers = n << 2, n >> 2, n & 5, n | 5, n ^ 5, n.fmod(7), 1000 % (shifts - 9), n >= 3
    names = "and", "or", "xor", "left_shift", "right_shift"
    bitwise = [getattr(torch, f"bitwise_{name}") for name in names]
    return *with_numbers, [(op(-77, shifts), op(n, 3)) for op in bitwise], prims.remainder(n, 7)


def quantized(x):
    steps, qparams = torch.ops.quantized_decomposed, (SCALES, ZEROS, 1, 0, 31, torch.uint8)
    return (
        steps.dequantize_per_channel(steps.quantize_per_channel(x, *qparams), *qparams),
        torch.fake_quantize_per_tensor_affine(x, 0.005, 3, 0, 127),
        torch.fake_quantize_per_tensor_affine(x, SCALES[0], ZEROS[1], -128, 127),
        torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, 0, 255),
    )


def resized(x):
    return (
        aten.upsample_nearest1d(x[0], [12], 2.0),
        aten.upsample_nearest2d(x, [12, 24], 2.0, 4.0),
        aten.upsample_nearest3d(x[None], [8, 12, 12], 2.0, 2.0, 2.0),
        [F.interpolate(y, scale_factor=2) for y in (x[0], x, x[None])],
        aten.upsample_linear1d(x[0], [9], False),
        aten.upsample_bilinear2d(x, [9, 4], True),
        aten.upsample_bilinear2d(x, [9, 10], False, scales_h=1.6, scales_w=1.7),
        aten.upsample_bicubic2d(x, [9, 4], False),
        aten.upsample_trilinear3d(x[None], [3, 9, 4], False),
        F.interpolate(x, (4, 9), mode="bicubic", antialias=True),
    )


def padded(x):
    return [
        getattr(aten, f"{kind}_pad{rank}d")(y, [2, 1] * rank)
        for kind in ("reflection", "replication")
        for rank, y in enumerate((x[0], x, x[None]), 1)
    ]


def decomposed(x):
    """As in a program that was saved after `run_decompositions`."""
    bags = x[0, 0], torch.tensor([0, 2, 2, 5]), torch.tensor([0, 1])
    return (
        aten._prelu_kernel(x - 0.5, SCALES.reshape(1, 4, 1, 1)),
        aten._embedding_bag(*bags, False, 1)[0],
        aten.grid_sampler_2d(x, x[..., :2] * 2 - 1, 0, 1, False),
        aten.fill(x, x[0, 0, 0, 0]),
        aten.native_dropout(x, 0.5, False)[0],
        F.fold(x.reshape(2, 24, 6), (3, 4), 2),
        x.clamp_max(0.5),
        x.scatter(-1, x.argmax(-1, keepdim=True), 2.0),
        x * aten._local_scalar_dense(x.max()),
        x * torch.tensor([2.0]),
        [getattr(prims, name)(x) for name in UNARY.split()],
        [getattr(prims, name)(x, x.flip(-1)) for name in BINARY.split()],
        prims.acosh(x + 1),
        prims.reshape(x, [6, 48]),
    )


def on_complex(x):
    z = torch.complex(x, x.flip(0))
    w = z.flip(-1)
    results = (
        *(z + w, z - w, z * w, z / w, -z, z.reciprocal(), z.conj().resolve_conj(), z.clone()),
        *(torch.cat([z, w], -1), torch.stack([z, w], -1), z[..., 1:4], z[:1].squeeze(-4)),
        *(z.permute(0, -1, 1, 2), z.transpose(-1, 1), z.view(8, -1).t(), z.roll(2, -1)),
        aten._unsafe_view(z + w, [-1]),
        *(z.sum(), z.sum(-1), z.mean(), z.mean(-2)),
        *(torch.fft.fft2(z), torch.fft.ifft(z, dim=0), torch.fft.rfft(x, norm="ortho")),
    )
    return [torch.view_as_real(y) for y in results], z.abs(), torch.fft.irfft2(z)


@pytest.mark.parametrize("body", [on_integers, quantized, resized, padded, decomposed, on_complex])
def test_translations_give_pytorchs_results(body):
    x = torch.rand(2, 4, 6, 6)
    imported = from_pytorch(function(body), x, dynamic_shapes={})
    expected = torch.utils._pytree.tree_leaves(body(x))
    results = relayq.build(*imported, target="reference").run({"x": x})
    for (name, ours), theirs in zip(results.items(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-4, 1e-4, err_msg=name, strict=True)
