"""Offsets in one arena for buffers that live at different times.

Which buffer lies above which is settled once, at typical sizes. An offset is then the greatest
end of those below it, which is safe at every size.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from relayq.runtime import expressions
from relayq.runtime.expressions import Number, Size
from relayq.runtime.program import (
    ALIGNMENT,
    Buffer,
    Instruction,
    Storage,
    addresses_in,
    instructions,
    round_up,
)

Lives = Mapping[Buffer, range]
Spans = Mapping[Buffer, int]  # the bytes of each, aligned, at the typical sizes

# A layout this close to the least possible size is good enough, and planning stops.
_SLACK = 1.02
_MOST_ROUNDS = 12


class Layout(NamedTuple):
    offsets: Mapping[Buffer, Number]
    nbytes: Number


def lives_of(block: Iterable[Instruction]) -> Lives:
    """For each buffer of an arena, the instructions from its first use to its last.

    A loop has arenas of its own, so no buffer that outlasts a round shares room with one of them.
    """
    lives: dict[Buffer, range] = {}
    for index, instruction in enumerate(instructions(block)):
        for buffer in (address.buffer for address in addresses_in(instruction)):
            if buffer.storage is Storage.ARENA:
                lives[buffer] = range(lives[buffer].start if buffer in lives else index, index + 1)
    return lives


def plan_arena(lives: Lives, typical: Callable[[Size], int]) -> Layout:
    """Buffers take the lowest gaps in turn. The order that wastes the least room wins."""
    spans = {buffer: round_up(max(typical(buffer.nbytes), 1)) for buffer in lives}
    lives, least = _compressed(lives), most_bytes_alive(lives, spans)
    tried = []
    for offsets, size in _layouts(lives, spans, least):
        tried.append((offsets, size))
        if size <= _SLACK * least:
            break
    offsets, _ = min(tried, key=lambda layout: layout[1])
    return _stacked(sorted(lives, key=offsets.__getitem__), lives)


def most_bytes_alive(lives: Lives, spans: Spans) -> int:
    changes = [(life.start, spans[buffer]) for buffer, life in lives.items()]
    changes += [(life.stop, -spans[buffer]) for buffer, life in lives.items()]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _compressed(lives: Lives) -> Lives:
    """Two lives overlap only if one holds the other's start, so other times need no look."""
    starts = sorted({life.start for life in lives.values()})
    place = functools.partial(bisect.bisect_left, starts)
    return {buffer: range(place(life.start), place(life.stop)) for buffer, life in lives.items()}


def _stacked(order: Sequence[Buffer], lives: Lives) -> Layout:
    tops: dict[int, Number] = {}  # at each time, the end of the highest buffer so far
    offsets: dict[Buffer, Number] = {}
    for buffer in order:
        offsets[buffer] = _highest(tops.get(time, 0) for time in lives[buffer])
        nbytes = expressions.maximum(buffer.nbytes, 0)  # a guard may refuse it only later
        end = offsets[buffer] + expressions.rounded_up(nbytes, ALIGNMENT)
        tops.update(dict.fromkeys(lives[buffer], end))
    return Layout(offsets, _highest(tops.values()))


def _highest(ends: Iterable[Number]) -> Number:
    return expressions.maximum(*[end for end in dict.fromkeys(ends) if end != 0] or [0])


def _layouts(lives: Lives, spans: Spans, least: int) -> Iterator[tuple[dict[Buffer, int], int]]:
    by_size = sorted(lives, key=lambda buffer: -spans[buffer])
    # Short-lived scratch, placed first, can leave no gap for the tensors that outlast it.
    by_area = sorted(lives, key=lambda buffer: -spans[buffer] * len(lives[buffer]))
    for _, order in itertools.product(range(_MOST_ROUNDS), (by_size, by_area)):
        offsets = _first_fit(order, lives, spans)
        ends = {buffer: offset + spans[buffer] for buffer, offset in offsets.items()}
        yield offsets, max(ends.values(), default=0)
        # Those that ended up too high choose first next time.
        order.sort(key={buffer: end <= least for buffer, end in ends.items()}.__getitem__)


def _first_fit(order: Sequence[Buffer], lives: Lives, spans: Spans) -> dict[Buffer, int]:
    taken: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        offset, size = 0, spans[buffer]
        for start, end in sorted({span for index in lives[buffer] for span in taken[index]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for index in lives[buffer]:
            taken[index].append((offset, offset + size))
    return offsets
