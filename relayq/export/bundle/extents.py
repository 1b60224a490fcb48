"""How large a program's arenas and tensors can get, for any sizes within bounds.

Sizes need not grow with the inputs', so the program is followed on ranges. That overestimates
less on smaller boxes of sizes, so the boxes that might hold a maximum are split again.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.export.bundle.intervals import ANY, NATURAL, Interval, Ranges, choose, differ
from relayq.ir import Array
from relayq.runtime import expressions
from relayq.runtime.expressions import Expr, Size, Variable
from relayq.runtime.program import (
    Assign,
    Block,
    Branch,
    Guard,
    Loop,
    MemoryLimit,
    Program,
    Read,
    Reserve,
    Storage,
)

_BOXES = 1024  # that one walk follows
_MOST_WALKS = 12
# Loops are followed round by round for so many instructions in all. After that, a size that
# still changes is taken to change without end.
_PATIENCE = 20_000


class Extent(NamedTuple):
    shape: tuple[int, ...]  # the most along each axis
    is_fixed: bool


class Extents(NamedTuple):
    inputs: list[Extent]
    outputs: list[Extent]
    arenas: list[int]


class UnboundedError(Exception):
    """`args` are the variables that may be to blame, the likeliest first."""


class NeverRunsError(Exception):
    """`args` is the guard that stops the last sizes."""


def extents_of(program: Program, ranges: Mapping[str, tuple[int, int]]) -> Extents:
    """`ranges` has the least and the greatest value of each of the program's sizes."""
    boxes = np.array([[ranges[name] for name in program.sizes]], float).reshape(1, -1, 2)
    least: dict[Hashable, float] = collections.defaultdict(lambda: np.inf)
    most: dict[Hashable, float] = collections.defaultdict(float)
    has_run = False
    for walks_left in reversed(range(_MOST_WALKS)):
        # What a box's last corner reaches is a floor for the maximum.
        count, walk = len(boxes), _Walk(program, np.concatenate([boxes, boxes[..., [1, 1]]]))
        for key, (low, high) in walk.seen.items():
            least[key], most[key] = min(least[key], low.min()), max(most[key], high[count:].max())
        is_open = np.zeros(count, bool)
        for key, (_, high) in walk.seen.items():
            is_open |= high[:count] > most[key]
        if walk.patience < _PATIENCE // 2 or not walks_left or is_open.sum() > _BOXES // 2:
            is_open[:] = False
        has_run |= bool(walk.ends[count:].any() or walk.ends[:count][~is_open].any())
        for key, (_, high) in walk.seen.items():
            most[key] = high[:count][~is_open].max(initial=most[key])
            if most[key] == np.inf:
                raise UnboundedError(*walk.suspects)
        if not is_open.any():
            break
        boxes = _split(boxes[is_open])
    if not has_run:
        raise NeverRunsError(walk.obstacle)

    def extent(storage: Storage, index: int, shape: Sequence[Size]) -> Extent:
        keys = [(storage, index, axis) for axis in range(len(shape))]
        return Extent(tuple(int(most[k]) for k in keys), all(least[k] == most[k] for k in keys))

    return Extents(
        [extent(Storage.INPUT, n, x.shape) for n, x in enumerate(program.inputs)],
        [extent(Storage.OUTPUT, n, x.shape) for n, x in enumerate(program.outputs)],
        [int(most[Storage.ARENA, index]) for index in range(program.arenas)],
    )


def _split(boxes: Array) -> Array:
    """Halves the longest side of each, for as long as there is room."""
    while len(boxes) <= _BOXES // 2 and (sides := boxes[..., 1] - boxes[..., 0]).any():
        is_wide = sides.any(axis=1)
        lower, upper = boxes[is_wide], boxes[is_wide]
        at = np.arange(len(lower)), sides[is_wide].argmax(axis=1)
        middle = lower[at].sum(axis=1) // 2
        lower[(*at, 1)], upper[(*at, 0)] = middle, middle + 1
        boxes = np.concatenate([boxes[~is_wide], lower, upper])
    return boxes


