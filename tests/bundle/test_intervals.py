"""Ranges hold every value that their expressions can take."""

import itertools

import numpy as np
import pytest

from relayq.export.bundle.intervals import Interval, Ranges
from relayq.runtime.expressions import Operation, Values, Variable, apply, evaluate

NAMES = "ab"


def random_size(rng, depth):
    if not depth or rng.random() < 0.15:
        return [*map(Variable, NAMES * 3), -3, -1, 0, 2, 5, 2**60 + 1][rng.integers(12)]
    operation = Operation(rng.integers(len(Operation)))
    count = 3 if operation is Operation.WHERE else 2
    return apply(operation, *(random_size(rng, depth - 1) for _ in range(count)))


@pytest.mark.parametrize("seed", range(4))
def test_no_value_is_left_out_with_or_without_a_guard(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        size, guard = random_size(rng, 3), random_size(rng, 3)
        box = np.sort(rng.integers(-4, 8, (len(NAMES), 2)))
        ends = (Interval(*side[:, None].astype(float)) for side in box)
        ranges = Ranges(dict(zip(NAMES, ends, strict=True)), np.ones(1, bool))
        free = ranges.of(size)
        ranges.assume(guard)
        for point in itertools.product(*(range(low, high + 1) for low, high in box)):
            values = Values(dict(zip(NAMES, point, strict=True)))
            for low, high in [free, ranges.of(size)][: 1 + bool(evaluate(guard, values))]:
                assert low.item() <= evaluate(size, values) <= high.item()
            assert ranges.reached.item() or not evaluate(guard, values)
