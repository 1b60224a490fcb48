"""A model holds no more after many calls, or many shapes, than after a few."""

import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

import relayq
from support.service import images, small_network


def growth(warm_up, work):
    """The bytes, NumPy's included, that `work` leaves allocated."""
    tracemalloc.start()
    try:
        marks = []
        for action in (warm_up, work):
            action()
            gc.collect()
            marks.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return marks[1] - marks[0]


def calls(model, shapes):
    def call():
        for shape in shapes:
            model(np.zeros(shape, np.float32))

    return call


@pytest.mark.parametrize("count", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_over_many_inferences(count):
    model, shape = relayq.build(small_network(("n", 3, "h", "w")), threads=2), (1, 3, 24, 24)
    assert growth(calls(model, [shape] * 100), calls(model, [shape] * count)) < 4096


def test_over_a_thousand_shapes():
    model = relayq.build(small_network(("n", 3, "h", "w")), threads=2)
    shapes = [(n, 3, h, w) for n, h, w in itertools.product(range(1, 21), *[range(8, 16)] * 2)]
    np.random.default_rng(0).shuffle(shapes)
    first, others = shapes[:10], shapes[10:]
    assert len(others) >= 1000
    assert growth(calls(model, [(20, 3, 15, 15), *first]), calls(model, others)) < 4096


def test_a_model_that_is_dropped_gives_its_memory_back():
    model = relayq.build(small_network((1, 3, 64, 64)), threads=2)
    model(images())
    scheduler = weakref.ref(model._run._run._whole._scheduler)
    arena = weakref.ref(model._run._run._device._executor.arenas[0][0])
    del model
    gc.collect()
    assert (scheduler(), arena()) == (None, None)
