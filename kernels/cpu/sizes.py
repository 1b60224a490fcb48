"""Work on sizes: the arithmetic that binds a program to a call, and tensors that count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from relayq.kernels.common.kernel import Launch, launch
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.runtime.abi import INSTRUCTION_WORDS, OVERFLOW, WORD, Opcode
from relayq.runtime.expressions import Operation, Size
from relayq.runtime.views import View


@dataclass(frozen=True)
class ArithmeticCode:
    """Its arguments are a count, and so many instructions on the registers of the frame."""

    def emit(self, v: Builder) -> None:
        arguments, frame = v.parameters[:2]
        at = Variable(arguments + WORD)
        end = at.value + v.load(arguments) * (INSTRUCTION_WORDS * WORD)
        with v.repeat(lambda: (at.value < end) & v.status.value.equals(0)):
            opcode, result, *fields = (
                v.load(at.value + n * WORD) for n in range(INSTRUCTION_WORDS)
            )
            at.value += INSTRUCTION_WORDS * WORD
            done = v.b.append_basic_block("done")
            switch = v.b.switch(opcode.raw, done)
            for code in (*Operation, *Opcode):
                switch.add_case(ir.IntType(64)(int(code)), case := v.b.append_basic_block())
                v.b.position_at_end(case)
                value = _execute(v, code, fields, lambda word: v.load(frame + word * WORD))
                if value is not None:
                    v.store(frame + result * WORD, value)
                v.b.branch(done)
            v.b.position_at_end(done)


def _execute(
    v: Builder, code: Operation | Opcode, fields: list[Value], register: Callable[[Value], Value]
) -> Value | None:
    if code is Opcode.CONSTANT:
        return fields[0]
    a = register(fields[0])
    if code is Opcode.REQUIRE:
        v.status.value = a.equals(0).select(fields[1], 0)
        return None
    if code is Opcode.LOAD_BYTE:
        return v.load(v.address(a), "bool").cast("int64")
    if isinstance(code, Opcode):
        return v.load(v.address(a)) if code is Opcode.LOAD_WORD else a
    return operate(v, code, a, *map(register, fields[1 : 3 if code is Operation.WHERE else 2]))


def operate(v: Builder, operation: Operation, a: Value, b: Value, *rest: Value) -> Value:
    meanings: dict[Operation, Callable[[], Value]] = {
        Operation.ADD: lambda: _checked(v, v.b.sadd_with_overflow, a, b),
        Operation.SUBTRACT: lambda: _checked(v, v.b.ssub_with_overflow, a, b),
        Operation.MULTIPLY: lambda: _product(v, a, b),
        Operation.DIVIDE: lambda: _floor_divide(a, b),
        Operation.MINIMUM: lambda: a.minimum(b),
        Operation.MAXIMUM: lambda: a.maximum(b),
        Operation.LESS: lambda: (a < b).cast("int64"),
        Operation.EQUAL: lambda: a.equals(b).cast("int64"),
        Operation.AND: lambda: a & b,
        Operation.WHERE: lambda: a.equals(0).select(rest[0], b),
    }
    return meanings[operation]()


def _checked(v: Builder, instruction: Callable[..., object], a: Value, b: Value) -> Value:
    """A size that wrapped would pass the guards, and then lead a kernel out of its buffers."""
    outcome = instruction(a.raw, b.raw)
    v.status.value = a.like(v.b.extract_value(outcome, 1), "bool").select(OVERFLOW, 0)
    return a.like(v.b.extract_value(outcome, 0))


def _product(v: Builder, a: Value, b: Value) -> Value:
    if v.isa.has_long_products:
        return _checked(v, v.b.smul_with_overflow, a, b)
    # One that wrapped is off by a multiple of 2**64, which rounding cannot hide.
    error = (a * b).cast("float64") - a.cast("float64") * b.cast("float64")
    v.status.value = (error.intrinsic("fabs") > 2.0**62).select(OVERFLOW, 0)
    return a * b


def _floor_divide(a: Value, b: Value) -> Value:
    a, b = (b < 0).select(-a, a), (b < 0).select(-b, b)
    sign = a >> 63
    return b.equals(0).select(0, (a ^ sign) // b.maximum(1) ^ sign)


class Count(NamedTuple):
    first: Word
    length: Word
    target: Pointer


@dataclass(frozen=True)
class CountCode:
    """Writes consecutive int64 values."""

    def emit(self, v: Builder) -> None:
        count = v.arguments(Count)
        with v.loop(0, count.length) as index:
            v.store(count.target + index * WORD, count.first + index)


def count_launch(first: Size, target: View) -> Launch:
    return launch(CountCode(), 1, Count(first, target.size, target.address))
