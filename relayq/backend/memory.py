"""Offsets in one arena for buffers that live at different times."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from relayq.runtime.program import Address, Buffer, Step, Storage, round_up

Lives = Mapping[Buffer, range]
Layout = tuple[dict[Buffer, int], int]  # the offset of each buffer, and the arena's size

# A layout this close to the least possible size is good enough, and planning stops.
_SLACK = 1.02
_MOST_ROUNDS = 12


def plan_arena(steps: Sequence[Step]) -> Layout:
    """Buffers take the lowest gaps in turn. The order that wastes the least room wins."""
    lives = lives_of(steps)
    least = most_bytes_alive(lives)
    tried = []
    for offsets, size in _layouts(lives, least):
        tried.append((offsets, size))
        if size <= _SLACK * least:
            break
    return min(tried, key=lambda layout: layout[1])


def lives_of(steps: Sequence[Step]) -> Lives:
    """For each buffer of the arena, the steps from its first use to its last."""
    lives: dict[Buffer, range] = {}
    for index, step in enumerate(steps):
        for buffer in (a.buffer for a in step.arguments if isinstance(a, Address)):
            if buffer.storage is Storage.ARENA:
                lives[buffer] = range(lives[buffer].start if buffer in lives else index, index + 1)
    return lives


def most_bytes_alive(lives: Lives) -> int:
    changes = [(life.start, round_up(buffer.nbytes)) for buffer, life in lives.items()]
    changes += [(life.stop, -round_up(buffer.nbytes)) for buffer, life in lives.items()]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _layouts(lives: Lives, least: int) -> Iterator[Layout]:
    by_size = sorted(lives, key=lambda buffer: -buffer.nbytes)
    # Short-lived scratch, placed first, can leave no gap for the tensors that outlast it.
    by_area = sorted(lives, key=lambda buffer: -buffer.nbytes * len(lives[buffer]))
    for _, order in itertools.product(range(_MOST_ROUNDS), (by_size, by_area)):
        offsets, size = _first_fit(order, lives)
        yield offsets, size
        # Those that ended up too high choose first next time.
        order.sort(key=_ends_below(offsets, least))


def _ends_below(offsets: Mapping[Buffer, int], limit: int) -> Callable[[Buffer], bool]:
    return lambda buffer: offsets[buffer] + buffer.nbytes <= limit


def _first_fit(order: Sequence[Buffer], lives: Lives) -> Layout:
    taken: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        offset, size = 0, round_up(buffer.nbytes)
        for start, end in sorted({span for index in lives[buffer] for span in taken[index]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for index in lives[buffer]:
            taken[index].append((offset, offset + size))
    return offsets, max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
