"""Instruction sets with 32-bit addresses. Only bundles use them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from relayq.kernels.common.values import Value, concatenate
from relayq.kernels.cpu.builder import Builder, intrinsic
from relayq.kernels.cpu.isa import Isa


@dataclass(frozen=True)
class Armv7(Isa):
    """Its products take signed bytes on both sides, so the codes are moved down by 128."""

    name = "armv7"
    architecture = "arm"
    required = frozenset({"neon"})
    code_offset = 128

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        a, w = codes.view("int8") ^ -128, weights.view("int8")
        halves = (_neon("vmulls.v8i16", 128, "int16", a.part(n, 8), w.part(n, 8)) for n in (0, 8))
        return total + _neighbours(_neon("vpaddls.v4i32.v8i16", 128, "int32", x) for x in halves)

    def add_pairs(self, a: Value, b: Value) -> Value:
        halves = ((a.part(n, 4), b.part(n, 4)) for n in (0, 4))
        return _neighbours(_neon("vmulls.v4i32", 128, "int32", *half) for half in halves)

    def pause(self, v: Builder) -> None:
        pass


def _neighbours(vectors: Iterable[Value]) -> Value:
    """The sums of each two lanes, side by side."""
    sums = [_neon("vpadd.v2i32", 64, "int32", x.part(0, 2), x.part(2, 2)) for x in vectors]
    return concatenate(sums)


def _neon(name: str, bits: int, dtype: str, *operands: Value) -> Value:
    return intrinsic(f"llvm.arm.neon.{name}", bits, dtype, operands)


@dataclass(frozen=True)
class Wasm(Isa):
    name = architecture = "wasm32"
    required = frozenset({"bulk-memory", "nontrapping-fptoint", "sign-ext", "simd128"})
    has_long_products = False

    def add_pairs(self, a: Value, b: Value) -> Value:
        return intrinsic("llvm.wasm.dot", 128, "int32", (a, b))
