"""A program: buffers, and the kernel launches that fill them. It is plain data, for every size."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relayq.errors import Error
from relayq.ir import Array, TensorType
from relayq.runtime.expressions import Size

ALIGNMENT = 64
ROUND = "round of a step"


class Storage(enum.Enum):
    CONSTANT = enum.auto()
    ARENA = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    storage: Storage
    nbytes: Size
    index: int = 0  # which arena, input or output
    data: Any = None  # a constant's array, or the `deferred` call that makes it


class Address(NamedTuple):
    buffer: Buffer
    offset: Size = 0
    rounds: Size = 1  # its step runs so many times, and the offset counts them as `ROUND`


Argument: TypeAlias = Size | Address


@dataclass(frozen=True)
class Step:
    """One kernel, run for each of `tasks` independent pieces of its work."""

    code: Any  # what a device compiles its kernel from
    tasks: Size
    arguments: tuple[Argument, ...]
    label: str  # the tensor that it computes, in the source model's words
    description: str
    macs: Size = 0
    failure: str = ""  # what it means when the kernel reports a fault

    @property
    def problem(self) -> str:
        return f"at {self.label!r}: {self.failure}"


def no_more_to_say(sizes: Mapping[str, int]) -> None:
    """Unlike a lambda, this pickles."""


@dataclass(frozen=True)
class Guard:
    """Ends the call unless it holds. `explain` may raise a fuller error, given the sizes."""

    holds: Size
    problem: str
    explain: Callable[[Mapping[str, int]], object] = no_more_to_say

    def error(self, sizes: Mapping[str, int]) -> Error:
        try:
            self.explain(sizes)
        except Error as fuller:
            return fuller
        return Error(self.problem)


class MemoryLimit(Guard):
    """It comes from the machine that planned the program, and says nothing of the model."""


@dataclass(eq=False)
class Reserve:
    """From here on, an arena or an output needs so much room. Its contents stay."""

    storage: Storage
    index: int
    nbytes: Size = 0


@dataclass(frozen=True)
class Assign:
    """Gives variables their values, all at once."""

    values: Mapping[str, Size]


@dataclass(frozen=True)
class Read:
    """Gives a variable the value of an int64 or a bool that a kernel wrote."""

    variable: str
    address: Address
    dtype: str
    most: Size | None = None


@dataclass(frozen=True)
class Branch:
    condition: Size
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class Loop:
    """Counts from 0 while `counter < limit and go_on`. The counter ends as the number of rounds."""

    counter: str
    limit: Size
    go_on: Size
    body: Block


Instruction: TypeAlias = Step | Guard | Reserve | Assign | Read | Branch | Loop
Block: TypeAlias = list[Instruction]


class Output(NamedTuple):
    shape: tuple[Size, ...]
    dtype: str
    is_late: bool = False  # the data decides its shape, so the program reserves its room
    extends: int | None = None  # the input that it is appended to, in place


@dataclass(frozen=True)
class Program:
    sizes: tuple[str, ...]  # the variables that a call starts with
    inputs: tuple[TensorType, ...]
    outputs: tuple[Output, ...]
    body: Block
    arenas: int  # the first is sized when a call starts, and the others where they are reserved
    arena_bytes: Size  # of the first
    offsets: Mapping[Buffer, Size]  # in their arenas
    revealed: tuple[str, ...] = ()  # the symbols that have values only once it has run

    @property
    def steps(self) -> list[Step]:
        return [each for each in instructions(self.body) if isinstance(each, Step)]


def instructions(block: Iterable[Instruction]) -> Iterator[Instruction]:
    """In the order in which they are written, with those of branches and loops."""
    for instruction in block:
        yield instruction
        if isinstance(instruction, Branch):
            yield from instructions(instruction.then + instruction.otherwise)
        elif isinstance(instruction, Loop):
            yield from instructions(instruction.body)


def addresses_in(instruction: Instruction) -> list[Address]:
    if isinstance(instruction, Step):
        return [argument for argument in instruction.arguments if isinstance(argument, Address)]
    return [instruction.address] if isinstance(instruction, Read) else []


def capacity_of(index: int) -> str:
    """The variable for the room that an input has along the axis on which it is extended."""
    return f"capacity of input {index}"


def aligned_bytes(count: int) -> Array:
    raw = np.empty(count + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + count]


def round_up(count: int, unit: int = ALIGNMENT) -> int:
    return -(-count // unit) * unit
