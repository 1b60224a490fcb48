"""Cortex-M cores. Each has a product of bytes, and says how many sums its registers hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from relayq.kernels.common.values import Value, bytes_of, call, llvm_type
from relayq.kernels.mcu.builder import WORD, Builder


@dataclass(frozen=True)
class Product:
    """One multiplication at a time, for any core and any type of input."""

    dtype: str  # of the inputs as they lie: int8, int16 or float32

    unit: ClassVar[int] = 1  # values of the depth in one step
    tile: ClassVar[tuple[int, int]] = (1, 4)  # rows and columns
    unroll: ClassVar[int] = 4
    lanes: ClassVar[int | None] = None  # of the sums that an epilogue takes together
    copy_bytes: ClassVar[int] = 1

    @property
    def weights(self) -> str:
        return "float32" if self.dtype == "float32" else "int8"

    @property
    def sums(self) -> str:
        return "float32" if self.dtype == "float32" else "int32"

    def operand(self, v: Builder, address: Value, dtype: str, is_aligned: bool) -> Any:
        """A step of a row or of a column, in the form that `add` takes."""
        return v.read(address, dtype).cast(self.sums)

    def add(self, total: Value, inputs: Any, weights: Any) -> Value:
        return total + inputs * weights  # type: ignore[no-any-return]

    def add_each(self, v: Builder, totals: Sequence[Value], x: Value, w: Value) -> list[Value]:
        """For a depthwise layer: the next channels at these addresses, each to its own sum."""
        sides = (x, self.dtype), (w, self.weights)
        results = []
        for n, total in enumerate(totals):
            a, b = (v.read(at + n * bytes_of(kind), kind, total.lanes) for at, kind in sides)
            results.append(total + a.cast(self.sums) * b.cast(self.sums))
        return results


@dataclass(frozen=True)
class DspProduct(Product):
    """`sxtb16` widens the even or the odd bytes of a word, and `smlad` adds two products."""

    unit = copy_bytes = WORD
    tile = (2, 2)

    def operand(self, v: Builder, address: Value, dtype: str, is_aligned: bool) -> Any:
        word = v.read(address, "int32", align=WORD if is_aligned else 1)
        return [_arm("sxtb16", x) for x in (word, word.intrinsic("fshr", word, v.constant(8)))]

    def add(self, total: Value, inputs: Any, weights: Any) -> Value:
        for a, b in zip(inputs, weights, strict=True):
            total = _arm("smlad", a, b, total)
        return total

    def add_each(self, v: Builder, totals: Sequence[Value], x: Value, w: Value) -> list[Value]:
        if len(totals) < WORD:
            return super().add_each(v, totals, x, w)
        a, b = (self.operand(v, at, "int8", is_aligned=False) for at in (x, w))
        names = ("smlabb", "smlabb", "smlatt", "smlatt")
        return [_arm(names[n], a[n % 2], b[n % 2], total) for n, total in enumerate(totals)]


@dataclass(frozen=True)
class HeliumProduct(Product):
    """`vmladava` adds sixteen products to a sum in an ordinary register."""

    unit = copy_bytes = 16
    lanes = 4

    def operand(self, v: Builder, address: Value, dtype: str, is_aligned: bool) -> Any:
        return v.read(address, "int8", self.unit)

    def add(self, total: Value, inputs: Any, weights: Any) -> Value:
        flags = [total.like(llvm_type("int32")(0))] * 3  # signed, adding, and not exchanged
        return _arm("mve.vmldava.v16i8", *flags, total, inputs, weights)


def _arm(name: str, *operands: Value) -> Value:
    raw = (x.raw for x in operands)
    return operands[0].like(call(operands[0].b, f"llvm.arm.{name}", llvm_type("int32"), *raw))


@dataclass(frozen=True)
class Core:
    name: str
    architecture: str  # as LLVM's triples spell it
    for_bytes: type[Product]
    features: tuple[str, ...] = ()
    fpu: str | None = None  # the least that a core of this name has, if it has one

    def product(self, dtype: str) -> Product:
        return self.for_bytes("int8") if dtype == "uint8" else Product(dtype)


CORES = {
    core.name: core
    for core in (
        Core("cortex-m0plus", "thumbv6m", Product, ("strict-align",)),
        Core("cortex-m4", "thumbv7em", DspProduct, ("dsp",), "vfp4d16sp"),
        Core("cortex-m7", "thumbv7em", DspProduct, ("dsp",), "fp-armv8d16sp"),
        Core("cortex-m33", "thumbv8m.main", DspProduct, ("dsp",), "fp-armv8d16sp"),
        Core(
            "cortex-m55", "thumbv8.1m.main", HeliumProduct, ("dsp", "lob", "mve"), "fp-armv8d16sp"
        ),
    )
}
