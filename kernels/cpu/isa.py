"""Instruction sets. Each has its microkernels, and what else portable vector code does badly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from relayq.kernels.common.values import Value, call
from relayq.kernels.cpu.avx2 import avx2
from relayq.kernels.cpu.avx2_bytes import Avx2Bytes
from relayq.kernels.cpu.builder import Builder, intrinsic
from relayq.kernels.cpu.int4 import Avx2Int4, Int4
from relayq.kernels.cpu.microkernel import Microkernel
from relayq.kernels.cpu.neon_bytes import BytePairs, I8mmBytes, byte_products, neon, widened_pairs

FLOAT, SHORT = 4, 2  # the bytes of a float32 and of an int16
_WHOLE_SYSTEM = 15  # the scope of an Arm barrier


@dataclass(frozen=True)
class Isa:
    """The portable path: plain 128-bit LLVM vectors, for any processor.

    A subclass sets `name`, `architecture` and `required`, and joins `INSTRUCTION_SETS`. It
    overrides only what it has an instruction for: `dot_bytes` for four products of bytes,
    `dot_int16` for two of int16, or `add_pairs`, of which both are made here.
    """

    name: ClassVar[str] = "generic"
    architecture: ClassVar[str | None] = None  # None for the machine's own
    # In LLVM's names. `relayq/runtime/features.py` must know how to detect each.
    required: ClassVar[frozenset[str]] = frozenset()
    # Used where the processor has them.
    optional: ClassVar[frozenset[str]] = frozenset({"sse2", "sse4.1", "f16c", "neon"})
    tuning: ClassVar[tuple[str, ...]] = ()  # advice to LLVM, which needs nothing of the processor
    lanes: ClassVar[int] = 4  # 32-bit lanes in a vector register
    # The smallest element that loads and stores can be masked to; others go through the stack.
    masked_bytes: ClassVar[float] = math.inf
    picks_lanes: ClassVar[bool] = False  # whether it has `pick_lanes`
    has_long_products: ClassVar[bool] = True  # of 128 bits, with no call to a library
    interleaved: ClassVar[int] = 1  # the most vectors that go through a long formula side by side
    # For matrix products, by the format of the inputs.
    for_floats: ClassVar[Microkernel] = Microkernel("float32", tile_rows=(8, 5))
    for_bytes: ClassVar[Microkernel] = Microkernel("uint8", tile_rows=(6, 4), cost=5.5)
    for_int16: ClassVar[Microkernel] = Microkernel("int16", tile_rows=(6, 4), cost=2)
    depthwise_weights: ClassVar[str] = "int8"  # int16 takes `dot_int16`
    # `dot_bytes` takes this from every code. Packed weights add it back.
    code_offset: ClassVar[int] = 0

    features: tuple[str, ...]

    def microkernel(self, dtype: str) -> Microkernel:
        offered = (self.for_floats, self.for_bytes, self.for_int16)
        return next(each for each in offered if each.dtype == dtype)

    def for_int4(self, dtype: str) -> Int4:
        """For packed weights, and inputs of this type."""
        return Int4(dtype, self.microkernel(dtype).tile_rows)

    def tiles(self, dtype: str) -> dict[int, int]:
        """The rows of a matrix tile, by its width in vectors."""
        return dict(enumerate(self.microkernel(dtype).tile_rows, 1))

    def usual_tile(self, dtype: str) -> tuple[int, int]:
        """The vectors and the rows for a width that is not known. Most are a power of two."""
        return max(tile for tile in self.tiles(dtype).items() if tile[0].bit_count() == 1)

    @property
    def has_float16(self) -> bool:
        return "f16c" in self.features or "neon" in self.features

    def dot(self, total: Value, inputs: Value, weights: Value) -> Value:
        """Add to each lane one float product, or four of bytes. No set need override it."""
        if total.is_float:
            return inputs.multiply_add(weights, total)
        return self.dot_bytes(total, inputs.splat(total.lanes), weights)

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        """Add to each lane four products of uint8 codes and int8 weights, exactly."""
        # Widen even and odd bytes in place. A tile shares this work between rows and columns.
        a, w = codes.view("uint16"), weights.view("int16")
        even = self.add_pairs((a & 255).view("int16"), w << 8 >> 8)
        return total + even + self.add_pairs((a >> 8).view("int16"), w >> 8)

    def dot_int16(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each lane two products of int16."""
        return total + self.add_pairs(a.view("int16"), b.view("int16"))

    def add_pairs(self, a: Value, b: Value) -> Value:
        """Sums of neighbouring products, spelled so that LLVM finds the one instruction for it."""
        products = a.cast("int32") * b.cast("int32")
        lanes = products.lanes or 0
        return products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))

    def saturate_to_bytes(self, x: Value) -> Value:
        return x.maximum(0).minimum(255).cast("uint8")

    def look_up(self, v: Builder, table: Value, codes: Value) -> Value:
        """Each code's entry in the 256 bytes at `table`."""
        assert codes.lanes is not None
        staged = v.scratch(codes.lanes)
        v.store(staged, codes)
        with v.loop(0, codes.lanes) as lane:
            code = v.load(staged + lane, "uint8").cast("int64")
            v.store(staged + lane, v.load(table + code, "uint8"))
        return v.load(staged, "uint8", codes.lanes)

    def pick_lanes(self, table: Value, indices: Value) -> Value:
        """The float in `table` that the low bits of each index name."""
        raise NotImplementedError

    def pause(self, v: Builder) -> None:
        """Tell the core that this thread is spinning."""
        if "sse2" in self.features:
            call(v.b, "llvm.x86.sse2.pause", ir.VoidType())
        elif "neon" in self.features:  # `yield` takes no time on most cores, and a barrier does
            call(v.b, "llvm.aarch64.isb", ir.VoidType(), v.constant(_WHOLE_SYSTEM, "int32").raw)


