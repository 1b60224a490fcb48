"""A seeded part of the sweep of PyTorch's own samples. `support.opinfo` runs all of it."""

import random

import pytest

from support import opinfo

pytestmark = pytest.mark.slow


def drawn(dtype, count, seed):
    """The most varied samples of some operators."""
    names = sorted(opinfo.operators())
    random.Random(seed).shuffle(names)
    calls = (opinfo.most_varied_first(opinfo.calls_of(name, dtype)) for name in names)
    return [next(filter(None, calls)) for _ in range(count)]


def assert_right_or_refused(groups, **options):
    found = [(g[0].operator.full_name, v) for g in groups for v in opinfo.sweep(g, **options)]
    assert not [entry for entry in found if entry[1].outcome == opinfo.WRONG]
    # To refuse everything would be no success.
    assert sum(verdict.outcome == opinfo.RIGHT for _, verdict in found) > len(found) / 2


@pytest.mark.parametrize(("dtype", "count"), [("float32", 100), ("int64", 30), ("bool", 15)])
def test_samples_give_pytorchs_results_or_are_refused(dtype, count):
    assert_right_or_refused([calls[:8] for calls in drawn(dtype, count, seed=count)])


def test_samples_hold_at_other_batches_than_the_example():
    assert_right_or_refused([calls[:1] for calls in drawn("float32", 40, 1)], free_batch=True)
