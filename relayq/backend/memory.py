"""Offsets in one arena for buffers that live at different times."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

from relayq.runtime.program import Address, Buffer, Step, Storage, round_up

Lives = Mapping[Buffer, range]
Layout = tuple[dict[Buffer, int], int]  # the offset of each buffer, and the arena's size

# A layout this close to the least possible size is good enough, and planning stops.
_SLACK = 1.02
_MOST_TRIES = 12


def plan_arena(steps: Sequence[Step]) -> Layout:
    """The largest buffers take the lowest gaps first. If that wastes room, try other orders."""
    lives = lives_of(steps)
    least = most_bytes_alive(lives)
    order = sorted(lives, key=lambda buffer: -buffer.nbytes)
    best = layout = _first_fit(order, lives)
    for _ in range(_MOST_TRIES):
        if best[1] <= _SLACK * least:
            break
        # Those that ended up too high choose first next time.
        order.sort(key=_ends_below(layout[0], least))
        layout = _first_fit(order, lives)
        best = min(best, layout, key=lambda candidate: candidate[1])
    return best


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
