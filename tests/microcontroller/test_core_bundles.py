"""What a bundle for a Cortex-M promises: its memory, its symbols, and what it refuses."""

import re

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend.overlap import lay_out, size_of
from relayq.export import to_bundle
from relayq.kernels.mcu.cores import CORES
from relayq.ops import indexing
from relayq.runtime.program import Buffer, Storage
from support.bundles import Built, assert_same_bytes, float_instructions
from support.files import digits_data, quantized_digits
from support.kernels import module_of, var
from support.onnx_models import normal, parse_onnx
from support.project import run

SHAPE = (1, 1, 8, 8)
DEEPEST = """
#include <stdint.h>
#include "model.h"
void board_print_number(uint64_t number);
static uint32_t workspace[MODEL_WORKSPACE_SIZE / 4];
static float image[64], logits[10];
int main(void)
{
    const model_memory memory = {.workspace = workspace, .workspace_size = sizeof workspace};
    const model_memory small = {.workspace = workspace, .workspace_size = sizeof workspace - 1};
    volatile uint32_t *top;
    int words = 1024;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= words; i++) top[-i] = 0xA5A5A5A5;
    if (model_run(&memory, image, logits)) return 1;
    while (top[-words] == 0xA5A5A5A5) words--;
    board_print_number(4 * words);
    return model_run(&small, image, logits) != MODEL_STATUS_SMALL_WORKSPACE
        || model_run(&memory, image, image) != MODEL_STATUS_OVERLAP
        || model_run(&memory, NULL, logits) != MODEL_STATUS_NULL_POINTER;
}
"""
STREAM = """
#include "model.h"
void board_print_number(uint64_t number);
static uint32_t workspace[MODEL_WORKSPACE_SIZE / 4], state[MODEL_STATE_SIZE / 4];
int main(void)
{
    const model_memory memory = {.workspace = workspace, .workspace_size = sizeof workspace};
    const int32_t x[] = {0, 2, 1};
    int32_t y[3], total[3];
    int64_t shape[1];
    if (model_step(&memory, state, x, y) != MODEL_STATUS_WRONG_STATE || model_reset_state(state)
        || model_step(&memory, state, x, y)
        || model_step(&memory, state, x + 1, y) != MODEL_STATUS_BAD_VALUE
        || model_step(&memory, state, x + 2, y)
        || model_read_state(state, MODEL_INPUT_TOTAL_INDEX, total, shape))
        return 1;
    board_print_number(y[2]);
    return total[2] != 12 || shape[0] != 3;
}
"""


def digits():
    return quantized_digits(target="cortex-m4")


@pytest.mark.parametrize("target", CORES)
def test_every_core_gives_the_interpreters_bytes_within_its_stack(target, tmp_path):
    image, built = (
        digits_data()["images"][:1],
        Built(digits(), tmp_path, shape=SHAPE, target=target),
    )
    assert_same_bytes(built([image]), [relayq.build(digits(), target="reference")(image)])
    assert re.fullmatch(r"\d+ instructions\n", built.attempt([image]).stdout)
    needed = run("arm-none-eabi-nm", "-u", tmp_path / "model.o").split()[1::2]
    assert not [x for x in needed if not x.startswith("__aeabi_") and x not in ("memcpy", "memset")]
    (tmp_path / "main.c").write_text(DEEPEST)
    deepest = int(run("make", "-s", "-B", "run", cwd=tmp_path))
    assert built.bundle.stack_size - 128 <= deepest <= built.bundle.stack_size


@pytest.mark.parametrize("abi", ["soft", "softfp", "hard"])
def test_one_object_links_with_either_float_abi(abi, tmp_path):
    image, told = digits_data()["images"][:1], [f"FLOAT_ABI={abi}"]
    built = Built(digits(), tmp_path, told, shape=SHAPE, target="cortex-m4")
    assert_same_bytes(built([image]), [relayq.build(digits(), target="reference")(image)])