@dataclass(frozen=True)
class Avx2(Isa):
    name = "avx2"
    architecture = "x86_64"
    required = frozenset({"sse2", "avx2", "bmi2", "fma", "f16c"})
    optional: ClassVar[frozenset[str]] = frozenset()
    lanes = 8
    masked_bytes = 4
    interleaved = 8
    for_floats = Microkernel("float32", tile_rows=(8, 6, 4))
    for_bytes: ClassVar[Microkernel] = Avx2Bytes("uint8", tile_rows=(8, 4), cost=4)
    for_int16 = Microkernel("int16", tile_rows=(8, 6), cost=2)
    depthwise_weights = "int16"

    def for_int4(self, dtype: str) -> Int4:
        is_saturating = dtype == "uint8" and isinstance(self.for_bytes, Avx2Bytes)
        return Avx2Int4(dtype, tile_rows=(8, 6)) if is_saturating else super().for_int4(dtype)

    def look_up(self, v: Builder, table: Value, codes: Value) -> Value:
        """A shuffle picks from 16 entries, by the low half of a code. The high half picks that."""
        if not codes.lanes or codes.lanes > 32:
            return super().look_up(v, table, codes)
        wide = codes.shuffle([lane % codes.lanes for lane in range(32)])
        rows = (
            v.load(table + at, "uint8", 16).shuffle([*range(16)] * 2) for at in range(0, 256, 16)
        )
        picks = [avx2("pshuf.b", "uint8", row, wide & 15) for row in rows]
        for bit in range(4, 8):
            is_set = (wide.view("int16") << 7 - bit).view("int8") < 0
            picks = list(map(is_set.select, picks[1::2], picks[::2]))
        return picks[0].part(0, codes.lanes)

    def dot_int16(self, total: Value, a: Value, b: Value) -> Value:
        return total + avx2("pmadd.wd", "int32", a.view("int16"), b.view("int16"))


@dataclass(frozen=True)
class AvxVnni(Avx2):
    name = "avxvnni"
    required = Avx2.required | {"avxvnni"}
    tuning = ("fast-dpwssd",)  # or it is split into a product and a sum
    for_bytes = Microkernel("uint8", tile_rows=(8, 6, 4))
    for_int16 = Microkernel("int16", tile_rows=(8, 6, 4))
    depthwise_weights = "int8"

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        name = f"vpdpbusd.{32 * self.lanes}"
        return _x86(name, "int32", total, codes.view("uint8"), weights.view("int8"))

    def dot_int16(self, total: Value, a: Value, b: Value) -> Value:
        return _x86(f"vpdpwssd.{32 * self.lanes}", "int32", total, a.view("int16"), b.view("int16"))


