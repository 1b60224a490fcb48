"""The memory layouts that Python and the native code agree on. Every field is an int64.

A kernel is `status = kernel(arguments, bases, task, thread)`, with 0 for success. An address
among its arguments is `region << REGION_SHIFT | offset`, and `bases[region]` is where the region
starts. So a table of steps is never written while it runs, and any number of calls can share it.
"""

import enum

WORD = 8
REGION_SHIFT = 48
ABSOLUTE_REGION = 0  # its base is 0
ARENA_REGION = 1
FIRST_ARRAY_REGION = 2  # the inputs, then the outputs

# A claim word is `threads << 2 * TASK_BITS | end << TASK_BITS | next task`.
TASK_BITS = 24
MAX_TASKS = (1 << TASK_BITS) - 1
MAX_THREADS = 256
# Words that different cores write lie this far apart.
LINE_WORDS = 16


class StepField(enum.IntEnum):
    KERNEL = 0
    TASKS = 1
    NEXT = 2  # bytes to the following step
    ARGUMENTS = 3


class PoolField(enum.IntEnum):
    THREADS = 0  # how many take part in the running program; 0 when there is none
    YIELD = 1  # a C function that offers the core to another thread, or 0
    STEP = LINE_WORDS
    BASES = LINE_WORDS + 1
    DONE = 2 * LINE_WORDS
    FAILED = 2 * LINE_WORDS + 1
    CLAIMS = 3 * LINE_WORDS  # a line for each thread
