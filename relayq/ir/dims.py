"""Dimensions: integers, or polynomials in sizes that are only known at run time.

Expressions are kept in one canonical form, so `2 * (n + 1) - 2 == 2 * n`, and an expression
with no symbol left is a plain `int`. Unequal expressions may still have equal values.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from relayq.errors import Error

# Multiplying out is exponential, so a short text could otherwise exhaust time and memory.
MAX_TERMS = 512


@dataclass(frozen=True, order=True)
class _Factor:
    """A symbol (no operands) or an operation that polynomials cannot express."""

    text: str
    name: str = field(compare=False)
    operands: tuple[Dim, ...] = field(compare=False, default=())


_Monomial: TypeAlias = tuple[_Factor, ...]
_Terms: TypeAlias = Mapping[_Monomial, int]


class Symbolic:
    """A size that depends on symbols. Make one with `symbol` and ordinary arithmetic."""

    __slots__ = ("name", "terms", "text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda t: (len(t[0]), t[0]), reverse=True))
        self.text = " + ".join(_term_text(*t) for t in self.terms.items()).replace("+ -", "- ")
        factor = _lone_factor(self)
        self.name = factor.name if factor and not factor.operands else None  # of a bare symbol

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.text == other.text

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if _is_dim(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, Dim]
# It holds if, in one of its cases, no size is negative.
Assumption: TypeAlias = tuple[Shape, ...]

_assumed: contextvars.ContextVar[list[Assumption] | None]
_assumed = contextvars.ContextVar("assumed", default=None)


def symbol(name: str) -> Symbolic:
    """A size that is not negative, and is otherwise unknown until the model runs."""
    plain = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name not in FUNCTIONS
    return Symbolic({(_Factor(name if plain else json.dumps(name), name),): 1})


def floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise Error(f"the size {a} is divided by zero")
    if isinstance(b, Symbolic):
        exact = _divide_exactly(a, b)
        return _apply("floordiv", a, b) if exact is None else exact
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floordiv(-a, -b)
    whole = _from_terms({monomial: n // b for monomial, n in a.terms.items()})
    rest = a - whole * b
    return whole if isinstance(rest, int) else whole + _divide_remainder(rest, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)


def minimum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else _apply("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else _apply("max", *sorted((a, b), key=str))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that NumPy's broadcasting gives two sizes."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a - b, int) or not may_hold(zero(a - b), zero(a - 1), zero(b - 1)):
        raise Error(f"sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    sizes = {*_broadcast_operands(a), *_broadcast_operands(b)}
    # A size cut to a limit broadcasts with the whole size only when it is that size, or 1.
    candidates = sorted((size for size in sizes if _before_limit(size) not in sizes), key=str)
    result = candidates[0]
    for candidate in candidates[1:]:
        result = _apply("broadcast", result, candidate)
    return result


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def may_equal(a: Dim, b: Dim) -> bool:
    """False only when no values of the symbols make the two equal."""
    return a == b or may_hold(zero(a - b))


def may_reach(a: Dim, least: Dim) -> bool:
    """False only when `a` is below `least` for all values of the symbols."""
    return may_hold((a - least,))


def zero(dim: Dim) -> Shape:
    """The case of an assumption in which a size is 0."""
    return dim, -dim


def may_hold(*cases: Shape) -> bool:
    """False only when every case has a negative number. What it lets pass is an assumption."""
    possible = [case for case in cases if all(isinstance(n, Symbolic) or n >= 0 for n in case)]
    assumed = _assumed.get()
    if assumed is not None and not any(all(map(is_nonnegative, case)) for case in possible):
        assumed.append(tuple(possible))
    return bool(possible)


@contextlib.contextmanager
def assumptions() -> Iterator[list[Assumption]]:
    """Collects what type rules take for granted of symbolic sizes, to check when they run."""
    assumed: list[Assumption] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)


def is_nonnegative(dim: Dim) -> bool:
    """True only when that is certain."""
    return all(n >= 0 and all(map(_factor_is_nonnegative, m)) for m, n in _terms(dim).items())


def symbols(dim: Dim) -> set[str]:
    if isinstance(dim, Symbolic) and dim.name is not None:
        return {dim.name}
    found: set[str] = set()
    for monomial in _terms(dim):
        for factor in monomial:
            found.update(*map(symbols, factor.operands), [] if factor.operands else [factor.name])
    return found


def substitute(dim: Dim, sizes: Sizes) -> Dim:
    """Replace the symbols that `sizes` has, and keep the others."""
    if isinstance(dim, int):
        return dim
    if dim.name is not None:
        return sizes.get(dim.name, dim)
    return _with_factors(dim, lambda factor: None if factor.operands else sizes.get(factor.name))


def divisors(dim: Dim) -> list[Symbolic]:
    """The symbolic sizes that it divides by."""
    found = []
    for factor in (factor for monomial in _terms(dim) for factor in monomial):
        found += [divisor for operand in factor.operands for divisor in divisors(operand)]
        if factor.operands and factor.name == "floordiv":
            found += [size for size in factor.operands[1:] if isinstance(size, Symbolic)]
    return found


def solve(difference: Dim) -> tuple[Symbolic, Dim] | None:
    """A factor of a size that is 0, and what it equals. Long factors give way to short ones."""
    terms = _terms(difference)
    alone = [monomial for monomial, n in terms.items() if len(monomial) == 1 and abs(n) == 1]
    for monomial in sorted(alone, key=lambda factors: -len(factors[0].text)):
        factor = Symbolic({monomial: 1})
        value = factor - difference * terms[monomial]
        if factor.text not in str(value):
            return factor, value
    if len(terms) == 1 + (() in terms) and isinstance(difference, Symbolic):
        (only, scale), constant = next(iter(terms.items())), terms.get((), 0)
        if len(only) == 1 and constant % scale == 0:
            return Symbolic({only: 1}), -constant // scale
    return None


def replace(dim: Dim, old: Symbolic, new: Dim) -> Dim:
    """With `new` for the factor `old`, at any depth."""
    if isinstance(dim, int) or old.text not in dim.text:
        return dim
    return _with_factors(dim, lambda factor: new if factor.text == old.text else None)


def _with_factors(dim: Dim, replacement: Callable[[_Factor], Dim | None]) -> Dim:
    def value(factor: _Factor) -> Dim:
        if (new := replacement(factor)) is not None:
            return new
        if factor.operands:
            return FUNCTIONS[factor.name](*(_with_factors(d, replacement) for d in factor.operands))
        return symbol(factor.name)

    return sum(n * product(map(value, monomial)) for monomial, n in _terms(dim).items())


def _is_dim(value: object) -> bool:
    return isinstance(value, Symbolic) or hasattr(value, "__index__")


# Layers repeat, and so does the arithmetic on their sizes.
@functools.lru_cache(maxsize=4096)
def _add(a: Symbolic, b: Dim) -> Dim:
    total = Counter(a.terms)
    total.update(_terms(b))
    return _from_terms(total)


@functools.lru_cache(maxsize=4096)
def _multiply(a: Symbolic, b: Dim) -> Dim:
    product: Counter[_Monomial] = Counter()
    for left, m in a.terms.items():
        for right, n in _terms(b).items():
            product[tuple(sorted(left + right))] += m * n
        _require_few(product)
    return _from_terms(product)


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Symbolic) else {(): operator.index(dim)}


def _from_terms(terms: _Terms) -> Dim:
    kept = {monomial: n for monomial, n in terms.items() if n}
    _require_few(kept)
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _require_few(terms: _Terms) -> None:
    if len(terms) > MAX_TERMS:
        raise Error(f"a symbolic size has over {MAX_TERMS} terms; give the inputs fixed shapes")


def _term_text(monomial: _Monomial, coefficient: int) -> str:
    factors = "*".join(factor.text for factor in monomial)
    if not factors:
        return str(coefficient)
    return {1: "", -1: "-"}.get(coefficient, f"{coefficient}*") + factors


def _apply(name: str, a: Dim, b: Dim) -> Symbolic:
    return Symbolic({(_Factor(f"{name}({a}, {b})", name, (a, b)),): 1})


def _lone_factor(dim: Dim) -> _Factor | None:
    (monomial, coefficient), *others = _terms(dim).items()
    return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None


def _factor_is_nonnegative(factor: _Factor) -> bool:
    signs = map(is_nonnegative, factor.operands)
    return any(signs) if factor.operands and factor.name == "max" else all(signs)


def _broadcast_operands(dim: Dim) -> list[Dim]:
    factor = _lone_factor(dim)
    if factor and factor.operands and factor.name == "broadcast":
        return [leaf for operand in factor.operands for leaf in _broadcast_operands(operand)]
    return [dim]


def _before_limit(dim: Dim) -> Dim | None:
    """`n`, if this is `min(limit, n)` for a positive integer limit."""
    factor = _lone_factor(dim)
    if factor and factor.operands and factor.name == "min":
        for limit, size in (factor.operands, factor.operands[::-1]):
            if isinstance(limit, int) and limit > 0:
                return size
    return None


def _divide_remainder(a: Symbolic, b: int) -> Dim:
    """`a // b`, where every coefficient of `a` is below `b`."""
    common = math.gcd(b, *(n for monomial, n in a.terms.items() if monomial))
    if common > 1:
        return floordiv(_from_terms({m: n // common for m, n in a.terms.items()}), b // common)
    # (x // c + k) // b is (x + k*c) // (b*c): a stack of strided layers stays one level deep.
    constant = a.terms.get((), 0)
    inner = _lone_factor(a - constant)
    if inner and inner.operands and inner.name == "floordiv":
        x, c = inner.operands
        if isinstance(c, int):
            return floordiv(x + constant * c, b * c)
    return _apply("floordiv", a, b)


def _divide_exactly(a: Dim, b: Symbolic) -> Dim | None:
    """Polynomial long division; None when it leaves a remainder."""
    leading, scale = next(iter(b.terms.items()))
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = next(iter(_terms(a).items()))
        if coefficient % scale or Counter(leading) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(leading)).elements()))
        step = _from_terms({rest: coefficient // scale})
        quotient, a = quotient + step, a - step * b
    return quotient
