"""A program as the table that the native step loop walks, in a process or in a bundle."""

from collections.abc import Callable, Iterable

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.runtime import abi
from relayq.runtime.program import Argument, Buffer, Program, Storage


def region_count(program: Program) -> int:
    return abi.FIRST_ARRAY_REGION + len(program.inputs) + len(program.outputs)


def address_word(region: int, offset: int = 0) -> int:
    return region << abi.REGION_SHIFT | offset


def records(
    program: Program, kernel_word: Callable[[str], int], constant_word: Callable[[Buffer], int]
) -> list[list[int]]:
    """The words of each step. The caller knows where kernels and constants lie."""
    first_output = abi.FIRST_ARRAY_REGION + len(program.inputs)

    def word(argument: Argument) -> int:
        if isinstance(argument, int):
            return argument
        buffer, offset = argument
        if buffer.storage is Storage.CONSTANT:
            return constant_word(buffer) + offset
        if buffer.storage is Storage.ARENA:
            return address_word(abi.ARENA_REGION, program.arena_offsets[buffer]) + offset
        first = first_output if buffer.storage is Storage.OUTPUT else abi.FIRST_ARRAY_REGION
        return address_word(first + buffer.index) + offset

    encoded = []
    for step in program.steps:
        if step.tasks > abi.MAX_TASKS:
            raise Error(f"{step.label!r} is too large to run: use a smaller batch")
        length = (abi.StepField.ARGUMENTS + len(step.arguments)) * abi.WORD
        encoded.append([kernel_word(step.kernel), step.tasks, length, *map(word, step.arguments)])
    return encoded


def joined(steps: Iterable[list[int]]) -> Array:
    """A zero word ends a table."""
    return np.array([word for record in steps for word in record] + [0], np.int64)


def one_for_each_step(table: Array) -> list[Array]:
    tables, start = [], 0
    while table[start]:
        end = start + table[start + abi.StepField.NEXT] // abi.WORD
        tables.append(joined([table[start:end].tolist()]))
        start = end
    return tables
