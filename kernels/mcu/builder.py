"""The builder for a 32-bit core, and the tensors that its kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from relayq.ir import Array, fixed
from relayq.kernels.common.values import Operand, Value, bytes_of, constant, llvm_type
from relayq.kernels.cpu import builder
from relayq.kernels.cpu.builder import Index
from relayq.kernels.cpu.isa import Isa
from relayq.runtime.program import Buffer, Storage
from relayq.runtime.views import View, merge_axes

WORD = 4
POINTER = llvm_type("uint8").as_pointer()
CONSTANTS = "relayq.constants"


class Tensor(NamedTuple):
    """The cores multiply signed bytes, so uint8 codes mostly lie *flipped*: less 128, as int8."""

    view: View
    dtype: str
    is_flipped: bool = False

    @staticmethod
    def of(array: Array) -> Tensor:
        return Tensor(View.of(array), array.dtype.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return fixed(self.view.shape)

    @property
    def is_dense(self) -> bool:
        return self.view.is_contiguous(len(self.shape))

    def seen_as(self, view: View) -> Tensor:
        return self._replace(view=view)


class Constants:
    """All that a program keeps in flash, in order of use. Equal arrays are kept once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def offset_of(self, array: Array) -> int:
        if (data := array.tobytes()) not in self._offsets:
            self._offsets[data] = len(self.data)
            self.data += data + bytes(-len(data) % WORD)
        return self._offsets[data]


class Address(Value):
    """It keeps its pointer beside the number. Only then does LLVM put offsets into the loads."""

    def __init__(self, b: Any, pointer: Any) -> None:
        super().__init__(b, b.ptrtoint(pointer, llvm_type("int32")), "int32")
        self.pointer = pointer

    def __add__(self, other: Operand) -> Value:
        return Address(self.b, self.b.gep(self.pointer, [self.pair(other)[1].raw]))


class Builder(builder.Builder):
    """Writes a function that takes the addresses of some buffers, and returns an `int`."""

    def __init__(self, function: Any, buffers: Sequence[Buffer], constants: Constants) -> None:
        b = ir.IRBuilder(function.append_basic_block())
        super().__init__(b, [llvm_type("int64")(0)] * 4, Isa(()))
        self.given = [
            Address(b, raw) if raw.type == POINTER else Value(b, raw, "int32")
            for raw in function.args
        ]
        self.addresses: Mapping[Buffer, Value] = dict(zip(buffers, self.given, strict=False))
        self._constants = constants

    def constant(self, number: float, dtype: str = "int32", lanes: int | None = None) -> Value:
        return constant(self.b, number, dtype, lanes)

    def table(self, array: Array) -> Value:
        """The address of a constant."""
        module = self.b.module
        if CONSTANTS not in module.globals:
            ir.GlobalVariable(module, llvm_type("uint8"), CONSTANTS)
        return Address(self.b, module.globals[CONSTANTS]) + self._constants.offset_of(array)

    def words(self, count: int) -> Value:
        """The address of so many on the stack."""
        with self.b.goto_entry_block():
            return Address(
                self.b, self.b.bitcast(self.b.alloca(llvm_type("int32"), count), POINTER)
            )

    def pointer(self, address: Value, kind: Any) -> Any:
        if isinstance(address, Address):
            return self.b.bitcast(address.pointer, kind.as_pointer())
        return super().pointer(address, kind)

    def start_of(self, view: View) -> Value:
        is_constant = view.buffer.storage is Storage.CONSTANT
        first = self.table(view.buffer.data) if is_constant else self.addresses[view.buffer]
        return first + fixed([view.offset])[0]

    def row_of(self, view: View, row: Value) -> Value:
        """The address of a row, which is counted through all the axes but the last."""
        sizes, (strides,) = merge_axes(view.shape[:-1], [view.strides[:-1]])
        address = self.start_of(view)
        for size, stride in zip(fixed(sizes[:0:-1]), fixed(strides[:0:-1]), strict=True):
            address, row = address + row % size * stride, row // size
        return address + row * fixed(strides)[0] if sizes else address

    def read(self, address: Value, dtype: str, lanes: int | None = None, align: int = 0) -> Value:
        """By default the address is aligned as an element is."""
        if dtype == "bool":
            return self.read(address, "uint8", lanes).cast("bool")
        at = self.pointer(address, llvm_type(dtype, lanes))
        return Value(self.b, self.b.load(at, align=align or min(bytes_of(dtype), WORD)), dtype)

    def write(self, address: Value, x: Value, align: int = 0) -> None:
        x = x.cast("uint8") if x.dtype == "bool" else x
        at = self.pointer(address, x.raw.type)
        self.b.store(x.raw, at, align=align or min(bytes_of(x.dtype), WORD))

    def element(self, tensor: Tensor, address: Value, lanes: int | None = None) -> Value:
        return flipped(self.read(address, tensor.dtype, lanes), tensor.is_flipped)

    def leave_if(self, condition: Value, result: Index) -> None:
        with self.when(condition):
            self.b.ret(self.index(result).raw)

    def each(self, count: int, unroll: int = 1) -> Iterator[Value]:
        """Runs its `for` body `unroll` times in a loop, and then once for each index left over."""
        looped = count // unroll * unroll if count >= 2 * unroll else 0
        if looped:
            with self.loop(0, looped, unroll) as first:
                yield from (first + skip for skip in range(unroll))
        yield from map(self.constant, range(looped, count))

    def tiles(self, count: int, size: int) -> Iterator[tuple[Value, int]]:
        """The same for whole tiles, and for a last, short one. It gives their starts and sizes."""
        yield from ((index * size, size) for index in self.each(count // size))
        if rest := count % size:
            yield self.constant(count - rest), rest


def flipped(x: Value, is_flipped: bool = True) -> Value:
    """With the top bit of each byte changed."""
    tops = int.from_bytes(b"\x80" * bytes_of(x.dtype), "little")
    return x ^ tops if is_flipped else x


def narrowest(array: Array) -> Array:
    """Integers in the smallest signed type that holds them."""
    if array.dtype.kind == "i":
        for kind in np.iinfo(np.int8), np.iinfo(np.int16), np.iinfo(np.int32):
            if kind.min <= array.min() and array.max() <= kind.max:
                return array.astype(kind.dtype)
    return array
