"""NumPy's functions, and memory, as code for a GPU: the `m` of an operator's formula.

A function that is missing here raises `NotImplementedError`, and its operator is interpreted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from relayq.kernels.common.values import Operand, Value, bytes_of, call, constant, llvm_type
from relayq.kernels.cuda.kernel import CHUNK, PACK

GLOBAL, SHARED = 1, 3  # NVVM's address spaces
_SAME_NAMES = "sqrt floor ceil rint exp expm1 log erf tanh sin cos tan sinh cosh fmod"
# NumPy's names for the functions of libdevice.
_LIBDEVICE = {
    **{name: name for name in _SAME_NAMES.split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "power": "pow",
}
_REGISTERS = {"int32": "r", "int64": "l", "float32": "f", "float64": "d"}


class _Builder:
    """llvmlite's builder, but for two instructions."""

    def __init__(self, m: Formulas, b: Any) -> None:
        self._m = m
        self._b = b

    def __getattr__(self, name: str) -> Any:
        return getattr(self._b, name)

    def fmul(self, a: Any, b: Any) -> Any:
        """NVVM would fuse a plain product with a sum, and round once where NumPy rounds twice."""
        bits = 32 if getattr(a.type, "element", a.type) == ir.FloatType() else 64
        factors = (Value(self, x, f"float{bits}") for x in (a, b))
        return self._m.each_lane(self._m.instruction(f"mul.rn.f{bits}"), *factors).raw

    def fneg(self, x: Any) -> Any:
        """The LLVM inside NVVM is older than this instruction."""
        return self._b.fsub(x.type(-0.0), x)


