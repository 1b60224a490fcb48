"""NumPy's functions on vector registers: the `m` of an operator's formula inside a kernel.

A function or an element type that is missing here raises `NotImplementedError`, and the operator
then runs in the interpreter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from relayq.kernels.common.values import Operand, Value, call, llvm_type
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.libm import each_lane

# Rational fits x * P(x*x) / Q(x*x), lowest power first, within 2e-8 of the function up to the
# limit. Beyond it the function is 1 in float32.
_ERF = (
    3.9,
    (1.12837915, 0.189667939, 0.0526682316, 0.00373839457, 0.000285063407, 2.06646608e-06),
    (1.0, 0.501421616, 0.11381942, 0.0149143736, 0.00115738817, 3.82700099e-05),
)
_TANH = (
    9.0,
    (0.999999979, 0.133810233, 0.00349558542, 2.06090405e-05, 1.33546082e-08),
    (1.0, 0.467143389, 0.0258769717, 0.000328563051, 7.7765355e-07),
)
# log2 of the normal tail: within 2e-7 of x times the tail, and 2e-4 of the tail up to x = 5.5.
_LOG2_TAIL = (
    -1.0, -1.15113164, -0.458968957, -0.0531869454, 0.00796656984, -0.000744771862, 3.15016059e-05,
)  # fmt: skip
_PIECES, _PIECES_PER_UNIT = 16, 2.5  # of the normal tail, within the same bounds
# 2**x within 1e-7, for x from -0.5 to 0.5.
_EXP2 = (1.0, 0.693146856, 0.240222377, 0.0555089316, 0.0096717165, 0.00132186822)
_COARSE_EXP2 = (0.999928072, 0.693260987, 0.242611143, 0.0551716704)  # within 8e-5
# (x*x + a*x + b) / (x*x - a*x + b) is within 5e-7 of e**x, for x up to half of log(2).
_PADE = (6.01501953, 12.0301143)
# Adding this to a small float32 rounds it to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_WIDE_ROUNDER = 1.5 * 2**52
# The first part has 30 bits, so its product with the half turns of such an angle is exact.
_PI_HIGH, _PI_LOW, _LARGEST_ANGLE = 843314856 / 2**28, 1.984187159361081e-09, 2.0**22
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))  # within 7e-10 up to pi / 2
_LOG_OF_RATIO = tuple(2 / (2 * k + 1) for k in range(7))  # of (1 + x) / (1 - x), over x

LOG_OF_ZERO = -127 * math.log(2)


def _float_intrinsic(name: str) -> Callable[[VectorMath, Value], Value]:
    return lambda m, x: _require(x, "float32", "float64").intrinsic(name)


def _library(name: str) -> Callable[[VectorMath, Value], Value]:
    return lambda m, x: each_lane(m._v, name, x)


class VectorMath:
    def __init__(self, v: Builder) -> None:
        self._v = v

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(name)

    sqrt, floor, ceil, rint = map(_float_intrinsic, ("sqrt", "floor", "ceil", "rint"))
    tan, sinh, cosh, expm1 = map(_library, ("tan", "sinh", "cosh", "expm1"))
    arcsin, arccos, arctan = map(_library, ("asin", "acos", "atan"))
    arcsinh, arccosh, arctanh = map(_library, ("asinh", "acosh", "atanh"))

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return condition.select(a, b)

    def equal(self, a: Value, b: Operand) -> Value:
        return a.equals(b)

    def isnan(self, x: Value) -> Value:
        return ~x.equals(x)

    def zeros_like(self, x: Value) -> Value:
        return self._v.constant(0, x.dtype, x.lanes)

    def abs(self, x: Value) -> Value:
        return x.intrinsic("fabs") if x.is_float else (x < 0).select(-x, x)

    def maximum(self, a: Value, b: Operand) -> Value:
        return self._keep_nan(b, a.maximum(b))

    def minimum(self, a: Value, b: Operand) -> Value:
        return self._keep_nan(b, a.minimum(b))

    def _keep_nan(self, x: Operand, result: Value) -> Value:
        if not (isinstance(x, Value) and x.is_float):
            return result
        bits = result.view(result.dtype.replace("float", "int"))  # all ones is a NaN
        return (bits | -self.isnan(x).cast(bits.dtype)).view(result.dtype)

    def divide(self, a: Value, b: Value) -> Value:
        if a.is_float:
            return a / b
        # The processor traps on a divisor of 0, and on the lowest integer over -1.
        negates = b.equals(-1) if b.is_signed else b < 0
        a, safe = a.pair((b.equals(0) | negates).select(1, b))
        quotient = a.like(a.b.sdiv(a.raw, safe.raw)) if a.is_signed else a // safe
        return b.equals(0).select(0, negates.select(-a, quotient))

    def fmod(self, a: Value, b: Value) -> Value:
        if a.is_float:
            return each_lane(self._v, "fmod", *a.pair(b))
        return b.equals(0).select(0, a - self.divide(a, b) * b)

    def mod(self, a: Value, b: Value) -> Value:
        rest = self.fmod(a, b)
        zero = self.zeros_like(rest)
        zero = zero.intrinsic("copysign", b.splat(rest.lanes)) if a.is_float else zero
        return rest.equals(0).select(zero, ((rest < 0) ^ (b < 0)).select(rest + b, rest))

    def power(self, a: Value, b: Value) -> Value:
        a, b = a.pair(b)
        if a.is_float:
            return _require(a, "float32", "float64").intrinsic("pow", b)
        result = Variable(self.zeros_like(a) + 1)
        square, bits = Variable(a), Variable(self.abs(b).unsigned())
        with self._v.repeat(lambda: (bits.value > 0).any()):
            result.value *= (bits.value & 1).equals(1).select(square.value, 1)
            square.value *= square.value
            bits.value >>= 1
        return ((b < 0) & ~self.abs(a).equals(1)).select(0, result.value)

    def cast(self, x: Value, dtype: str) -> Value:
        if "float16" in (x.dtype, dtype):
            # Processors convert it only from and to float32, and a float64 would round twice.
            if not self._v.isa.has_float16 or x.dtype == "float64":
                raise NotImplementedError("this float16 cast")
            wide = x.cast("float32")
            return wide.cast(dtype) if dtype == "float16" else self.cast(wide, dtype)
        if not x.is_float or dtype.startswith(("float", "bool")):
            return x.cast(dtype)
        # LLVM leaves a float that does not fit undefined, which must not reach an address.
        if dtype in ("int64", "uint64", "uint32"):
            kind = llvm_type(dtype, x.lanes)
            target = self._v.constant(0, dtype, x.lanes)
            name = f"llvm.fpto{'s' if target.is_signed else 'u'}i.sat.{target.suffix}.{x.suffix}"
            return target.like(call(x.b, name, kind, x.raw))
        limited = (x >= -(2.0**31)).select(x, -(2.0**31))
        return (limited < 2.0**31).select(limited, -(2.0**31)).cast("int32").cast(dtype)

    def saturate(self, x: Value, dtype: str) -> Value:
        if (x.dtype, dtype) == ("int32", "uint8"):
            return self._v.isa.saturate_to_bytes(x)
        source, target = np.iinfo(x.dtype), np.iinfo(dtype)
        low, high = max(source.min, target.min), min(source.max, target.max)
        return x.maximum(low).minimum(high).cast(dtype)

    def round_to_bytes(self, x: Value, offset: Value) -> Value:
        small = self.isnan(x).select(0, x.maximum(-512)).minimum(512)
        return self.round_small_to_bytes(small, offset)

    def round_small_to_bytes(self, x: Value, offset: Value) -> Value:
        return self.saturate(_nearest(x, offset), "uint8")

    def round_to_int16(self, x: Value, offset: Value, bounds: tuple[int, int]) -> Value:
        low, high = (bound - offset.cast("float32") for bound in bounds)
        small = self.isnan(x).select(0, x).maximum(low).minimum(high)
        return self.saturate(_nearest(small, offset), "int16")  # packing is the quickest narrowing

    def round_product(self, x: Value, factor: Value) -> Value:
        """The nearest int16 in the low half of each word, for a product within its range."""
        return x.multiply_add(factor, _ROUNDER).view("int32")

    def take(self, table: Value, codes: Value) -> Value:
        """`table` is the address of 256 bytes."""
        return self._v.isa.look_up(self._v, table, codes)

    def exp(self, x: Value) -> Value:
        """2**n * e**r with r near 0. Results below 2e-38 are 0."""
        if x.dtype == "float64":
            return each_lane(self._v, "exp", x)
        x = _require(x, "float32").maximum(-87.5).minimum(89.0)
        rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
        n = rounded - _ROUNDER
        r = n.multiply_add(_LN2_HIGH - math.log(2), n.multiply_add(-_LN2_HIGH, x))
        # n can be 128, which no float32 exponent holds: make 2**(n - 1), and double the series.
        half_power = (rounded.view("int32") + 126 << 23).view("float32")
        return _polynomial(r, [2 * c / math.log(2) ** k for k, c in enumerate(_EXP2)]) * half_power

    def sigmoid(self, x: Value) -> Value:
        """e**-x is 2**n times a ratio of two quadratics, which shares the one division."""
        if x.dtype == "float64":
            return 1 / (1 + self.exp(-x))
        x = _require(x, "float32").maximum(-89.0).minimum(88.0)  # 2**n is then infinity or 0
        rounded = x.multiply_add(-1 / math.log(2), _ROUNDER + 127)
        n = rounded - (_ROUNDER + 127)
        r = n.multiply_add(math.log(2) - _LN2_HIGH, n.multiply_add(_LN2_HIGH, x))
        over, under = (r.multiply_add(r + sign * _PADE[0], _PADE[1]) for sign in (-1, 1))
        return under / over.multiply_add((rounded.view("int32") << 23).view("float32"), under)

    def exp_of_negative(self, x: Value, *, coarse: bool = False) -> Value:
        """A quicker power, which is 0 from `LOG_OF_ZERO` down. A coarse one has 13 bits."""
        return _exp2(x.maximum(LOG_OF_ZERO), math.log2(math.e), _COARSE_EXP2 if coarse else _EXP2)

    def log(self, x: Value) -> Value:
        """n * log(2) + log(r) with r near 1. It is taken in float64, and so rounds once."""
        if x.dtype != "float32":
            return each_lane(self._v, "log", x)
        # Its exponent field is then that of the power of 2 nearest to the number.
        bits = x.cast("float64").view("int64")
        field = (bits + (_bits(1) - _bits(math.sqrt(0.5)))).unsigned() >> 52
        r = (bits - (field.view("int64") - 1023 << 52)).view("float64")
        n = (field | _bits(2**52)).view("float64") - (2**52 + 1023)
        ratio = (r - 1) / (r + 1)
        result = n.multiply_add(math.log(2), ratio * _polynomial(ratio * ratio, _LOG_OF_RATIO))
        at_ends = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
        return ((x > 0) & (x < math.inf)).select(result.cast("float32"), at_ends)

    def normal_tail(self, x: Value) -> Value:
        if x.dtype == "float64":
            return each_lane(self._v, "erfc", x * math.sqrt(0.5)) / 2
        if not self._v.isa.picks_lanes or x.lanes != _PIECES:
            return _exp2(_polynomial(x, _LOG2_TAIL), 1, _EXP2)
        # A polynomial for each piece of the range takes fewer multiplications.
        scaled = (_require(x, "float32") * _PIECES_PER_UNIT).minimum(_PIECES - 1)
        rounded = scaled + _ROUNDER
        tables = (self._v.vector(row, "float32") for row in _tail_pieces())
        fit = [self._v.isa.pick_lanes(table, rounded.view("int32")) for table in tables]
        return _polynomial(scaled - (rounded - _ROUNDER), fit)

    def erf(self, x: Value) -> Value:
        return self._odd_sigmoid("erf", x, *_ERF)

    def tanh(self, x: Value) -> Value:
        return self._odd_sigmoid("tanh", x, *_TANH)

    def sin(self, x: Value) -> Value:
        return self._wave("sin", x, 0)

    def cos(self, x: Value) -> Value:
        return self._wave("cos", x, 0.5)

    def _wave(self, name: str, x: Value, phase: float) -> Value:
        """sin(x + phase * pi). Half turns are taken off in float64, so no angle loses digits."""
        if x.dtype != "float32":
            return each_lane(self._v, name, x)
        wide = x.cast("float64")
        rounded = wide.multiply_add(1 / math.pi, phase) + _WIDE_ROUNDER
        turns = rounded - _WIDE_ROUNDER - phase
        rest = turns.multiply_add(-_PI_LOW, turns.multiply_add(-_PI_HIGH, wide))
        sine = rest * _polynomial(rest * rest, _SINE)
        signed = (sine.view("int64") ^ rounded.view("int64") << 63).view("float64")
        result = Variable(signed.cast("float32"))
        # Lane by lane, so that a result does not depend on its neighbours.
        is_large = self.abs(x) > _LARGEST_ANGLE
        with self._v.when(is_large.any()):
            result.value = is_large.select(each_lane(self._v, name, x), result.value)
        return result.value

    def _odd_sigmoid(
        self, name: str, x: Value, limit: float, p: Sequence[float], q: Sequence[float]
    ) -> Value:
        if x.dtype == "float64":
            return each_lane(self._v, name, x)
        square = _require(x, "float32") * x
        fit = x * _polynomial(square, p) / _polynomial(square, q)
        return (square < limit * limit).select(fit, x).maximum(-1).minimum(1)


def _bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def _nearest(x: Value, offset: Value) -> Value:
    """The int32 nearest to a small float, plus `offset`."""
    excess = offset.cast("int32") - int(np.float32(_ROUNDER).view(np.int32))
    return (x + _ROUNDER).view("int32") + excess


@functools.cache
def _tail_pieces() -> list[list[float]]:
    """For each power, its coefficient in every piece. The last piece is 0."""
    offsets = np.cos(np.pi * (np.arange(6) + 0.5) / 6) / 2  # Chebyshev's nodes
    points = np.add.outer(offsets, np.arange(_PIECES - 1)) / _PIECES_PER_UNIT
    tails = np.vectorize(math.erfc)(points / math.sqrt(2)) / 2
    fits = np.linalg.solve(np.vander(offsets, increasing=True), tails)
    return [[*row, 0.0] for row in fits.tolist()]


def _exp2(x: Value, factor: float, fit: Sequence[float]) -> Value:
    """2 to the power `x * factor`, from -127, where it gives 0, up to 0."""
    rounded = _require(x, "float32").multiply_add(factor, _ROUNDER + 127)
    power = (rounded.view("int32") << 23).view("float32")
    return _polynomial(x.multiply_add(factor, (_ROUNDER + 127) - rounded), fit) * power


def _polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    total = x.multiply_add(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.multiply_add(x, coefficient)
    return total


def _require(x: Value, *dtypes: str) -> Value:
    if x.dtype not in dtypes:
        raise NotImplementedError(x.dtype)
    return x
