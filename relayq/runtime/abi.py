"""The memory layouts that Python and the native code agree on. Every field is an int64.

A kernel is `status = kernel(arguments, frame, task, thread)`, with 0 for success. An address
among its arguments is `region << REGION_SHIFT | offset`, and `frame[region]` is where the region
starts. All else that differs between calls is in the frame too, so a table of steps is never
written while it runs, and any number of calls can share it.
"""

import enum

from relayq.runtime.expressions import Operation

WORD = 8
REGION_SHIFT = 48
OFFSET_MASK = (1 << REGION_SHIFT) - 1
MAX_REGIONS = 1 << 63 - REGION_SHIFT

# What the step loop returns, if not 0 at the table's end or the number of a fault.
PAUSED = -1
OVERFLOW = 1  # the fault of a size that does not fit a word

# A claim word is `threads << 2 * TASK_BITS | end << TASK_BITS | next task`.
TASK_BITS = 24
MAX_TASKS = (1 << TASK_BITS) - 1
MAX_THREADS = 256
# Words that different cores write lie this far apart.
LINE_WORDS = 16


class FrameField(enum.IntEnum):
    """After the regions come the registers, which hold sizes, and the room for a patched step."""

    ZERO = 0  # the start of the region of absolute addresses
    STEP = 1  # once the loop has returned, the address of the step to go on from
    BUDGET = 2  # the steps to run before a pause
    ROOM = 3  # where the room starts, in bytes
    REGIONS = 4


class StepField(enum.IntEnum):
    """After the arguments come the patches: the place of a word, and the register that has it."""

    NEXT = 0  # bytes to the following step; 0 ends a table
    KERNEL = 1
    TASKS = 2
    FAULT = 3  # the number to return if it fails; 0 to return the kernel's status
    GOES_ON = 4  # if 0, the following step is `JUMP` bytes away
    JUMP = 5
    PATCHES = 6
    ARGUMENTS = 7


class Opcode(enum.IntEnum):
    """An instruction on sizes is one of these or an `Operation`, a register, and three operands."""

    CONSTANT = len(Operation)
    MOVE = enum.auto()
    LOAD_WORD = enum.auto()
    LOAD_BYTE = enum.auto()
    REQUIRE = enum.auto()  # returns the fault `b` if the register `a` is 0


INSTRUCTION_WORDS = 5


class PoolField(enum.IntEnum):
    THREADS = 0  # how many take part in the running program; 0 when there is none
    YIELD = 1  # a C function that offers the core to another thread, or 0
    STEP = LINE_WORDS
    FRAME = LINE_WORDS + 1
    DONE = 2 * LINE_WORDS
    FAILED = 2 * LINE_WORDS + 1
    CLAIMS = 3 * LINE_WORDS  # a line for each thread
