"""SymPy's statements about sizes, as conditions that a built model can check."""

import functools
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import sympy

from relayq.errors import Error
from relayq.ir import Dim, dims

Symbols = Mapping[Any, Dim]


class _Ratio(NamedTuple):
    """Sizes are also scaled and compared as floats."""

    top: Dim
    bottom: Dim = 1  # positive

    def __add__(self, other: Any) -> Any:
        return _Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __mul__(self, other: Any) -> Any:
        return _Ratio(self.top * other.top, self.bottom * other.bottom)

    def __neg__(self) -> "_Ratio":
        return _Ratio(-self.top, self.bottom)

    def __truediv__(self, other: "_Ratio") -> "_Ratio":
        if dims.is_nonnegative(other.top):
            return _Ratio(self.top * other.bottom, self.bottom * other.top)
        return _Ratio(self.top * other.bottom * other.top, self.bottom * other.top * other.top)

    def floor(self) -> "_Ratio":
        return _Ratio(self.top // self.bottom)


def _extreme(pick: Callable[[Dim, Dim], Dim]) -> Callable[..., _Ratio]:
    def of_two(a: _Ratio, b: _Ratio) -> _Ratio:
        return _Ratio(pick(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)

    return lambda *values: functools.reduce(of_two, values)


def _power(base: _Ratio, exponent: _Ratio) -> _Ratio:
    count = exponent.top
    if exponent.bottom != 1 or not isinstance(count, int) or abs(count) > 8:
        raise KeyError(exponent)
    result = _Ratio(*(dims.product([part] * abs(count)) for part in base))
    return result if count >= 0 else _Ratio(1) / result


def _truncated(x: _Ratio) -> _Ratio:
    return _Ratio(dims.maximum(x.top, 0) // x.bottom - dims.maximum(-x.top, 0) // x.bottom)


# By the names of SymPy's classes, and of those that PyTorch adds to them.
_MEANINGS: dict[str, Callable[..., _Ratio]] = {
    "Add": lambda *terms: functools.reduce(_Ratio.__add__, terms),
    "Mul": lambda *factors: functools.reduce(_Ratio.__mul__, factors),
    "Max": _extreme(dims.maximum),
    "Min": _extreme(dims.minimum),
    "Abs": lambda x: _Ratio(dims.maximum(x.top, -x.top), x.bottom),
    "Pow PowByNatural FloatPow": _power,
    "FloorDiv CleanDiv": lambda a, b: (a / b).floor(),
    "Mod PythonMod": lambda a, b: a + -b * (a / b).floor(),
    "IntTrueDiv FloatTrueDiv": _Ratio.__truediv__,
    "floor FloorToInt": _Ratio.floor,
    "ceiling CeilToInt": lambda x: -(-x).floor(),
    "TruncToInt TruncToFloat": _truncated,
    "ToFloat Identity": lambda x: x,
}
_FUNCTIONS = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}


def _value(expression: Any, symbols: Symbols) -> _Ratio:
    if expression.is_Symbol:
        return _Ratio(symbols[expression])
    if expression.is_Number and expression.is_finite:
        exact = Fraction(str(expression)).limit_denominator(10**9)
        return _Ratio(*exact.as_integer_ratio())
    operands = (_value(operand, symbols) for operand in expression.args)
    return _FUNCTIONS[type(expression).__name__](*operands)


def relations(statement: Any, symbols: Symbols) -> list[tuple[Dim, str, Dim]]:
    """Relations between sizes that all hold exactly when the statement does."""
    try:
        return list(_relations(sympy.to_nnf(statement, simplify=False), symbols))
    except KeyError:
        raise Error(
            f"the trace holds only where {statement}, which a built model cannot check: fix that "
            "size, by leaving it out of dynamic_shapes"
        ) from None


def _relations(statement: Any, symbols: Symbols) -> Iterator[tuple[Dim, str, Dim]]:
    if isinstance(statement, sympy.And):
        for part in statement.args:
            yield from _relations(part, symbols)
    elif isinstance(statement, sympy.Or):
        margins = (
            functools.reduce(dims.minimum, (_margin(*r) for r in _relations(part, symbols)))
            for part in statement.args
        )
        yield functools.reduce(dims.maximum, margins), "at_least", 0
    elif statement.is_Relational:
        yield _relation(statement, symbols)
    elif statement is not sympy.true:
        raise KeyError(statement)


def _relation(statement: Any, symbols: Symbols) -> tuple[Dim, str, Dim]:
    if statement.lhs.is_number:
        statement = statement.reversed
    for size, cut in (statement.args, statement.args[::-1]) if statement.rel_op == "==" else ():
        if type(cut).__name__ == "Min" and len(cut.args) == 2 and size in cut.args:
            return _relation(size <= sum(cut.args) - size, symbols)  # as a table's rows bound it
    divides = type(statement.lhs).__name__ in ("Mod", "PythonMod") and statement.rhs == 0
    sides = statement.lhs.args if divides and statement.rel_op == "==" else statement.args
    a, b = (_value(side, symbols) for side in sides)
    left, right = a.top * b.bottom, b.top * a.bottom
    return {
        "==": (left, "multiple_of" if divides else "equal", right),
        "!=": (left, "not_equal", right),
        ">=": (left, "at_least", right),
        ">": (left, "at_least", right + 1),
        "<=": (left, "at_most", right),
        "<": (left, "at_most", right - 1),
    }[statement.rel_op]


def _margin(size: Dim, relation: str, other: Dim) -> Dim:
    """A size that is negative exactly when the relation fails."""
    gap = size % other if relation == "multiple_of" else size - other
    distance = dims.maximum(gap, -gap)
    return {"at_least": gap, "at_most": -gap, "not_equal": distance - 1}.get(relation, -distance)
