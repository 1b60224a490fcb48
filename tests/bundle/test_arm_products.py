"""Each of Arm's ways to multiply bytes, under QEMU, on the least processor that has it."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.ops import qnn
from support.bundles import Built, assert_same_bytes, in_order, on_x86
from support.kernels import draw, int4_weights, module_of, var
from support.project import run

pytestmark = [pytest.mark.slow, on_x86]  # on Arm itself, `tests/kernels` covers them


def layers(rng):
    def layer(op, shape, weight_shape, zero_point, dtype="uint8", **attrs):
        x, weights = var(f"x{rng.integers(2**32)}", shape, dtype), draw(rng, weight_shape, "int8")
        return qnn.FORMS[op](x, const(weights), zero_point=zero_point, **attrs)

    padded = {"padding": [[1, 1], [1, 1]]}
    yield layer(ops.dense, (13, 72), (45, 72), 3)
    yield layer(ops.dense, (7, 23), (3, 23), 200)  # an odd word, and spare bytes
    yield layer(ops.dense, (7, 18), (4, 18), 0, "int16")
    for zero_point in (0, 128):  # at one or the other, padding may be left out of the sums
        yield layer(ops.conv, (2, 16, 5, 9), (8, 8, 3, 3), zero_point, groups=2, **padded)
    yield layer(ops.conv, (1, 8, 4, 4), (4, 8, 2, 2), 77)  # a tile of five rows
    yield layer(ops.conv, (1, 4, 6, 3), (4, 1, 3, 3), 9, groups=4, **padded)
    yield layer(ops.dense, (1, 1, 400), (131, 400), 7)  # one row, over several panels
    for rows, columns, dtype in (1, 270, "uint8"), (7, 21, "uint8"), (3, 9, "int16"):
        x, weights = var(f"rows{rows}", (rows, 416), dtype), int4_weights(rng, (columns, 416), 32)
        yield qnn.dense(x, weights, zero_point=5 * (dtype == "uint8"))
    yield layer(ops.conv_transpose, (1, 8, 3, 3), (4, 8, 1, 2), 5, strides=[2, 1])


@pytest.mark.parametrize(
    ("target", "cpu", "instruction"),
    [("cpu:neon", "cortex-a72", "smlsl2"), ("cpu:neon-i8mm", "max", "usmmla")],
)
def test_the_sums_are_exact(target, cpu, instruction, tmp_path):
    rng = np.random.default_rng(0)
    # The four extreme codes of a word meet the four extreme weights in every way.
    is_high = np.unpackbits(np.arange(16, dtype=np.uint8)[:, None], axis=1)[:, 4:] > 0
    is_high = np.tile(is_high, 18)
    weights = const(np.where(is_high, 127, -128), "int8")
    extremes = qnn.dense(var("extremes", is_high.shape, "uint8"), weights, zero_point=0)
    mod = module_of([extremes, *layers(rng)])
    feed = {p.label: draw(rng, p.shape, p.dtype) for p in mod.main.params}
    feed["extremes"] = is_high * np.uint8(255)
    built = Built(mod, tmp_path, target=target, threads=2)
    actual = built(in_order(mod, feed), under=["qemu-aarch64", "-cpu", cpu])
    assert_same_bytes(actual, relayq.build(mod, target="reference").run(feed).values())
    assert f"\t{instruction}\t" in run("aarch64-linux-gnu-objdump", "-d", built.program)
