"""The ways to combine many values into one, shared by pooling and reductions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from relayq.ir import Node
from relayq.kernels.common.values import Value, constant
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import qnn
from relayq.ops.reductions import highest, lowest

Kind = Literal["max", "min", "sum", "mean", "prod"]


@dataclass(frozen=True)
class Reducer:
    kind: Kind
    dtype: str  # of the values

    @staticmethod
    def supports(kind: Kind, node: Node) -> bool:
        if kind == "mean":
            types = (node.inputs[0].dtype, node.dtype)
            return types in (("float32",) * 2, ("float64",) * 2, ("uint8", "int32"))
        return node.dtype != "float16"

    @property
    def averages_codes(self) -> bool:
        return self.kind == "mean" and self.dtype == "uint8"

    @property
    def neutral(self) -> float:
        extreme = {"max": lowest, "min": highest}.get(self.kind)
        return extreme(self.dtype) if extreme else int(self.kind == "prod")

    @property
    def long_dtype(self) -> str:
        """The type in which partial results are combined: a long sum neither drifts nor wraps."""
        if self.averages_codes:
            return "int64"
        return "float64" if self.kind in ("sum", "mean") and self.dtype == "float32" else self.dtype

    def start(self, v: Builder, lanes: int | None = None) -> Value:
        return self.widen(v.constant(self.neutral, self.dtype, lanes))

    def widen(self, x: Value) -> Value:
        return x.cast("int32") if self.averages_codes else x

    def combine(self, v: Builder, a: Value, b: Value) -> Value:
        if self.kind in ("sum", "mean"):
            return a + b
        if self.kind == "prod":
            return a * b
        return VectorMath(v).maximum(a, b) if self.kind == "max" else VectorMath(v).minimum(a, b)

    def finish(self, total: Value, divisor: Value, zero_codes: Value) -> Value:
        """`zero_codes` is the zero point times the number of codes that were summed."""
        if self.averages_codes:
            count = divisor.maximum(1).cast("int64")
            # 256 more for each code keeps the sum positive, and is taken off the quotient.
            raised = total.cast("int64") + (count * 256 - zero_codes)
            quotient = _divide(raised * (2 << qnn.AVERAGE_BITS) + count, count * 2)
            return quotient.cast("int32") - (256 << qnn.AVERAGE_BITS)
        result = total / divisor.cast(total.dtype) if self.kind == "mean" else total
        return result.cast(self.dtype)


def _divide(x: Value, divisor: Value) -> Value:
    """The floor of a quotient below 2**17, by one divisor below 2**35. Vectors have no division.

    The reciprocal is rounded down, so each estimate falls short, and the second by at most 1.
    """
    bits = 45
    reciprocal = constant(x.b, 1 << bits, "int64") // divisor
    quotient = x * reciprocal >> bits
    quotient += (x - quotient * divisor) * reciprocal >> bits
    return quotient + (x - quotient * divisor >= divisor).cast("int64")
