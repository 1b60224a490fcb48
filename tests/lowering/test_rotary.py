"""Rotary embeddings as one kernel."""

import numpy as np
import pytest

from relayq import ops
from relayq.passes.lowering import FuseRotary
from support.kernels import check, module_of, var


def rotary(x, source=None, starts=(8, 0)):
    source = x if source is None else source
    second, first = (
        ops.strided_slice(source, begin=(0, 0, 0, n), shape=(*x.shape[:-1], 8), steps=(1,) * 4)
        for n in starts
    )
    cos, sin = (var(name, (1, 1, 5, 16)) for name in ("cos", "sin"))
    return x * cos + ops.concatenate(-second, first, axis=3) * sin


def test_it_is_one_step_after_the_signs_that_all_layers_share():
    heads = ops.transpose(var("x", (2, 5, 3, 16)), axes=(0, 2, 1, 3))
    assert check(rotary(heads), np.random.default_rng(0), "cpu") == ["elementwise float32"] * 2


@pytest.mark.parametrize("change", [{"starts": (0, 8)}, {"source": var("y", (2, 3, 5, 16))}])
def test_other_halves_are_left_alone(change):
    mod = module_of(rotary(var("x", (2, 3, 5, 16)), **change))
    assert FuseRotary()(mod).main is mod.main