@dataclass(frozen=True)
class Avx512Vnni(AvxVnni):
    name = "avx512vnni"
    required = Avx2.required | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
    optional = frozenset({"avx512vbmi"})
    lanes = 16
    masked_bytes = 1
    picks_lanes = True
    interleaved = 1
    for_floats = Microkernel("float32", tile_rows=(8, 8, 8, 6))
    for_bytes = Microkernel("uint8", tile_rows=(8, 8, 8, 6))
    for_int16 = Microkernel("int16", tile_rows=(8, 8, 8, 6))

    def saturate_to_bytes(self, x: Value) -> Value:
        if x.lanes not in (32, 48, 64):
            return super().saturate_to_bytes(x)
        a, b, c, d = (x.part(min(start, x.lanes - 16), 16) for start in range(0, 64, 16))
        low = _x86("packssdw.512", "int16", a, b)
        high = _x86("packssdw.512", "int16", c, d) if x.lanes > 32 else low
        # Packing works within each quarter of a register, so groups of four come out transposed.
        groups = _x86("packuswb.512", "uint8", low, high).view("int32")
        ordered = groups.shuffle([4 * (i % 4) + i // 4 for i in range(16)])
        return ordered.view("uint8").part(0, x.lanes)

    def look_up(self, v: Builder, table: Value, codes: Value) -> Value:
        if "avx512vbmi" not in self.features or not codes.lanes or codes.lanes > 64:
            return super().look_up(v, table, codes)
        wide = codes.shuffle([lane % codes.lanes for lane in range(64)])
        a, b, c, d = (v.load(table + start, "uint8", 64) for start in range(0, 256, 64))
        low, high = (_x86("vpermi2var.qi.512", "uint8", x, wide, y) for x, y in ((a, b), (c, d)))
        return (wide < 128).select(low, high).part(0, codes.lanes)

    def pick_lanes(self, table: Value, indices: Value) -> Value:
        return _x86("permvar.si.512", "int32", table.view("int32"), indices).view("float32")


@dataclass(frozen=True)
class Neon(Isa):
    """Its products take signed bytes on both sides, so the codes are moved down by 128."""

    name = "neon"
    architecture = "aarch64"
    required = frozenset({"neon"})
    optional = frozenset()
    for_floats = Microkernel("float32", tile_rows=(8, 8, 8, 6))
    for_bytes: ClassVar[Microkernel] = BytePairs("uint8", tile_rows=(8, 8, 6, 4), cost=3.75)
    for_int16 = Microkernel("int16", tile_rows=(8, 8, 7, 6), cost=4)
    code_offset = 128

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        products = byte_products(codes.view("int8") ^ -128, weights.view("int8"))
        return total + neon("addp.v4i32", "int32", *map(widened_pairs, products))

    def dot_int16(self, total: Value, a: Value, b: Value) -> Value:
        products = a.view("int16").cast("int32") * b.view("int16").cast("int32")
        return total + neon("addp.v4i32", "int32", products.part(0, 4), products.part(4, 4))


@dataclass(frozen=True)
class NeonDot(Neon):
    name = "neon-dot"
    required = Neon.required | {"dotprod"}
    for_bytes = Microkernel("uint8", tile_rows=(8, 8, 7, 6))

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        signed = codes.view("int8") ^ -128
        return neon("sdot.v4i32.v16i8", "int32", total, signed, weights.view("int8"))


@dataclass(frozen=True)
class NeonI8mm(NeonDot):
    """Its products take unsigned codes as they are."""

    name = "neon-i8mm"
    required = NeonDot.required | {"i8mm"}
    for_bytes = I8mmBytes("uint8", tile_rows=(8, 8, 8, 6))
    code_offset = 0

    def dot_bytes(self, total: Value, codes: Value, weights: Value) -> Value:
        return neon("usdot.v4i32.v16i8", "int32", total, codes.view("uint8"), weights.view("int8"))


def _x86(name: str, dtype: str, *operands: Value) -> Value:
    """An intrinsic whose name ends in the bits of its result."""
    return intrinsic(f"llvm.x86.avx512.{name}", int(name[-3:]), dtype, operands)


# Best first: the target "cpu" is the first whose required features the processor has.
INSTRUCTION_SETS: tuple[type[Isa], ...] = (Avx512Vnni, AvxVnni, Avx2, NeonI8mm, NeonDot, Neon, Isa)
