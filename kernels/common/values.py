"""Scalars and vectors in generated code, with Python's operators. Integer arithmetic wraps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

_FLOAT_TYPES = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def bits_of(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("uintfloa"))


def bytes_of(dtype: str) -> int:
    return max(bits_of(dtype) // 8, 1)


def llvm_type(dtype: str, lanes: int | None = None) -> Any:
    element = _FLOAT_TYPES.get(dtype) or ir.IntType(bits_of(dtype))
    return element if lanes is None else ir.VectorType(element, lanes)


def constant(b: Any, number: float, dtype: str, lanes: int | None = None) -> Value:
    element = llvm_type(dtype)(float(number) if dtype in _FLOAT_TYPES else int(number))
    return Value(b, element, dtype).splat(lanes)


def call(b: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Call a function by name, declaring it on first use."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), arguments)


def _arithmetic(integer: str, floating: str = "", *, reflected: bool = False) -> Binary:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.pair(other)[:: -1 if reflected else 1]
        instruction = floating if a.is_float else integer
        if not instruction:
            raise NotImplementedError(f"{integer or floating} of {a.dtype}")
        return a.like(getattr(self.b, instruction)(a.raw, b.raw))

    return apply


def _comparison(relation: str) -> Binary:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.pair(other)
        kind = "fcmp_ordered" if a.is_float else f"icmp_{'' if a.is_signed else 'un'}signed"
        return a.like(getattr(self.b, kind)(relation, a.raw, b.raw), "bool")

    return apply


class Value:
    """An LLVM value and its NumPy type. A scalar beside a vector is repeated in every lane."""

    def __init__(self, b: Any, raw: Any, dtype: str) -> None:
        self.b = b
        self.raw = raw
        self.dtype = dtype
        self.lanes: int | None = getattr(raw.type, "count", None)
        self.is_float = dtype in _FLOAT_TYPES
        self.is_signed = dtype.startswith("int")

    def __bool__(self) -> bool:
        raise TypeError("this value is only known when the kernel runs: use `v.when`")

    def like(self, raw: Any, dtype: str | None = None) -> Value:
        return Value(self.b, raw, dtype or self.dtype)

    def pair(self, other: Operand) -> tuple[Value, Value]:
        if not isinstance(other, Value):
            other = constant(self.b, other, self.dtype)
        lanes = self.lanes or other.lanes
        return self.splat(lanes), other.splat(lanes)

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # for sizes and indices
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Value:
        return self.like(self.b.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __lshift__(self, count: Operand) -> Value:
        return self._shift(self.b.shl, count)

    def __rshift__(self, count: Operand) -> Value:
        if not self.is_signed:
            return self._shift(self.b.lshr, count)
        x, bits = self.pair(count)
        limited = bits.unsigned().minimum(bits_of(self.dtype) - 1)
        return x.like(self.b.ashr(x.raw, limited.raw))

    def _shift(self, instruction: Any, count: Operand) -> Value:
        """As in NumPy, every bit is lost to a count beyond the width. LLVM leaves that open."""
        x, bits = self.pair(count)
        return (bits.unsigned() < bits_of(self.dtype)).select(
            x.like(instruction(x.raw, bits.raw)), 0
        )

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        if isinstance(if_true, Value):
            yes, no = if_true.pair(if_false)
        elif isinstance(if_false, Value):
            no, yes = if_false.pair(if_true)
        else:
            yes, no = constant(self.b, if_true, "int64").pair(if_false)
        lanes = self.lanes or yes.lanes
        return yes.like(self.b.select(self.raw, yes.splat(lanes).raw, no.splat(lanes).raw))

    def maximum(self, other: Operand) -> Value:
        """For floats, a NaN in `self` stays and one in `other` is ignored."""
        return (self < other).select(other, self)

    def minimum(self, other: Operand) -> Value:
        return (self > other).select(other, self)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Rounds once or twice, whichever the processor does faster."""
        x, y = self.pair(factor)
        x, z = x.pair(addend)
        return x.intrinsic("fmuladd", y.splat(x.lanes), z)

    def intrinsic(self, name: str, *others: Value) -> Value:
        """An LLVM intrinsic whose result has this value's type."""
        operands = (value.raw for value in (self, *others))
        return self.like(call(self.b, f"llvm.{name}.{self.suffix}", self.raw.type, *operands))

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the names of intrinsics."""
        element = f"{'f' if self.is_float else 'i'}{bits_of(self.dtype)}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def unsigned(self) -> Value:
        return self.like(self.raw, f"uint{bits_of(self.dtype)}")

    def cast(self, dtype: str) -> Value:
        """Convert the number. A float must fit the integer type that it becomes."""
        if dtype == "bool":
            return self if self.dtype == "bool" else ~self.equals(0)
        grows = bits_of(dtype) > bits_of(self.dtype)
        if self.is_float and dtype in _FLOAT_TYPES:
            instruction = "fpext" if grows else "fptrunc"
        elif self.is_float:
            instruction = "fptosi" if dtype.startswith("int") else "fptoui"
        elif dtype in _FLOAT_TYPES:
            instruction = "sitofp" if self.is_signed else "uitofp"
        else:
            instruction = ("sext" if self.is_signed else "zext") if grows else "trunc"
        return self.like(
            getattr(self.b, instruction)(self.raw, llvm_type(dtype, self.lanes)), dtype
        )

    def view(self, dtype: str) -> Value:
        """The same bits as another type."""
        lanes = self.lanes and self.lanes * bits_of(self.dtype) // bits_of(dtype)
        return self.like(self.b.bitcast(self.raw, llvm_type(dtype, lanes)), dtype)

    def splat(self, lanes: int | None) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes is None and lanes is not None, "vectors of different lengths"
        kind = ir.VectorType(self.raw.type, lanes)
        first = self.b.insert_element(kind(ir.Undefined), self.raw, ir.IntType(32)(0))
        return self.like(first).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of this vector; those of `other` are numbered after them."""
        mask = llvm_type("int32", len(picks))(list(picks) if any(picks) else None)
        return self.like(
            self.b.shuffle_vector(self.raw, (self if other is None else other).raw, mask)
        )

    def part(self, start: int, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle(range(start, start + lanes))

    def lane(self, index: int) -> Value:
        return self.like(self.b.extract_element(self.raw, ir.IntType(32)(index)))

    def all(self) -> Value:
        """Whether every lane of a mask is set."""
        if self.lanes is None:
            return self
        name = f"llvm.vector.reduce.and.{self.suffix}"
        return self.like(call(self.b, name, llvm_type("bool"), self.raw))

    def any(self) -> Value:
        return ~(~self).all()

    def bits(self) -> Value:
        """A mask as an int64, with its first lane in the lowest bit."""
        bits = self.b.bitcast(self.raw, ir.IntType(self.lanes or 1))
        return self.like(self.b.zext(bits, llvm_type("int64")), "int64")

    def trailing_zeros(self) -> Value:
        return self.like(self.b.cttz(self.raw, llvm_type("bool")(0)))

    def first_set(self) -> Value:
        """The number of a mask's first lane that is set. There must be one."""
        return self.bits().trailing_zeros()

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into one scalar."""
        x = self
        while half := (x.lanes or 1) // 2:
            x = combine(x.part(0, half), x.part(half, half))
        return x.lane(0)


Operand: TypeAlias = Value | float
Binary: TypeAlias = Callable[[Value, Operand], Value]


def concatenate(parts: Sequence[Value]) -> Value:
    """Vectors of one length as one longer vector. LLVM keeps them in their own registers."""
    total = len(parts) * (parts[0].lanes or 1)
    while len(parts) > 1:
        even = [*parts, parts[-1]] if len(parts) % 2 else parts
        picks = range(2 * (even[0].lanes or 1))
        parts = [a.shuffle(picks, b) for a, b in zip(even[::2], even[1::2], strict=True)]
    return parts[0].part(0, total)


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane `i` combines all lanes of `vectors[i]`, for a third of the cost of folding each."""
    lanes = vectors[0].lanes or 1
    assert len(vectors) <= lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(a.shuffle(evens, b), a.shuffle(odds, b)) for a, b in pairs]
    return vectors[0]


def interleave(parts: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = parts[0].lanes or 1
    picks = [part * lanes + lane for lane in range(lanes) for part in range(len(parts))]
    return concatenate(parts).shuffle(picks)
