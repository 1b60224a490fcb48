"""Compiled programs against the interpreter, at sizes that are drawn at random."""

import numpy as np
import pytest

import relayq
from relayq.ir import dims
from relayq.ir.types import symbols_in
from support.guards import guard_pages
from support.kernels import draw, kernels_of

_SIZES = (0, 1, 1, 2, 3, 3, 4, 6, 9, 18)


def builds(mod, target="cpu"):
    with guard_pages():
        model = relayq.build(mod, target=target, threads=2)
    return model, relayq.build(mod, target="reference")


def feed_for(mod, sizes, rng):
    return {
        x.name: draw(rng, [dims.substitute(dim, sizes) for dim in x.shape], x.dtype)
        for x in mod.main.params
    }


def agrees(model, reference, feed, tolerance=2e-5):
    """Whether the two give results. If not, both must refuse."""
    try:
        expected = reference.run(feed)
    except relayq.Error:
        with pytest.raises(relayq.Error):
            model.run(feed)
        return False
    for (name, want), got in zip(expected.items(), model.run(feed).values(), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=1))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(got, want)
    return True


def agrees_at_random_sizes(mod, target="cpu", trials=60, tolerance=2e-5):
    """At how many there were results. Sizes often repeat, since most graphs need some equal."""
    model, reference = builds(mod, target)
    names = sorted(symbols_in(tuple(x.type for x in mod.main.params)))
    rng, count = np.random.default_rng(0), 0
    for trial in range(trials):
        choices = [*rng.choice(_SIZES, 1 + trial % 3), *[1][: trial % 2]]
        sizes = {name: int(rng.choice(choices)) for name in names}
        if np.prod([max(size, 1) for size in sizes.values()]) < 10_000:
            feed = feed_for(mod, sizes, rng)
            if agrees(model, reference, feed, tolerance):
                count += 1
                assert count > 1 or "interpreter" not in kernels_of(model, feed)
    return count
