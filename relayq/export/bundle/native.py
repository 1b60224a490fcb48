"""C functions, written with the builder that kernels use."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llvmlite import ir

from relayq.kernels.common.values import Value, bytes_of, call, llvm_type
from relayq.kernels.cpu.builder import Builder, Index
from relayq.kernels.cpu.isa import Isa
from relayq.runtime.abi import WORD
from relayq.runtime.program import ALIGNMENT

_BYTE, _INT, _WORD = map(llvm_type, ("uint8", "int32", "int64"))
_LEAST_FILLED_LATER = 1 << 16  # bytes, which would be slow to spell in LLVM's text


class Status(enum.IntEnum):
    OK = 0
    WRONG_PROCESSOR = 1
    WRONG_WEIGHTS = 2
    NULL_POINTER = 3
    MISALIGNED = 4
    SMALL_WORKSPACE = 5
    OVERLAP = 6
    NO_THREADS = 7
    OUT_OF_RANGE = 8
    STATE_FULL = 9
    WRONG_STATE = 10
    # Each of these is the first of a range, with a text for each cause.
    BAD_VALUE = 16
    BAD_SIZE = 1 << 20


class Body(Builder):
    """A C function that returns an `int`.

    Every argument is taken as a whole register, which holds a pointer or a `size_t` as it is.
    Of an `int`, be it an argument or a result, only the low half counts: see `as_int`.
    """

    def __init__(self, function: Any, pointer_bytes: int) -> None:
        super().__init__(ir.IRBuilder(function.append_basic_block()), [_WORD(0)] * 4, Isa(()))
        self._size_type = f"uint{8 * pointer_bytes}"
        self.given = [Value(self.b, raw, self._size_type).cast("int64") for raw in function.args]

    def leave(self, result: Index) -> None:
        self.b.ret(self.b.trunc(self.index(result).raw, _INT))

    def leave_if(self, condition: Value, result: Index) -> None:
        with self.when(condition):
            self.leave(result)

    def address_of(self, symbol: str) -> Value:
        """Of something that the library has defined or declared."""
        return Value(self.b, self.b.ptrtoint(self.b.module.globals[symbol], _WORD), "int64")

    def declared(self, name: str, arguments: int = 0) -> Any:
        """What the library lacks is in the C library."""
        module, register = self.b.module, llvm_type(self._size_type)
        signature = ir.FunctionType(register, [register] * arguments)
        return module.globals.get(name) or ir.Function(module, signature, name)

    def invoke(self, name: str, *arguments: Index) -> Value:
        function = self.declared(name, len(arguments))
        pairs = zip(arguments, function.args, strict=True)
        raw = [self.b.trunc(self.index(given).raw, taken.type) for given, taken in pairs]
        return Value(self.b, self.b.zext(self.b.call(function, raw), _WORD), "int64")

    def clear(self, target: Value, nbytes: Index) -> None:
        self._move("memset.p0", target, _BYTE(0), nbytes)

    def copy(self, target: Value, source: Value, nbytes: Index) -> None:
        self._move("memcpy.p0.p0", target, self.pointer(source, _BYTE), nbytes)

    def _move(self, name: str, target: Value, source: Any, nbytes: Index) -> None:
        count, is_volatile = self.index(nbytes).cast(self._size_type), llvm_type("bool")(0)
        operands = self.pointer(target, _BYTE), source, count.raw, is_volatile
        call(self.b, f"llvm.{name}.{count.suffix}", ir.VoidType(), *operands)

    def member(self, record: Value, number: int) -> Value:
        """Of a structure of pointers and `size_t`."""
        return self.load(record + number * bytes_of(self._size_type), self._size_type).cast("int64")

    def product(self, factors: Iterable[Index]) -> Value:
        return functools.reduce(operator.mul, factors, self.constant(1))

    def store_words(self, address: Value, words: Iterable[Index]) -> None:
        for number, word in enumerate(words):
            self.store(
                address + number * WORD,
                word if isinstance(word, Value) else self.constant(int(word)),
            )

    def get(self, record: Value, field: Index = 0) -> Value:
        """A word that other threads may write."""
        return record.like(self.b.load_atomic(self._word(record, field), "acquire", WORD))

    def set(self, record: Value, field: Index, value: Index) -> None:
        self.b.store_atomic(self.index(value).raw, self._word(record, field), "release", WORD)

    def exchange(self, record: Value, field: Index, value: int) -> Value:
        at = self._word(record, field)
        return record.like(self.b.atomic_rmw("xchg", at, self.constant(value).raw, "acq_rel"))

    def _word(self, record: Value, field: Index) -> Any:
        return self.pointer(record + field * WORD, _WORD)


def as_int(word: Value) -> Value:
    return word.cast("int32").cast("int64")


class Library:
    """An LLVM module of C functions and their data."""

    def __init__(self, prefix: str, pointer_bytes: int) -> None:
        self.module = ir.Module("bundle")
        self.exported: list[str] = []
        self.routines: list[str] = []  # modules of their own, which no pass may read
        self._prefix, self._pointer_bytes = prefix, pointer_bytes
        self._later: dict[bytes, bytes] = {}  # by the mark that holds their place

    def declare_kernel(self, symbol: str) -> None:
        ir.Function(self.module, ir.FunctionType(_WORD, [_WORD] * 4), symbol)

    def define(
        self,
        name: str,
        data: bytes,
        addresses: Mapping[int, str] | None = None,
        *,
        is_variable: bool = False,
    ) -> None:
        """`addresses` are the offsets in `data` that hold the addresses of other symbols."""
        parts, done = [], 0
        for offset, symbol in sorted((addresses or {}).items()):
            parts += [_bytes(data[done:offset]), self.module.globals[symbol]]
            done = offset + self._pointer_bytes
        if len(data) < _LEAST_FILLED_LATER or addresses:
            parts.append(_bytes(data[done:]))
        else:
            self._later[mark := hashlib.sha256(data).digest()] = data
            parts += [_bytes(mark), ir.ArrayType(_BYTE, len(data) - len(mark))(None)]
        value = ir.Constant.literal_struct(parts)
        defined = ir.GlobalVariable(self.module, value.type, name)
        defined.initializer, defined.align = value, ALIGNMENT
        defined.linkage, defined.global_constant = "internal", not is_variable

    def define_code(self, name: str, code: bytes, arguments: int) -> None:
        """A function of x86-64 machine code, which takes its arguments as on Linux."""
        function = ir.Function(self.module, ir.FunctionType(_WORD, [_WORD] * arguments), name)
        function.calling_convention = "x86_64_sysvcc"
        self.routines.append(
            f'define x86_64_sysvcc i64 @"{name}"({", ".join(["i64"] * arguments)}) naked nounwind '
            f"prologue {_bytes(code)} {{ unreachable }}"
        )

    def filled(self, image: bytes) -> bytes:
        """The module's object, with its large constants in their places."""
        for mark, data in self._later.items():
            start = image.index(mark)
            image = b"".join((memoryview(image)[:start], data, image[start + len(data) :]))
        return image

    @contextlib.contextmanager
    def function(self, name: str, arguments: int, *, public: bool = False) -> Iterator[Body]:
        """It returns 0 if it runs to its end. A public one gets the bundle's prefix."""
        if public:
            name = f"{self._prefix}_{name}"
            self.exported.append(name)
        registers = [ir.IntType(8 * self._pointer_bytes)] * arguments
        function = ir.Function(self.module, ir.FunctionType(_INT, registers), name)
        body = Body(function, self._pointer_bytes)
        yield body
        if not body.b.block.is_terminated:
            body.leave(Status.OK)


def _bytes(data: bytes) -> Any:
    return ir.ArrayType(_BYTE, len(data))(bytearray(data))
