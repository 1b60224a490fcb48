"""The thin layer over llvmlite that kernels are written in: arguments, memory and loops."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from llvmlite import ir

from relayq.kernels.common.strided import Pointer
from relayq.kernels.common.values import Value, bits_of, bytes_of, call, constant, llvm_type
from relayq.runtime import abi

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

Index: TypeAlias = Value | int

CACHE_LINE = 64
# Bytes that one 32-bit lane of a dot product takes from each side: four codes, or one float.
DOT_BYTES = 4
Record = TypeVar("Record", bound=tuple[Any, ...])
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._first = first
        self._slot = _stack_slot(first.b, first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._first.like(self._first.b.load(self._slot))

    @value.setter
    def value(self, new: Value | float) -> None:
        self._first.b.store(self._first.pair(new)[1].raw, self._slot)


class Builder:
    """Writes the body of one native function of four int64 parameters. Addresses are int64."""

    def __init__(self, b: Any, parameters: Sequence[Any], isa: Isa) -> None:
        self.b = b
        self.isa = isa
        self.parameters = [Value(b, raw, "int64") for raw in parameters]
        self.task, self.thread = self.parameters[2:]
        self.status = Variable(self.constant(0))
        self._words_read = 0

    @staticmethod
    def for_trial(isa: Isa) -> Builder:
        """For code that is looked at, and never compiled."""
        function = ir.Function(ir.Module(), ir.FunctionType(_I64, [_I64] * 4), "trial")
        return Builder(ir.IRBuilder(function.append_basic_block()), function.args, isa)

    def arguments(self, record: type[Record]) -> Record:
        """Read the next of a kernel's arguments, as the fields of a named tuple."""
        fields = typing.get_type_hints(record, include_extras=True).values()
        return record(*map(self._argument, fields))

    def _argument(self, kind: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, tuple):
            return self.arguments(kind)
        word = self.load(self.parameters[0] + self._words_read * abi.WORD)
        self._words_read += 1
        return self.address(word) if kind == Pointer else word

    def address(self, word: Value) -> Value:
        """What a region and an offset stand for in this call."""
        start = self.load(self.parameters[1] + (word >> abi.REGION_SHIFT) * abi.WORD)
        return start + (word & abi.OFFSET_MASK)

    def constant(self, number: float, dtype: str = "int64", lanes: int | None = None) -> Value:
        return constant(self.b, number, dtype, lanes)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the lanes before `count`, which may be negative or beyond the last."""
        count = count.maximum(0).minimum(lanes)
        if self.isa.masked_bytes == 1 and lanes <= 64:  # masks have registers of their own
            bits = ~(self.constant(-1) << count)
            packed = self.b.trunc(bits.raw, ir.IntType(lanes))
            return Value(self.b, self.b.bitcast(packed, llvm_type("bool", lanes)), "bool")
        return self.vector(range(lanes), "int32") < count.cast("int32")

    def vector(self, numbers: Sequence[float], dtype: str) -> Value:
        return Value(self.b, llvm_type(dtype, len(numbers))(list(numbers)), dtype)

    def load(
        self,
        address: Value,
        dtype: str = "int64",
        lanes: int | None = None,
        count: Value | None = None,
    ) -> Value:
        """With `count`, only that many lanes touch memory, and the others are zero."""
        if dtype == "bool":
            return self.load(address, "uint8", lanes, count).cast("bool")
        kind = llvm_type(dtype, lanes)
        if count is None or lanes is None:
            return Value(self.b, self.b.load(self.pointer(address, kind), align=1), dtype)
        zeros = self.constant(0, dtype, lanes)
        if bytes_of(dtype) >= self.isa.masked_bytes:
            mask = self.first_lanes(count, lanes).raw
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            at = self.pointer(address, kind)
            return zeros.like(call(self.b, name, kind, at, _I32(1), mask, zeros.raw))
        source = Variable(address)
        with self.when(count < lanes):
            source.value = staged = self.scratch(lanes * bytes_of(dtype))
            self.store(staged, zeros)
            self._copy_bytes(staged, address, count * bytes_of(dtype))
        return self.load(source.value, dtype, lanes)

    def store(self, address: Value, x: Value, count: Value | None = None) -> None:
        if x.dtype == "bool":
            x = x.cast("uint8")
        at = self.pointer(address, x.raw.type)
        if count is None or x.lanes is None:
            self.b.store(x.raw, at, align=1)
        elif bytes_of(x.dtype) >= self.isa.masked_bytes:
            mask = self.first_lanes(count, x.lanes).raw
            call(
                self.b, f"llvm.masked.store.{x.suffix}.p0", ir.VoidType(), x.raw, at, _I32(1), mask
            )
        else:
            staged = self.scratch(x.lanes * bytes_of(x.dtype))
            self.store((count < x.lanes).select(staged, address), x)
            with self.when(count < x.lanes):
                self._copy_bytes(address, staged, count * bytes_of(x.dtype))

    def _copy_bytes(self, target: Value, source: Value, count: Value) -> None:
        """A call of `memcpy` would cost more than so few bytes, and spill every register."""
        end = count.maximum(0)
        words = end & -abi.WORD
        with self.loop(0, words, abi.WORD) as at:
            self.store(target + at, self.load(source + at))
        with self.loop(words, end) as at:
            self.store(target + at, self.load(source + at, "uint8"))

    def prefetch(self, address: Value) -> None:
        """Ask for a line in the second-level cache. Any address is safe."""
        at = self.pointer(address, ir.IntType(8))
        call(self.b, "llvm.prefetch.p0", ir.VoidType(), at, _I32(0), _I32(2), _I32(1))

    def scratch(self, nbytes: int) -> Value:
        """The address of some bytes on the stack."""
        slot = _stack_slot(self.b, ir.ArrayType(ir.IntType(8), nbytes))
        slot.align = 64
        return Value(self.b, self.b.ptrtoint(slot, _I64), "int64")

    def pointer(self, address: Value, kind: Any) -> Any:
        return self.b.inttoptr(address.raw, kind.as_pointer())

    def call(self, function: Value, *arguments: Index) -> Value:
        signature = ir.FunctionType(_I64, [_I64] * len(arguments))
        raw = [self.index(argument).raw for argument in arguments]
        return function.like(self.b.call(self.pointer(function, signature), raw))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.b.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def provided(self, condition: Value) -> Iterator[None]:
        """The same as `when`, but without the condition the kernel reports its `failure`."""
        self.status.value |= (~condition).cast("int64")
        with self.when(condition):
            yield

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        test, body, end = (self.b.append_basic_block(name) for name in ("test", "body", "end"))
        self.b.branch(test)
        self.b.position_at_end(test)
        self.b.cbranch(condition().raw, body, end)
        self.b.position_at_end(body)
        yield
        self.b.branch(test)
        self.b.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        index = Variable(self.index(start))
        with self.repeat(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    def blocks(self, start: Index, stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Runs its `for` body twice: in a loop over whole blocks, and for a last, short one.

        It gives the block's start, and the `count` to load and store with.
        """
        rest = (stop - start) % lanes
        with self.loop(start, stop - rest, lanes) as first:
            yield first, None
        with self.when(rest > 0):
            yield stop - rest, rest


def intrinsic(name: str, bits: int, dtype: str, operands: Sequence[Value]) -> Value:
    """One processor's own instruction, which gives a vector of so many bits."""
    kind = llvm_type(dtype, bits // bits_of(dtype))
    return operands[0].like(call(operands[0].b, name, kind, *(x.raw for x in operands)), dtype)


def _stack_slot(b: Any, kind: Any) -> Any:
    block = b.block
    b.position_at_start(b.function.entry_basic_block)
    slot = b.alloca(kind)
    b.position_at_end(block)
    return slot
