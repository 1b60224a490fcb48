"""Bundles whose sizes each call gives."""

import itertools
import json

import numpy as np
import pytest
from backend.test_sizes import GRAPHS

import relayq
from relayq import ops
from relayq.backend.targets import instruction_set
from relayq.export.bundle import to_bundle
from relayq.export.bundle.planning import plan
from relayq.export.bundle.sizes import choose_sizes
from relayq.ir import const, symbol
from relayq.runtime.expressions import Values, evaluate
from support.bundles import (
    STRICT,
    Built,
    Loaded,
    RefusedError,
    assert_same_bytes,
    require_tools,
    run_c,
)
from support.files import quantized_digits, taking
from support.kernels import module_of, var
from support.project import run, run_python

N = symbol("n")
QUICK = ["broadcast", "conv with same padding", "pad", "reshape", "take", "a size from data"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in GRAPHS]
)
def test_random_sizes_give_the_bytes_of_the_model_or_its_refusal(name, tmp_path):
    mod = module_of(GRAPHS[name]())
    assert Loaded.up_to(9, mod, tmp_path).agrees_at_random_sizes(mod) >= 3


@pytest.fixture(scope="module")
def any_batch(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("any_batch")
    return Built(quantized_digits(), folder, max_shape=images.shape, threads=2)


@pytest.mark.parametrize("count", [0, 1, 7, 48])
def test_the_example_program_takes_sizes(any_batch, images, count):
    [name], some = any_batch.bundle.sizes, images[:count]
    options = ["-s", f"{name.lower()}={count}"] * (count < len(images))
    assert_same_bytes(any_batch([some], *options), [relayq.build(quantized_digits())(some)])


def test_the_example_program_explains_bad_sizes(any_batch, images):
    [name] = any_batch.bundle.sizes
    for option, code, text in (
        (f"{name}=49", 1, f"the size '{name}' must be from 0 to 48"),
        (f"{name}=-1", 1, f"the size '{name}' must be from 0 to 48"),
        (f"{name}=3", 1, f"expected {images[:3].nbytes} bytes"),
        (f"{name}=", 2, "up to 48"),
        ("other=3", 2, "up to 48"),
    ):
        result = any_batch.attempt([images], "-s", option)
        assert result.returncode == code
        assert text in result.stderr


def test_the_range_check_sees_only_the_samples_that_are_there(images, tmp_path):
    loaded = Loaded(quantized_digits(), tmp_path, max_shape=images.shape)
    [size], [x] = loaded.bundle.sizes, loaded.bundle.inputs
    far = np.concatenate([images[:4], 3 * images[:1]])
    with pytest.raises(RefusedError, match="far beyond"):
        loaded.run({x.name: far}, {size: 5})
    assert loaded.agrees(relayq.build(quantized_digits()), {x.name: far[:4]}, {size: 4})


def test_a_call_is_checked_at_its_own_sizes(tmp_path):
    x = var("x", (N,))
    pairs = ops.reshape(x + x, shape=(N // 2, 2)).replace(name="pairs")
    to_bundle(module_of(pairs), tmp_path, max_shape=(8,), embed_weights=True)
    source = """
        #include <stdio.h>
        #include "model.h"
        static void show(int64_t n, const float *x, float *y) {
            static char workspace[MODEL_WORKSPACE_SIZE + 1] __attribute__((aligned(64)));
            model_memory memory = {.workspace = workspace, .workspace_size = sizeof workspace};
            model_sizes sizes = {.n = n};
            model_shapes shapes;
            int status = model_run(&memory, n == 99 ? NULL : &sizes, x, y, n ? &shapes : NULL);
            printf("%s", model_status_text(status));
            if (!status && n) printf(" %d", (int)shapes.output_pairs[0]);
            puts(status >= MODEL_STATUS_BAD_SIZE ? "!" : "");
        }
        int main(void) {
            float x[MODEL_INPUT_X_ELEMENTS + MODEL_OUTPUT_PAIRS_ELEMENTS] = {0};
            show(MODEL_MAX_SIZE_N, x, x + 8);
            show(4, x, x + 4);
            show(6, x, x + 4);
            show(0, NULL, NULL);
            show(2, NULL, x);
            show(99, x, x + 8);
            show(3, x, x + 8);
            show(10, x, x + 8);
            show(INT64_MIN, x, x + 8);
            return 0;
        }"""
    assert run_c(tmp_path, source, "model.o").splitlines() == [
        "success 4",
        "success 2",
        "an output or the workspace overlaps other memory of the call",
        "success",
        *["a pointer is null"] * 2,
        "reshape at 'pairs' cannot take these sizes!",
        *["the size 'n' must be from 0 to 8!"] * 2,
    ]


def test_the_largest_tensor_need_not_come_with_the_largest_input(tmp_path):
    x = ops.exp(ops.broadcast_to(var("x", (1, 1)), shape=(N, 1000 - N)))
    outputs = [ops.softmax(ops.softmax(x, axis=0), axis=1), ops.reshape(x, shape=(x.tensor.size,))]
    mod = relayq.IRModule.from_expr(
        relayq.Function([var("n", (N,)), x.inputs[0].inputs[0]], outputs)
    )
    loaded = Loaded(mod, tmp_path, max_shape={"n": (1000,)})
    assert [y.shape for y in loaded.bundle.outputs] == [(1000, 1000), (500 * 500,)]
    model = relayq.build(mod)
    for n in 0, 1, 499, 500, 1000:
        feed = {"n": np.zeros(n, np.float32), "x": np.ones((1, 1), np.float32)}
        assert loaded.agrees(model, feed, {"n": n})


@pytest.mark.parametrize("name", ["attention", "conv with same padding", "winograd"])
def test_the_arena_is_the_largest_that_any_size_needs(name):
    function = module_of(GRAPHS[name]()).main
    names = sorted({n.name for x in function.params for n in x.shape if not isinstance(n, int)})
    bounds = dict.fromkeys(names, round(3000 ** (1 / len(names))))
    routine = plan(function, choose_sizes(function, None, bounds), instruction_set("cpu"), 3).run
    needs = []
    for point in itertools.product(*(range(most + 1) for most in bounds.values())):
        values = Values(dict(zip(names, point, strict=True)))
        guards = (each for each in routine.program.body if hasattr(each, "holds"))
        if all(evaluate(guard.holds, values) for guard in guards):
            needs.append(evaluate(routine.program.arena_bytes, values))
    assert max(needs) <= routine.arenas[0] <= 1.01 * max(needs)


def test_a_large_frame_is_in_the_workspace(tmp_path):
    x = var("x", (N,))
    mod = module_of([ops.pad(x, pad_width=[[k, 0]], pad_value=k) for k in range(1, 130)])
    loaded = Loaded(mod, tmp_path, max_shape=(9,))
    assert loaded.bundle.workspace_size > 4096
    assert loaded.agrees_at_random_sizes(mod, trials=6) == 6


@pytest.mark.parametrize(
    ("options", "sizes", "shape"),
    [
        ({"max_shape": {"b": (4, 5)}}, {"n": 4, "m": 5}, (4, 5)),
        ({"max_shape": {"b": (1, 5)}}, {"m": 5}, (1, 5)),
        ({"max_shape": {"b": (4, 5)}, "shape": {"a": (2, 3)}}, {"m": 5}, (2, 5)),
        ({"max_shape": {"m": 5}, "shape": {"n": 2}}, {"m": 5}, (2, 5)),
    ],
)
def test_fixed_and_bounded_sizes_mix(options, sizes, shape, tmp_path):
    bundle = to_bundle(taking(a=("n", 3), b=("n", "m")), tmp_path, **options)
    assert (bundle.sizes, bundle.inputs[1].shape) == (sizes, shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_shape": {"a": (2, 3)}}, r"no value: m \(axis 1 of 'b'\); .* --max-shape"),
        ({"max_shape": {"a": (2, 4)}}, r"max_shape gives \(2, 4\) for the input 'a'"),
        ({"max_shape": {"b": (2, 4), "n": 3}}, "both 2 and 3 for the size 'n'"),
        ({"max_shape": {"b": (2, 4)}, "shape": {"n": 3}}, "over max_shape's"),
        ({"max_shape": {"n": -1}}, "one whole number"),
        ({"max_shape": {"n": (2, 2)}}, "one whole number"),
        ({"max_shape": {"k": 2}}, "no input 'k'"),
        ({"max_shape": {"b": (2, 2**70)}}, "the limit is"),
        ({"max_shape": {"b": (2**39, 2**39)}}, "more memory than any machine has"),
    ],
)
def test_bad_bounds_are_explained(options, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        to_bundle(taking(a=("n", 3), b=("n", "m")), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_bounds_within_which_nothing_runs_are_refused(tmp_path):
    y = ops.conv(var("x", (1, 1, N)), const(np.ones((1, 1, 9), np.float32))).replace(name="wide")
    with pytest.raises(relayq.Error, match="wide"):
        to_bundle(module_of(y), tmp_path, max_shape=(1, 1, 5))


def test_any_name_of_a_size_is_a_member_in_c_and_cpp(tmp_path):
    require_tools("cc", "c++")
    names = ["int", "class", "linux", "3", "Batch", "batch", "a/b", "数", "size_int"]
    bundle = to_bundle(taking(x=tuple(names)), tmp_path, max_shape=(2,) * len(names))
    assert list(bundle.sizes) == names
    for compiler, language in ("cc", "-xc"), ("c++", "-xc++"):
        run(compiler, language, *STRICT, "-c", "model.h", "-o", "header.o", cwd=tmp_path)


@pytest.mark.slow
def test_the_command_takes_bounds(tmp_path):
    relayq.save(taking(a=("n", 3), b=("n", "m")), tmp_path / "m.rq")
    words = ["-m", "relayq", "bundle", tmp_path / "m.rq", "-o", tmp_path]
    facts = json.loads(run_python(*words, "--shape", "a=2,3", "--max-shape", "m=7", "--json"))
    assert (facts["sizes"], facts["inputs"][1]["shape"]) == ({"m": 7}, [2, 7])
    assert "b: up to float32[4, 7]" in run_python(*words, "--max-shape", "b=4,7")
