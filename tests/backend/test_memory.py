import itertools

import numpy as np
import pytest

from relayq.backend.memory import lives_of, plan_arena
from relayq.runtime.expressions import Values, Variable, evaluate
from relayq.runtime.program import ALIGNMENT, Address, Buffer, Step, Storage
from support.service import arena_overhead


def step(*buffers):
    return Step("kernel", 1, tuple(map(Address, buffers)), "", "")


def test_a_chain_needs_two_buffers():
    buffers = [Buffer(Storage.ARENA, 640) for _ in range(9)]
    _, size = plan_arena(lives_of([step(a, b) for a, b in itertools.pairwise(buffers)]), int)
    assert size == 2 * 640


def test_a_chain_that_largest_first_packs_badly_wastes_nothing():
    buffers = [Buffer(Storage.ARENA, 64 * size) for size in (16, 16, 8, 9, 9)]
    assert arena_overhead([step(a, b) for a, b in itertools.pairwise(buffers)]) == 1


def test_skip_connections_beside_larger_scratch_buffers_waste_nothing():
    first, second, small = (Buffer(Storage.ARENA, 64 * size) for size in (392, 392, 98))
    scratch = [Buffer(Storage.ARENA, 64 * 540) for _ in range(4)]
    steps = [
        step(first),
        step(*scratch[:2], small),
        step(first, small, second),
        step(*scratch[2:]),
        step(second),
    ]
    assert arena_overhead(steps) == 1


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap_at_any_size(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(Storage.ARENA, Variable(str(n))) for n in range(30)]
    lives = {buffer: sorted(rng.integers(0, 25, 2)) for buffer in buffers}
    steps = [step(*(b for b in buffers if lives[b][0] <= t <= lives[b][1])) for t in range(25)]
    typical, actual = (
        Values({str(n): int(rng.integers(0, 5000)) for n in range(30)}) for _ in "ab"
    )
    layout = plan_arena(lives_of(steps), lambda size: evaluate(size, typical))
    starts = {b: evaluate(layout.offsets[b], actual) for b in buffers}
    ends = {b: starts[b] + evaluate(b.nbytes, actual) for b in buffers}
    assert all(start % ALIGNMENT == 0 for start in starts.values())
    assert max(ends.values()) <= evaluate(layout.nbytes, actual)
    for a, b in itertools.permutations(buffers, 2):
        if lives[a][0] <= lives[b][0] <= lives[a][1]:
            assert ends[a] <= starts[b] or ends[b] <= starts[a]