class _Walk:
    def __init__(self, program: Program, boxes: Array) -> None:
        self.seen: dict[Hashable, Interval] = {}  # in each box
        self.suspects: list[str] = []
        self.obstacle: Guard | None = None
        self.patience = _PATIENCE
        self._is_trial = False
        sizes = {name: Interval(*boxes[:, n].T) for n, name in enumerate(program.sizes)}
        ranges = Ranges(sizes, np.ones(len(boxes), bool))
        self._note_shapes(Storage.INPUT, enumerate(program.inputs), ranges)
        first = next((n for n, x in enumerate(program.body) if not isinstance(x, Guard)), None)
        guards = program.body[:first]
        ranges = self._follow(guards, ranges)
        self._note((Storage.ARENA, 0), program.arena_bytes, ranges)
        # Steps may write an output before a later guard ends the call.
        outputs = list(enumerate(program.outputs))
        self._note_shapes(Storage.OUTPUT, (x for x in outputs if not x[1].is_late), ranges)
        ranges = self._follow(program.body[len(guards) :], ranges)
        self._note_shapes(Storage.OUTPUT, (x for x in outputs if x[1].is_late), ranges)
        self.ends = ranges.reached

    def _note_shapes(
        self, storage: Storage, tensors: Iterable[tuple[int, Any]], ranges: Ranges
    ) -> None:
        for index, tensor in tensors:
            for axis, size in enumerate(tensor.shape):
                self._note((storage, index, axis), size, ranges)

    def _note(self, key: Hashable, size: Size, ranges: Ranges) -> None:
        found = choose(ranges.reached, ranges.of(size).within(NATURAL), Interval(np.inf, 0.0))
        self.seen[key] = found.hull(self.seen.get(key, found))
        if np.isinf(found.high).any():
            parts: dict[Expr, None] = {}
            for part in expressions.in_order(size, parts):
                parts[part] = None
            names = [*(x.name for x in parts if isinstance(x, Variable)), *ranges.variables]
            self.suspects += (n for n in names if np.isinf(ranges.of(Variable(n)).high).any())

    def _follow(self, block: Block, ranges: Ranges) -> Ranges:
        for instruction in block:
            if not ranges.reached.any():
                break
            self.patience -= self._is_trial
            match instruction:
                case MemoryLimit() if instruction.holds != 0:
                    pass
                case Guard():
                    before = ranges.reached
                    ranges.assume(instruction.holds)
                    if (before != ranges.reached).any() or not self.obstacle:
                        self.obstacle = instruction
                case Reserve(storage=Storage.ARENA) if not self._is_trial:
                    self._note((Storage.ARENA, instruction.index), instruction.nbytes, ranges)
                case Assign():
                    for name, value in [(k, ranges.of(x)) for k, x in instruction.values.items()]:
                        ranges.set(name, value.within(NATURAL))
                case Read():
                    most = 1 if instruction.dtype == "bool" else instruction.most
                    found = ANY if most is None else Interval(0.0, ranges.of(most).high)
                    ranges.set(instruction.variable, found)
                case Branch():
                    other = ranges.copy()
                    ranges.assume(instruction.condition)
                    other.assume(expressions.equal(instruction.condition, 0))
                    other = self._follow(instruction.otherwise, other)
                    ranges = self._follow(instruction.then, ranges).joined(other)
                case Loop():
                    ranges = self._loop(instruction, ranges)
        return ranges

    def _loop(self, loop: Loop, entry: Ranges) -> Ranges:
        """Trials find the ranges that hold at the start of any round."""
        rounds = np.maximum(entry.of(loop.limit).high, 0)
        entry.set(loop.counter, Interval(0.0, 0.0))

        def after_a_round(start: Ranges, counts: Any) -> Ranges:
            ranges = start.copy()
            ranges.reached = ranges.reached & (counts > 0)
            ranges.set(loop.counter, Interval(0.0, np.maximum(counts - 1, 0)))
            ranges = self._follow(loop.body, ranges)
            done = ranges.of(Variable(loop.counter)).high + 1
            ranges.set(loop.counter, Interval(0.0, done))
            return entry.joined(ranges)

        was_trial, self._is_trial = self._is_trial, True
        start, followed = entry, 1
        while followed < (most := rounds[entry.reached].max() if rounds.ndim else rounds):
            following, followed = start.joined(after_a_round(start, rounds)), followed + 1
            changed = [
                name
                for name, old in start.variables.items()
                if np.any(entry.reached & differ(old, following.variables[name]))
            ]
            start = following
            if not changed:
                start = after_a_round(start, rounds)  # a guard may take back what was widened
                break
            if followed > 3 and (self.patience <= 0 or most > _PATIENCE):
                for name in changed:
                    start.set(name, ANY)
        self._is_trial = was_trial
        return after_a_round(start, rounds)
