import itertools

import numpy as np
import pytest

from relayq.backend.memory import plan_arena
from relayq.runtime.program import ALIGNMENT, Address, Buffer, Step, Storage
from support.service import arena_overhead


def step(*buffers):
    return Step("kernel", 1, tuple(map(Address, buffers)), "", "")


def test_a_chain_needs_two_buffers():
    buffers = [Buffer(Storage.ARENA, 640) for _ in range(9)]
    _, size = plan_arena([step(a, b) for a, b in itertools.pairwise(buffers)])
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
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(Storage.ARENA, int(size)) for size in rng.integers(1, 5000, 30)]
    lives = {buffer: sorted(rng.integers(0, 25, 2)) for buffer in buffers}
    offsets, size = plan_arena([step(*(b for b in buffers if t in lives[b])) for t in range(25)])
    assert all(offsets[b] % ALIGNMENT == 0 and offsets[b] + b.nbytes <= size for b in buffers)
    for a, b in itertools.permutations(buffers, 2):
        if lives[a][0] <= lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
