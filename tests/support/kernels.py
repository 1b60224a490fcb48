"""Checks of compiled code against the reference interpreter."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import Function, Op, TensorType, const, free_vars, variable
from relayq.kernels.cpu.isa import INSTRUCTION_SETS
from relayq.ops import int4, qnn
from relayq.runtime.features import host_features
from support.guards import guard_pages

TARGETS = [f"cpu:{isa.name}" for isa in INSTRUCTION_SETS if isa.required <= host_features()]
# The best and the portable path are quick tests. Those between them run with the slow ones.
on_every_target = pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in TARGETS[1:-1])) for name in TARGETS],
)

# A product over some axes, as an operator that only the interpreter runs.
uncompiled = Op("test.slow", ops.reduce_prod.infer, ops.reduce_prod.evaluate)


def var(name, shape, dtype="float32"):
    return variable(name, TensorType(shape, dtype))


def draw(rng, shape, dtype="float32"):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def weights_for(rng, shape, dtype):
    return const(draw(rng, shape, "int8" if "int" in dtype else dtype))


def rescaled(rng, sums, channel_shape, **attrs):
    """A requantize whose results spread over the codes, for sums of random bytes."""
    factor, shift = (const(rng.integers(*r, channel_shape), "int32") for r in ((40, 90), (15, 18)))
    bias = const(rng.integers(-9000, 9000, channel_shape), "int32")
    attrs = {"zero_points": [0], "out_zero_point": 120, "out_scale": 1.0, **attrs}
    return qnn.requantize(sums + bias, factor, shift, **attrs)


def module_of(outputs):
    return relayq.IRModule.from_expr(Function(free_vars(outputs), outputs))


def check(outputs, rng, target, feed=None, tolerance=2e-5):
    """Integers must be equal. Floats must agree to `tolerance` of the largest finite result.

    Every buffer lies against a guard page, so a kernel that leaves one ends the test run.
    """
    mod = module_of(outputs)
    given = feed or {}
    feed = {
        p.name: given[p.name] if p.name in given else draw(rng, p.shape, p.dtype)
        for p in mod.main.params
    }
    expected = relayq.build(mod, target="reference").run(feed)
    for threads in (1, 3):
        with guard_pages():
            model = relayq.build(mod, target=target, threads=threads)
        actual = model.run(feed)
        for name, want in expected.items():
            got = actual[name]
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind == "f":
                largest = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * float(largest))
            else:
                np.testing.assert_array_equal(got, want)
    steps = kernels_of(model, feed)
    assert "interpreter" not in steps
    return steps


def kernels_of(model, feed):
    return [step.kernel for step in model.profile(feed, repeats=1).steps]


def int4_weights(rng, shape, group_size, extreme=False):
    """Random packed weights. `extreme` ones are all -8, in groups of the largest multipliers."""
    count = -(-int(np.prod(shape[1:])) // group_size)
    multipliers = rng.choice(
        [-15, 15] if extreme else [*range(-15, 0), *range(1, 16)], (shape[0], count)
    )
    groups = int4.Groups(multipliers.astype(np.int8), group_size)
    weights = rng.integers(-8, -7 if extreme else 8, shape, np.int8)
    return int4.packed(weights * groups.spread(shape), groups)
