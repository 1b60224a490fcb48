"""C functions, written with the builder that kernels use."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir

from relayq.kernels.common.values import Value, llvm_type
from relayq.kernels.cpu.builder import Builder, Index
from relayq.kernels.cpu.isa import Isa
from relayq.runtime.abi import WORD

_INT, _WORD = llvm_type("int32"), llvm_type("int64")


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

    def __init__(self, function: Any) -> None:
        super().__init__(ir.IRBuilder(function.append_basic_block()), [_WORD(0)] * 4, Isa(()))
        self.given = [Value(self.b, raw, "int64") for raw in function.args]

    def leave(self, result: Index) -> None:
        self.b.ret(self.b.trunc(self.index(result).raw, _INT))

    def leave_if(self, condition: Value, result: Index) -> None:
        with self.when(condition):
            self.leave(result)

    def address_of(self, symbol: str) -> Value:
        """Of something in the same object."""
        module = self.b.module
        if symbol not in module.globals:
            # llvmlite has no field for visibility, which LLVM writes in this one's place.
            ir.GlobalVariable(module, llvm_type("uint8"), symbol).storage_class = "hidden"
        return Value(self.b, self.b.ptrtoint(module.globals[symbol], _WORD), "int64")

    def function_address(self, name: str, arguments: int = 0) -> Value:
        """Of a function that may be in the C library."""
        module, signature = self.b.module, ir.FunctionType(_WORD, [_WORD] * arguments)
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.b, self.b.ptrtoint(function, _WORD), "int64")

    def invoke(self, name: str, *arguments: Index) -> Value:
        return self.call(self.function_address(name, len(arguments)), *arguments)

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
    def __init__(self, prefix: str) -> None:
        self.module = ir.Module("bundle")
        self.exported: list[str] = []
        self._prefix = prefix

    @contextlib.contextmanager
    def function(self, name: str, arguments: int, *, public: bool = False) -> Iterator[Body]:
        """It returns 0 if it runs to its end. A public one gets the bundle's prefix."""
        if public:
            name = f"{self._prefix}_{name}"
            self.exported.append(name)
        function = ir.Function(self.module, ir.FunctionType(_INT, [_WORD] * arguments), name)
        function.attributes.add("nounwind")
        body = Body(function)
        yield body
        if not body.b.block.is_terminated:
            body.leave(Status.OK)