class Formulas:
    """Until it is given a place to `write_to`, its code goes nowhere."""

    # Whether what a kernel reads stays the same for as long as any of its blocks exists.
    reads_are_fixed = True

    def __init__(self) -> None:
        self.write_to(None)

    def write_to(self, b: Any) -> None:
        if b is None:
            function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
            b = ir.IRBuilder(function.append_basic_block())
        self.b = _Builder(self, b)

    # Packs

    def constant(self, number: float, dtype: str, width: int = 1) -> Value:
        return self.repeat(constant(self.b, number, dtype), width)

    def constant_index(self, number: int) -> Value:
        return self.constant(number, "int64")

    def index(self, x: Value) -> Value:
        """An integer from memory, as one that addresses can be made of."""
        return x.cast("int64")

    def repeat(self, x: Value, width: int) -> Value:
        return self.pack([x] * width)

    def lanes(self, x: Value) -> list[Value]:
        return [x.lane(i) for i in range(x.lanes)] if x.lanes else [x]

    def pack(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        raw = llvm_type(lanes[0].dtype, len(lanes))(ir.Undefined)
        for i, lane in enumerate(lanes):
            raw = self.b.insert_element(raw, lane.raw, ir.IntType(32)(i))
        return lanes[0].like(raw)

    def each_lane(self, function: Callable[..., Value], *inputs: Value) -> Value:
        width = max(x.lanes or 1 for x in inputs)
        spread = (self.lanes(x) if x.lanes else [x] * width for x in inputs)
        return self.pack(list(map(function, *spread)))

    def instruction(self, name: str) -> Callable[..., Value]:
        """A PTX instruction on single numbers, whose result has the type of the last."""

        def apply(*inputs: Value) -> Value:
            text = f"{name} {', '.join(f'${i}' for i in range(len(inputs) + 1))};"
            return inputs[-1].like(self.assembly(text, inputs, inputs[-1].dtype))

        return apply

    def assembly(
        self, text: str, inputs: Sequence[Value], *outputs: str, ordered: bool = False
    ) -> Any:
        """With `ordered` it keeps its place among branches and accesses to memory."""
        kinds = list(map(llvm_type, outputs)) or [ir.VoidType()]
        returns = kinds[0] if len(kinds) == 1 else ir.LiteralStructType(kinds)
        registers = [f"={_REGISTERS[dtype]}" for dtype in outputs]
        registers += [_REGISTERS[x.dtype] for x in inputs] + ["~{memory}"] * ordered
        signature = ir.FunctionType(returns, [x.raw.type for x in inputs])
        code = ir.InlineAsm(signature, text, ",".join(registers), side_effect=ordered)
        attrs = ("convergent",) if ordered else ("readnone",)
        return self.b.call(code, [x.raw for x in inputs], attrs=(*attrs, "nounwind"))

    # Memory. An access must be aligned to its whole size, or to 16 bytes.

    def load(self, address: Value, dtype: str, width: int = 1, space: int = GLOBAL) -> Value:
        if dtype == "bool":
            return self.load(address, "uint8", width).cast("bool")
        if bytes_of(dtype) == 1 and width >= PACK:  # NVVM would move the bytes one by one
            return self._bytes(self.load(address, "int32", width // PACK, space), dtype)
        kind = llvm_type(dtype, width if width > 1 else None)
        pointer = self.b.inttoptr(address.raw, kind.as_pointer(space))
        raw = self.b.load(pointer, align=min(width * bytes_of(dtype), CHUNK))
        if space == GLOBAL and self.reads_are_fixed:
            raw.set_metadata("invariant.load", self.b.module.add_metadata([]))
        return Value(self.b, raw, dtype)

    def load_index(self, address: Value, dtype: str = "int64") -> Value:
        return self.index(self.load(address, dtype))

    def store(self, address: Value, x: Value, space: int = GLOBAL) -> None:
        x = x.cast("uint8") if x.dtype == "bool" else x
        x = self._words(x) if bytes_of(x.dtype) == 1 and (x.lanes or 1) >= PACK else x
        pointer = self.b.inttoptr(address.raw, x.raw.type.as_pointer(space))
        self.b.store(x.raw, pointer, align=min((x.lanes or 1) * bytes_of(x.dtype), CHUNK))

    def _bytes(self, words: Value, dtype: str) -> Value:
        kind = llvm_type(dtype, PACK * (words.lanes or 1))
        return words.like(self.b.bitcast(words.raw, kind), dtype)

    def _words(self, x: Value) -> Value:
        count = (x.lanes or 1) // PACK
        kind = llvm_type("int32", count if count > 1 else None)
        words = x.like(self.b.bitcast(x.raw, kind), "int32")
        return self.each_lane(self.instruction("mov.b32"), words)  # or NVVM sees the bytes again

    def store_if(self, condition: Value, address: Value, word: Value, space: int = GLOBAL) -> None:
        with self.b.if_then(condition.raw):
            self.store(address, word, space)

    def table(self, address: Value) -> Value:
        """256 bytes, for `take`."""
        return address

    def take(self, table: Value, codes: Value) -> Value:
        return self.each_lane(lambda code: self.load(table + code.cast("int64"), "uint8"), codes)

    # Arithmetic

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in _LIBDEVICE:
            raise NotImplementedError(name)
        return functools.partial(self._libdevice, _LIBDEVICE[name])

    def _libdevice(self, name: str, x: Value, *others: Operand) -> Value:
        if not x.is_float:
            raise NotImplementedError(f"{name} of {x.dtype}")
        symbol = f"__nv_{name}{'f' if x.dtype == 'float32' else ''}"

        def apply(*inputs: Value) -> Value:
            return x.like(call(self.b, symbol, llvm_type(x.dtype), *(y.raw for y in inputs)))

        return self.each_lane(apply, x, *(x.pair(y)[1] for y in others))

    def sigmoid(self, x: Value) -> Value:
        return 1 / (1 + self._libdevice("exp", -x))

    def normal_tail(self, x: Value) -> Value:
        return self._libdevice("erfc", x * math.sqrt(0.5)) * 0.5

    def fma(self, a: Value, b: Value, total: Value) -> Value:
        return self.each_lane(self.instruction("fma.rn.f32"), a, b, total)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return condition.select(a, b)

    def equal(self, a: Value, b: Operand) -> Value:
        return a.equals(b)

    def isnan(self, x: Value) -> Value:
        return ~x.equals(x)

    def zeros_like(self, x: Value) -> Value:
        return self.constant(0, x.dtype, x.lanes or 1)

    def abs(self, x: Value) -> Value:
        return self._libdevice("fabs", x) if x.is_float else (x < 0).select(-x, x)

    def maximum(self, a: Value, b: Operand) -> Value:
        a, b = a.pair(b)
        return ((a < b) | self.isnan(b)).select(b, a)

    def minimum(self, a: Value, b: Operand) -> Value:
        a, b = a.pair(b)
        return ((a > b) | self.isnan(b)).select(b, a)

    def divide(self, a: Value, b: Value) -> Value:
        if a.is_float:
            return a / b
        # By magnitudes, as LLVM leaves the lowest integer over -1 undefined.
        magnitude = self.abs(a) // self.abs(b.equals(0).select(1, b))
        return b.equals(0).select(0, ((a < 0) ^ (b < 0)).select(-magnitude, magnitude))

    def cast(self, x: Value, dtype: str) -> Value:
        if not x.is_float or dtype.startswith(("float", "bool")):
            return x.cast(dtype)
        # LLVM leaves a float that does not fit undefined; this instruction saturates.
        wide = "int64" if dtype in ("int64", "uint64", "uint32") else "int32"
        target = f"{'u' if dtype == 'uint64' else 's'}{wide[3:]}"
        text = f"cvt.rzi.{target}.f{x.dtype[5:]} $0, $1;"
        return self.each_lane(lambda y: y.like(self.assembly(text, [y], wide), wide), x).cast(dtype)

    def saturate(self, x: Value, dtype: str) -> Value:
        if (x.dtype, dtype) == ("int32", "uint8") and (x.lanes or 1) >= PACK:
            lanes, word = self.lanes(x), self.instruction("cvt.pack.sat.u8.s32.b32")
            fours = (lanes[i : i + PACK] for i in range(0, len(lanes), PACK))
            words = [word(b, a, word(d, c, self.zeros_like(a))) for a, b, c, d in fours]
            return self._bytes(self.pack(words), dtype)
        source, target = np.iinfo(x.dtype), np.iinfo(dtype)
        limited = x.maximum(max(source.min, target.min)).minimum(min(source.max, target.max))
        return limited.cast(dtype)

    def round_to_bytes(self, x: Value, offset: Value) -> Value:
        return self.saturate(self._nearest(x, 2**9) + offset.cast("int32"), "uint8")

    def round_to_int16(self, x: Value, offset: Value, bounds: tuple[int, int]) -> Value:
        codes = self._nearest(x, 2**17) + offset.cast("int32")
        return codes.maximum(bounds[0]).minimum(bounds[1]).cast("int16")

    def _nearest(self, x: Value, limit: int) -> Value:
        # The conversion turns NaN into 0.
        text = f"cvt.rni.s32.f{x.dtype[5:]} $0, $1;"
        steps = self.each_lane(lambda y: y.like(self.assembly(text, [y], "int32"), "int32"), x)
        return steps.maximum(-limit).minimum(limit)
