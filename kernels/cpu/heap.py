"""A binary heap in a kernel's scratch memory, and keys that order values of any type in it."""

from __future__ import annotations

from typing import NamedTuple

from relayq.kernels.common.values import Value, bits_of
from relayq.kernels.cpu.builder import Builder, Index, Variable
from relayq.runtime.abi import WORD

ENTRY_BYTES = 2 * WORD


def sort_key(x: Value, *, descending: bool) -> Value:
    """Signed integers of the same width, which rise in the order that NumPy sorts `x` in.

    NaN is last in both directions, and the two zeros are equal.
    """
    bits = bits_of(x.dtype)
    key, highest = x.view(f"int{bits}"), 2 ** (bits - 1) - 1
    if x.is_float:
        key = (key < 0).select(-(key & highest), key)
    elif not x.is_signed:
        key ^= ~highest
    return x.equals(x).select(~key if descending else key, highest)


class Entry(NamedTuple):
    key: Value
    tie: Value  # decides between equal keys

    def exceeds(self, other: Entry) -> Value:
        return (self.key > other.key) | self.key.equals(other.key) & (self.tie > other.tie)


class Heap:
    """The greatest entry is first."""

    def __init__(self, v: Builder, address: Value) -> None:
        self.v = v
        self.address = address
        self.size = Variable(v.constant(0))

    def __getitem__(self, place: Index) -> Entry:
        at = self.address + place * ENTRY_BYTES
        return Entry(self.v.load(at), self.v.load(at + WORD))

    def __setitem__(self, place: Index, entry: Entry) -> None:
        at = self.address + place * ENTRY_BYTES
        self.v.store(at, entry.key)
        self.v.store(at + WORD, entry.tie)

    def append(self, entry: Entry) -> None:
        """It is no heap again until `heapify`."""
        self[self.size.value] = entry
        self.size.value += 1

    def heapify(self) -> None:
        parents = self.size.value >> 1
        with self.v.loop(0, parents) as done:
            place = parents - 1 - done
            self._sift_down(place, self[place])

    def replace_first(self, entry: Entry) -> None:
        self._sift_down(self.v.constant(0), entry)

    def pop(self) -> Entry:
        first = self[0]
        self.size.value -= 1
        self.replace_first(self[self.size.value])
        return first

    def _sift_down(self, start: Value, entry: Entry) -> None:
        v, size = self.v, self.size.value
        hole, left = Variable(start), Variable(start * 2 + 1)
        with v.repeat(lambda: left.value < size):
            right = (left.value + 1).minimum(size - 1)
            place = self[right].exceeds(self[left.value]).select(right, left.value)
            child = self[place]
            rises = child.exceeds(entry)
            with v.when(rises):
                self[hole.value] = child
                hole.value = place
            left.value = rises.select(place * 2 + 1, size)
        self[hole.value] = entry
