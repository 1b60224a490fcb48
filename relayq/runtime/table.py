"""A program as the table that the native step loop walks, in a process or in a bundle.

Arithmetic on sizes becomes steps of its own, which fill the registers of a call's frame. The
other steps are patched from those just before they run. A table has two parts: the first binds
the sizes that the inputs decide, so that the caller can find the memory that the second needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.runtime import abi, expressions
from relayq.runtime.abi import WORD, FrameField, Opcode, StepField
from relayq.runtime.expressions import Expr, Number, Operation, Size, Variable, number
from relayq.runtime.program import (
    Address,
    Assign,
    Block,
    Branch,
    Buffer,
    Guard,
    Loop,
    Program,
    Read,
    Reserve,
    Step,
    Storage,
    instructions,
)

_TOO_LARGE = "a size is too large to compute: use smaller inputs"


class Register(NamedTuple):
    word: int  # of the frame


Place: TypeAlias = int | Register  # a number, or where a call has it


class Shortage(NamedTuple):
    """The fault of a region that is too small. Once it has grown, the step can run again."""

    region: int
    needed: Place


Fault: TypeAlias = Guard | Step | Shortage


@dataclass(eq=False)
class _Record:
    code: Hashable | None  # None for arithmetic, and for a jump
    tasks: Place = 1
    arguments: list[Place] = field(default_factory=list)
    fault: int = 0
    goes_on: Place = 1
    target: int | None = None  # the number of the record to jump to


class Table:
    """`constant_word` says where a constant lies. `arithmetic` is the code that computes sizes."""

    def __init__(
        self, program: Program, constant_word: Callable[[Buffer], int], arithmetic: Hashable
    ) -> None:
        self.program = program
        self.faults: list[Fault] = [Guard(0, _TOO_LARGE)]  # numbered from 1
        self.variables: dict[str, Register] = {}
        self.capacities: dict[int, Register] = {}  # the bytes of each region that is reserved
        self._constant_word = constant_word
        self._words = itertools.count(weights_region(program) + 1)
        self._known: dict[Number, Register] = {}
        self._open: _Record | None = _Record(None)
        self._records = [self._open]
        self._timed: dict[_Record, Step] = {}

        for name in program.sizes:
            self._variable(name)
        straight = list(itertools.takewhile(lambda x: isinstance(x, Guard | Step), program.body))
        self._write([guard for guard in straight if isinstance(guard, Guard)])
        self.arena_bytes = self._place(program.arena_bytes)
        self.shapes = [() if x.is_late else self._places(x.shape) for x in program.outputs]
        self.is_parallel = self._place(_is_parallel(straight, program.body[len(straight) :]))
        self._write([step for step in straight if isinstance(step, Step)])
        self._write(program.body[len(straight) :])
        for index, output in enumerate(program.outputs):
            if output.is_late:
                self.shapes[index] = self._places(output.shape)
        self._lay_out(arithmetic)

    def region(self, storage: Storage, index: int) -> int:
        """The inputs, the outputs, then the arenas."""
        inputs, outputs = len(self.program.inputs), len(self.program.outputs)
        before = {Storage.INPUT: 0, Storage.OUTPUT: inputs, Storage.ARENA: inputs + outputs}
        return FrameField.REGIONS + before[storage] + index

    def words(self, kernel_word: Callable[[Hashable], int]) -> Array:
        """The caller knows where kernels lie."""
        words = self._encoded.copy()
        words[list(self.kernels)] = list(map(kernel_word, self.kernels.values()))
        return words

    def _write(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case Step():
                    self._launch(instruction)
                case Guard():
                    self._require(instruction.holds, instruction)
                case Reserve():
                    self._reserve(instruction)
                case Assign():
                    self._assign(instruction)
                case Read():
                    self._read(instruction)
                case Branch():
                    self._branch(instruction)
                case Loop():
                    self._loop(instruction)

    def _launch(self, step: Step) -> None:
        fault = self._fault(step) if step.failure else 0
        words = (self._word(x) if isinstance(x, Address) else x for x in step.arguments)
        arguments = [word if isinstance(word, int) else self._register(word) for word in words]
        self._records.append(_Record(step.code, self._place(step.tasks), arguments, fault))
        self._timed[self._records[-1]] = step

    def _word(self, address: Address) -> Size:
        buffer, offset = address.buffer, number(address.offset)
        if buffer.storage is Storage.CONSTANT:
            start = self._constant_word(buffer)
        else:
            start = address_word(self.region(buffer.storage, buffer.index))
            offset += number(self.program.offsets.get(buffer, 0))
        # An empty view may start anywhere, but a kernel looks its region up all the same.
        return start + expressions.apply(Operation.AND, offset, abi.OFFSET_MASK)

    def _require(self, holds: Size, fault: Fault) -> None:
        if number(holds) != 1:
            self._emit(Opcode.REQUIRE, Register(0), self._register(holds).word, self._fault(fault))

    def _fault(self, fault: Fault) -> int:
        self.faults.append(fault)
        return len(self.faults)

    def _reserve(self, reserve: Reserve) -> None:
        region = self.region(reserve.storage, reserve.index)
        capacity = Variable(f"capacity of region {region}")
        self.capacities[region] = self._variable(capacity.name)
        if reserve.nbytes != 0:
            shortage = Shortage(region, self._place(reserve.nbytes))
            self._require(expressions.at_most(reserve.nbytes, capacity), shortage)

    def _assign(self, assign: Assign) -> None:
        """A step may run twice, so none both reads a variable and changes it."""
        if not assign.values:
            return
        copies = [self._fresh(Opcode.MOVE, self._register(x).word) for x in assign.values.values()]
        self._forget(assign.values)
        for name, copy in zip(assign.values, copies, strict=True):
            self._emit(Opcode.MOVE, self._variable(name), copy.word)

    def _read(self, read: Read) -> None:
        address = self._register(self._word(read.address))
        self._forget([read.variable])
        opcode = Opcode.LOAD_BYTE if read.dtype == "bool" else Opcode.LOAD_WORD
        self._emit(opcode, self._variable(read.variable), address.word)

    def _branch(self, branch: Branch) -> None:
        to_otherwise = self._jump(unless=branch.condition)
        self._write_apart(branch.then)
        to_end = self._jump()
        to_otherwise.target = len(self._records)
        self._write_apart(branch.otherwise)
        to_end.target = len(self._records)
        self._forget(_assigned([branch]))

    def _loop(self, loop: Loop) -> None:
        counter = Variable(loop.counter)
        self._assign(Assign({loop.counter: 0}))
        self._forget(_assigned([loop]))
        top = len(self._records)
        has_rounds = expressions.less(counter, loop.limit)
        to_end = self._jump(unless=expressions.all_of(has_rounds, loop.go_on))
        self._write_apart([*loop.body, Assign({loop.counter: counter + 1})])
        self._jump().target = top
        to_end.target = len(self._records)

    def _jump(self, unless: Size = 0) -> _Record:
        jump = _Record(None, 0, goes_on=self._place(unless))
        self._records.append(jump)
        self._open = None
        return jump

    def _write_apart(self, block: Block) -> None:
        """A block may not run, so what it computes is of no use after it."""
        known = dict(self._known)
        self._write(block)
        self._known, self._open = known, None

    def _forget(self, names: Container[str]) -> None:
        """What depends on these variables is computed again, and not before this point."""
        stale: set[Number] = set()
        for expr in self._known:
            is_changed = isinstance(expr, Variable) and expr.name in names
            if is_changed or (isinstance(expr, Expr) and not stale.isdisjoint(expr.operands)):
                stale.add(expr)
        self._known = {x: register for x, register in self._known.items() if x not in stale}
        self._open = None

    def _places(self, sizes: Iterable[Size]) -> tuple[Place, ...]:
        return tuple(map(self._place, sizes))

    def _place(self, size: Size) -> Place:
        return size if isinstance(size, int) else self._register(size)

    def _register(self, size: Size) -> Register:
        known, value = self._known, number(size)
        if value in known:
            return known[value]
        for expr in expressions.in_order(value, known):
            if isinstance(expr, Variable):
                known[expr] = self._variable(expr.name)
            else:
                assert isinstance(expr.operation, Operation)
                operands = [self._register(x).word for x in expr.operands]
                known[expr] = self._fresh(expr.operation, *operands)
        if isinstance(value, int):
            known[value] = self._fresh(Opcode.CONSTANT, value)
        return known[value]

    def _variable(self, name: str) -> Register:
        if name not in self.variables:
            self.variables[name] = Register(next(self._words))
        return self.variables[name]

    def _fresh(self, opcode: int, *operands: int) -> Register:
        register = Register(next(self._words))
        self._emit(opcode, register, *operands)
        return register

    def _emit(self, opcode: int, result: Register, *operands: int) -> None:
        """Arithmetic joins the last such step, unless a variable or the path has changed since."""
        if self._open is None:
            self._open = _Record(None)
            self._records.append(self._open)
        self._open.arguments += (opcode, result.word, *operands, 0, 0)[: abi.INSTRUCTION_WORDS]

    def _lay_out(self, arithmetic: Hashable) -> None:
        bind, *records = self._records
        encoded = [_encode(bind) * bool(bind.arguments) + [0], *map(_encode, records), [0]]
        starts = list(itertools.accumulate(map(len, encoded), initial=0))
        self.kernels: dict[int, Any] = {}  # by the word that holds their address
        self.steps: dict[int, Step] = {}  # by their offsets in bytes
        for record, words, start in zip(self._records, encoded, starts, strict=False):
            if record.target is not None:
                words[StepField.JUMP] = (starts[record.target] - start) * WORD
            elif words != [0]:
                self.kernels[start + StepField.KERNEL] = record.code or arithmetic
            if record in self._timed:
                self.steps[start * WORD] = self._timed[record]
        try:
            self._encoded = np.array(list(itertools.chain.from_iterable(encoded)), np.int64)
        except OverflowError:
            raise Error(_TOO_LARGE) from None
        self.start = starts[1] * WORD  # of the second part
        self.room = next(self._words) * WORD
        patched = (len(words) for words in encoded[1:-1] if words[StepField.PATCHES])
        self.frame_words = self.room // WORD + max(patched, default=0)
        del self._records, self._known, self._timed, self._open, self._words, self._constant_word


def weights_region(program: Program) -> int:
    """The last region, for constants that have no address until a call."""
    region = FrameField.REGIONS + len(program.inputs) + len(program.outputs) + program.arenas
    if region >= abi.MAX_REGIONS:
        raise Error(f"the model has over {abi.MAX_REGIONS:,} inputs, outputs, branches and loops")
    return region


def address_word(region: int, offset: int = 0) -> int:
    return region << abi.REGION_SHIFT | offset


def _is_parallel(straight: Block, rest: Block) -> Number:
    """Whether to wake other threads. The tasks of later steps are not known yet."""
    later = (each.tasks for each in instructions(rest) if isinstance(each, Step))
    if any(not isinstance(tasks, int) or tasks > 1 for tasks in later):
        return 1
    tasks = dict.fromkeys(each.tasks for each in straight if isinstance(each, Step))
    return expressions.any_of(*(expressions.less(1, count) for count in tasks))


def _assigned(block: Block) -> set[str]:
    names: set[str] = set()
    for each in instructions(block):
        if isinstance(each, Assign):
            names.update(each.values)
        elif isinstance(each, Read | Loop):
            names.add(each.variable if isinstance(each, Read) else each.counter)
    return names


def _encode(record: _Record) -> list[int]:
    count = [len(record.arguments) // abi.INSTRUCTION_WORDS] * (record.code is None)
    header = [0, 0, record.tasks, record.fault, record.goes_on, 0, 0]
    places = [*header, *count, *record.arguments]
    patches = [(i, place.word) for i, place in enumerate(places) if isinstance(place, Register)]
    words = [0 if isinstance(place, Register) else place for place in places]
    words += itertools.chain.from_iterable(patches)
    words[StepField.NEXT], words[StepField.PATCHES] = len(words) * WORD, len(patches)
    return words