def test_a_model_that_is_quantized_for_a_core_has_no_float(tmp_path):
    text = """g (float[n, 3, 8, 8] x) => (float[n, 5] shares, float[n, 5] gates) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        b = HardSwish(a)
        c = Conv(b, w2)
        d = Add(c, b)
        e = GlobalAveragePool(d)
        f = Flatten(e)
        logits = MatMul(f, w3)
        shares = Softmax(logits)
        gates = Sigmoid(logits)
    }"""
    weights = {"w1": normal(8, 3, 3, 3) / 4, "w2": normal(8, 8, 1, 1) / 3, "w3": normal(8, 5)}
    mod, params = relayq.frontend.from_onnx(parse_onnx(text, 17, **weights))
    images = normal(64, 3, 8, 8)
    qmod = relayq.quantize(mod, params, [images], target="cortex-m0plus")
    ours, theirs = (relayq.build(*x, target="reference")(images) for x in ([qmod], [mod, params]))
    np.testing.assert_allclose(ours, theirs, atol=0.03)
    built = Built(qmod, tmp_path, shape=(1, 3, 8, 8), target="cortex-m0plus", integer_io=True)
    assert not float_instructions(built.bundle)
    (x,) = built.bundle.inputs
    codes = np.rint(images[:1] * (1 / np.float32(x.scales[0]))) + x.zero_point
    ends = zip(
        built([codes.clip(0, 255).astype(np.uint8)]), built.bundle.outputs, ours, strict=True
    )
    for output, tensor, whole in ends:
        np.testing.assert_allclose(output * tensor.scales[0], whole[:1], rtol=1e-6)
    assert float_instructions(to_bundle(qmod, tmp_path, shape=x.shape, target="cortex-m0plus"))


def test_a_model_that_does_not_fit_is_refused_and_nothing_is_written(tmp_path):
    told = {"shape": SHAPE, "target": "cortex-m4"}
    bundle = to_bundle(digits(), tmp_path / "a", **told)
    to_bundle(digits(), tmp_path / "a", ram=bundle.ram_size, flash=bundle.flash_size, **told)
    with pytest.raises(relayq.Error, match=f"needs {bundle.ram_size:,} bytes of RAM") as refusal:
        to_bundle(digits(), tmp_path / "b", ram=bundle.ram_size - 1, **told)
    assert any(f"peak at {x.name!r}" in str(refusal.value) for x in relayq.layers(digits()))
    with pytest.raises(relayq.Error, match=f"needs {bundle.flash_size:,} bytes of flash"):
        to_bundle(digits(), tmp_path / "b", flash=bundle.flash_size - 1, **told)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2}, "does not take threads"),
        ({"max_shape": SHAPE}, "does not take max_shape"),
        ({"system": "linux"}, "must be left out"),
        ({"ram": "64K"}, "positive number of bytes"),
        ({"target": "cortex-m0plus", "float_abi": "hard"}, "is 'soft', not 'hard'"),
        ({"target": "cpu", "float_abi": "soft"}, "for the Cortex-M targets"),
        ({"target": "cortex-m3"}, "did you mean"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        to_bundle(digits(), tmp_path, **{"shape": SHAPE, "target": "cortex-m4", **options})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: ops.power(x, x), "needs 'powf' from a maths library"),
        (lambda x: indexing.cumsum(x, axis=0), "no kernel for cumsum"),
    ],
)
def test_what_a_core_cannot_do_is_named(formula, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        to_bundle(module_of(formula(var("x", (3,)))), tmp_path, target="cortex-m4")


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_overlap_only_as_their_leads_allow(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(Storage.ARENA, int(n)) for n in rng.integers(1, 200, 12)]
    lives = {x: range(n, n + int(rng.choice([2, 2, 4]))) for n, x in enumerate(buffers)}
    pairs = [(a, b) for n, a in enumerate(buffers) for b in buffers[:n] if lives[a][0] in lives[b]]
    leads = {(a, b): int(rng.integers(50)) for a, b in pairs if lives[a][0] == lives[b][-1]}
    offsets, nbytes = lay_out(lives, leads)
    assert all(0 <= offsets[x] <= nbytes - size_of(x) for x in buffers)
    for result, source in pairs:
        ahead = offsets[source] - offsets[result]
        assert ahead >= min(leads.get((result, source), 999), size_of(result)) or (
            -ahead >= size_of(source)
        )


def test_a_stream_keeps_its_state_and_a_failed_step_leaves_it(tmp_path):
    x, total = var("x", (1,), "int32"), var("total", (3,), "int32")
    after = total + ops.take(relayq.const(np.int32([5, 7])), x, axis=0)
    mod = relayq.IRModule.from_expr(relayq.Function([x, total], [after + x, after], ["y", "after"]))
    Built(mod, tmp_path, target="cortex-m0plus", state={"after": "total"})
    (tmp_path / "main.c").write_text(STREAM)
    assert run("make", "-s", "-B", "run", cwd=tmp_path) == "13"
