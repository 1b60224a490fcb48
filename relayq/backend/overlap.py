"""Buffers in the least memory, where a result may be written over its input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from relayq.ir import fixed
from relayq.runtime.program import Buffer, round_up

ALIGNMENT = 4
# For a result and an input that dies with it, how many bytes before the input it must start.
Leads = Mapping[tuple[Buffer, Buffer], int]


class Layout(NamedTuple):
    offsets: dict[Buffer, int]
    nbytes: int


def size_of(buffer: Buffer) -> int:
    return round_up(fixed([buffer.nbytes])[0], ALIGNMENT)  # type: ignore[list-item]


def lay_out(lives: Mapping[Buffer, range], leads: Leads) -> Layout:
    """The best of a few greedy orders. `lives` are in the order of birth."""
    born = list(lives)
    orders = (born, born[::-1], *(sorted(x, key=size_of, reverse=True) for x in (born, born[::-1])))
    tries = (_greedily(order, lives, leads, side) for order in orders for side in (1, -1))
    return min(tries, key=lambda layout: layout.nbytes)


def _greedily(
    order: Sequence[Buffer], lives: Mapping[Buffer, range], leads: Leads, side: int
) -> Layout:
    """Each buffer goes where it widens the whole least, at either end."""
    offsets: dict[Buffer, int] = {}
    low = high = 0
    for buffer in order:
        life, size, barred = lives[buffer], size_of(buffer), []
        for other, start in offsets.items():
            if life.start < lives[other].stop and lives[other].start < life.stop:
                below = min(round_up(leads.get((buffer, other), size), ALIGNMENT), size)
                above = round_up(leads.get((other, buffer), size_of(other)), ALIGNMENT)
                barred.append((start - below, start + min(above, size_of(other))))
        ends = (low, high - size, *(end for span in barred for end in span))
        free = (at for at in ends if not any(first < at < last for first, last in barred))
        _, _, at = min((max(high, at + size) - min(low, at), side * at, at) for at in free)
        offsets[buffer], low, high = at, min(low, at), max(high, at + size)
    return Layout({buffer: at - low for buffer, at in offsets.items()}, high - low)
