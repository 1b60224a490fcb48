"""Weights small enough for 16-bit sums, where the outputs hardly notice."""

import numpy as np
import pytest

import relayq
from relayq import nn
from relayq.kernels.cpu.avx2_leftovers import Leftovers, best_chain
from relayq.kernels.cpu.isa import Avx2
from relayq.kernels.cpu.packing import pack_panels
from relayq.ops import qnn
from relayq.passes.quantization.methods.headroom import WORDS, with_headroom
from relayq.passes.quantization.recipe import choices_of
from relayq.passes.quantization.scales import round_weights
from relayq.runtime.views import ConstantPool

RNG = np.random.default_rng(0)


def layer_and_data(outlier):
    """With one large column, rounding the inputs makes nearly all the noise."""
    weight = RNG.standard_normal((128, 128)).astype(np.float32)
    weight[:, 0] /= outlier
    mod = relayq.IRModule.from_expr(
        nn.dense(relayq.var("x", shape=(64, 128)), relayq.const(weight))
    )
    data = RNG.uniform(-1, 1, (24, 64, 128)).astype(np.float32)
    data[..., 0] *= outlier
    return mod, list(data)


def has_headroom(qmod):
    return [bool(choice.methods & WORDS.keys()) for choice in choices_of(qmod).values()] == [True]


@pytest.mark.parametrize("window", [(), (3, 3)])
def test_avx2_chains_such_weights_and_has_nothing_left_over(window):
    weight = RNG.standard_normal((32, 64, *window)).astype(np.float32)
    scale = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True) / 127
    extras = []
    for each in (scale, with_headroom(scale, weight, 2)):
        codes = np.moveaxis(round_weights(weight, each, 127), 1, -1).reshape(1, 32, -1, 64)
        panels = pack_panels(codes, 2, Avx2(()), 0)
        extras.append(Leftovers.split(panels, 2, 64, Avx2.lanes, ConstantPool(0))[1].panel_extras)
    assert best_chain(panels, 64) == 2
    assert extras[0] > 0 == extras[1]


def test_it_is_kept_where_the_inputs_make_the_noise():
    mod, data = layer_and_data(outlier=8)
    options = {"smooth": False, "equalize": False}
    roomy, plain = (relayq.quantize(mod, None, data, headroom=x, **options) for x in (True, False))
    assert has_headroom(roomy) and not has_headroom(plain)
    (small,), (large,) = (
        [x.inputs[1].value.std() for x in q.main.nodes if x.op is qnn.dense] for q in (roomy, plain)
    )
    assert small < 0.8 * large
    (after,), (before,) = (relayq.accuracy(q).values() for q in (roomy, plain))
    assert after > before - 0.6


def test_it_is_dropped_where_the_weights_make_the_noise():
    mod, data = layer_and_data(outlier=1)
    assert not has_headroom(relayq.quantize(mod, None, data, headroom=True))
