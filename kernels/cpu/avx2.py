"""AVX2's own instructions."""

from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import intrinsic


def avx2(name: str, dtype: str, *operands: Value) -> Value:
    return intrinsic(f"llvm.x86.avx2.{name}", 256, dtype, operands)


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """`vpmaddubsw`: the sums of neighbouring products, which saturate at 16 bits."""
    return avx2("pmadd.ub.sw", "int16", unsigned.view("uint8"), signed.view("int8"))


def widened(shorts: Value, factor: int = 1) -> Value:
    """The sum of each word's halves, times a factor."""
    return avx2("pmadd.wd", "int32", *shorts.view("int16").pair(factor))
