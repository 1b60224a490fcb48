"""The kernels for Cortex-M under QEMU, against the interpreter, on odd shapes."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.ops import indexing, qnn
from support.bundles import Built, assert_same_bytes, in_order
from support.kernels import draw, module_of, rescaled, var

CORES = ["cortex-m0plus", "cortex-m4", "cortex-m55"]  # one for each way to multiply


def run_both(outputs, rng, folder, target):
    mod = module_of(outputs)
    feed = {p.label: draw(rng, p.shape, p.dtype) for p in mod.main.params}
    expected = relayq.build(mod, target="reference").run(feed).values()
    return Built(mod, folder, target=target)(in_order(mod, feed)), expected


def codes(rng, *shape, dtype="uint8"):
    return var(f"x{rng.integers(2**32)}", shape, dtype)


def random_conv(rng, x):
    channels, taps = x.shape[1], rng.integers(1, 4, x.rank - 2).tolist()
    groups = int(rng.choice([1, 1, channels, 2 - channels % 2]))
    columns = groups * int(rng.choice([1, 1, 2] if groups > 2 else [1, 3, 4, 9, 16]))
    weights = const(draw(rng, (columns, channels // groups, *taps), "int8"))
    gaps = rng.choice([1, 1, 2], len(taps)).tolist()
    least = (
        max((n - 1) * g + 1 - size, 0) for n, g, size in zip(taps, gaps, x.shape[2:], strict=True)
    )
    window = {
        "strides": rng.integers(1, 3, len(taps)).tolist(),
        "dilation": gaps,
        "padding": [(int(rng.integers(3)), n + int(rng.integers(2))) for n in least],
    }
    sums = qnn.conv(x, weights, groups=groups, zero_point=int(rng.integers(256)), **window)
    return rescaled(rng, sums, (columns, *[1] * len(taps)))


@pytest.mark.parametrize("target", CORES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_chains_of_convolutions_that_overwrite_their_inputs(target, seed, tmp_path):
    rng, outputs = np.random.default_rng([seed, CORES.index(target)]), []
    for shape in (1, 3, 9, 7), (2, 16, 5, 6), (1, 6, 21):
        x = codes(rng, *shape)
        for _ in range(4):
            x = random_conv(rng, x)
        outputs.append(x)
    assert_same_bytes(*run_both(outputs, rng, tmp_path, target))


@pytest.mark.parametrize("target", CORES)
def test_dense_layers_pools_and_moves(target, tmp_path):
    rng, outputs = np.random.default_rng(0), []
    for rows, depth, columns, dtype in (1, 67, 9, "uint8"), (5, 32, 7, "uint8"), (3, 5, 4, "int16"):
        x, weights = codes(rng, rows, depth, dtype=dtype), draw(rng, (columns, depth), "int8")
        outputs.append(qnn.dense(x, const(weights), zero_point=7 * (dtype == "uint8")))
    x, window = (
        random_conv(rng, codes(rng, 1, 4, 9, 9)),
        {"window": (2, 3), "padding": [(1, 0), (1, 1)]},
    )
    outputs += [ops.max_pool(x, **window), qnn.avg_pool(x, zero_point=9, **window)]
    outputs += [qnn.mean(x, axes=(2, 3), zero_point=200), indexing.argmax(x, axis=2)]
    outputs.append(ops.pad(ops.concatenate(x, x, axis=1), pad_width=[(1, 0)] * 4, pad_value=3))
    outputs.append(
        qnn.lookup(ops.transpose(x, axes=(3, 1, 0, 2)), const(draw(rng, (256,), "uint8")))
    )
    outputs.append(ops.take(x, const([0, -1, 0], "int64"), axis=3))
    assert_same_bytes(*run_both(outputs, rng, tmp_path, target))


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m7"])
def test_floats_need_no_maths_library(target, tmp_path):
    rng = np.random.default_rng(0)
    x = ops.conv(var("x", (1, 3, 5, 4)), const(draw(rng, (5, 3, 2, 2))), padding=[(1, 1)] * 2)
    rows = ops.layer_norm(ops.dense(ops.sigmoid(x), const(draw(rng, (6, 5)))), epsilon=1e-5)
    outputs = [ops.softmax(ops.matmul(rows, ops.transpose(rows, axes=(0, 1, 3, 2))), axis=3)]
    outputs += [ops.avg_pool(ops.tanh(x), window=(2, 2)), ops.floor(y := var("y", (9,)))]
    outputs.append(ops.sqrt(y * const([0, 1e-38, 1e30] * 3, "float32")))
    for ours, theirs in zip(*run_both(outputs, rng, tmp_path, target), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2e-5)
