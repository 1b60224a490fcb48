"""Arithmetic on ranges of sizes, for many boxes of sizes at once.

The ends are doubles, so that they can be infinite. One that a double would round is widened.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.runtime import expressions
from relayq.runtime.expressions import Expr, Operation, Size, Variable

_EXACT = 2.0**52


class Interval(NamedTuple):
    low: Any
    high: Any

    def hull(self, other: Interval) -> Interval:
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def within(self, other: Interval) -> Interval:
        return Interval(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    @property
    def may_be_zero(self) -> Any:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def may_be_true(self) -> Any:
        return (self.low != 0) | (self.high != 0)


ANY = Interval(-np.inf, np.inf)
NATURAL = Interval(0.0, np.inf)


def choose(condition: Any, yes: Interval, no: Interval) -> Interval:
    return Interval(np.where(condition, yes.low, no.low), np.where(condition, yes.high, no.high))


class Ranges:
    """Those of the variables at one point of a program, and the boxes that can get there."""

    def __init__(self, variables: dict[str, Interval], reached: Any) -> None:
        self.variables = variables
        self.reached = reached
        self._known: dict[Expr, Interval] = {}

    def copy(self) -> Ranges:
        return Ranges(dict(self.variables), self.reached)

    def set(self, name: str, interval: Interval) -> None:
        self.variables[name] = interval
        self._known.clear()

    def of(self, size: Size) -> Interval:
        known = self._known
        for expr in expressions.in_order(size, known):
            if isinstance(expr, Variable):
                known[expr] = self.variables.get(expr.name, ANY)
            else:
                assert isinstance(expr.operation, Operation)
                known[expr] = _widened(_MEANINGS[expr.operation](*map(self.of, expr.operands)))
        value = expressions.number(size)
        return (
            _widened(Interval(*[np.float64(value)] * 2)) if isinstance(value, int) else known[value]
        )

    def assume(self, condition: Size) -> None:
        """Go on only where it is not 0."""
        truth = self.of(condition)
        self.reached = self.reached & truth.may_be_true
        if np.any(self.reached & truth.may_be_zero):
            self._narrow(condition, choose(truth.low >= 0, Interval(1.0, np.inf), ANY))

    def joined(self, other: Ranges) -> Ranges:
        """Where two paths meet."""
        variables = self.variables | other.variables
        for name in self.variables.keys() & other.variables.keys():
            a, b = self.variables[name], other.variables[name]
            if a is not b:
                variables[name] = choose(self.reached, choose(other.reached, a.hull(b), a), b)
        return Ranges(variables, self.reached | other.reached)

    def _narrow(self, size: Size, wanted: Interval) -> None:
        expr, now = expressions.number(size), self.of(size)
        wanted = _widened(wanted).within(now)
        self.reached = self.reached & (wanted.low <= wanted.high)
        if isinstance(expr, int) or not np.any(self.reached & differ(wanted, now)):
            return
        if isinstance(expr, Variable):
            self.set(expr.name, choose(self.reached, wanted, now))
            return
        if expr.operation is Operation.MAXIMUM:  # as in "this or that": one of them is the result
            first, second = self.copy(), self.copy()
            first._narrow(expr.operands[0], wanted)
            second._narrow(expr.operands[1], wanted)
            either = first.joined(second)
            self.variables, self.reached, self._known = either.variables, either.reached, {}
            return
        assert isinstance(expr.operation, Operation)
        needs = _operands_for(expr.operation, wanted, *map(self.of, expr.operands[:2]))
        for operand, need in zip(expr.operands, needs, strict=False):
            self._narrow(operand, need)


def differ(a: Interval, b: Interval) -> Any:
    return (a.low != b.low) | (a.high != b.high)


def _widened(x: Interval) -> Interval:
    return Interval(
        np.where(x.low < -_EXACT, -np.inf, np.minimum(x.low, _EXACT)),
        np.where(x.high > _EXACT, np.inf, np.maximum(x.high, -_EXACT)),
    )


def _add(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def _subtract(a: Interval, b: Interval) -> Interval:
    return Interval(a.low - b.high, a.high - b.low)


def _span(corners: Sequence[Any]) -> Interval:
    return Interval(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))


def _multiply(a: Interval, b: Interval) -> Interval:
    """The largest words stand for infinity, whose product with 0 is no number."""
    a, b = (Interval(np.maximum(x.low, -(2.0**63)), np.minimum(x.high, 2.0**63)) for x in (a, b))
    return _span([x * y for x in a for y in b])


def _quotients(a: Interval, b: Interval) -> Interval:
    """Not rounded, and of the divisors that are positive."""
    return _span([x / np.clip(y, 1, 2.0**63) for x in a for y in b])


def _divide(a: Interval, b: Interval) -> Interval:
    result = Interval(*map(np.floor, _quotients(a, b)))
    result = choose(b.low > 0, result, result.hull(Interval(0.0, 0.0)))
    most = np.maximum(-a.low, a.high)
    return choose(b.low >= 0, result, Interval(-most, most))


def _truth(must: Any, may: Any) -> Interval:
    return Interval(np.where(must, 1.0, 0.0), np.where(may, 1.0, 0.0))


def _equal(a: Interval, b: Interval) -> Interval:
    difference = _subtract(a, b)
    return _truth(~difference.may_be_true, difference.may_be_zero)


def _and(a: Interval, b: Interval) -> Interval:
    most = np.minimum(*(np.where(x.low >= 0, x.high, np.inf) for x in (a, b)))
    return choose((a.low >= 0) | (b.low >= 0), Interval(0.0, most), ANY)


def _where(condition: Interval, yes: Interval, no: Interval) -> Interval:
    return choose(condition.may_be_true, choose(condition.may_be_zero, yes.hull(no), yes), no)


_MEANINGS: dict[Operation, Callable[..., Interval]] = {
    Operation.ADD: _add,
    Operation.SUBTRACT: _subtract,
    Operation.MULTIPLY: _multiply,
    Operation.DIVIDE: _divide,
    Operation.MINIMUM: lambda a, b: Interval(*map(np.minimum, a, b)),
    Operation.MAXIMUM: lambda a, b: Interval(*map(np.maximum, a, b)),
    Operation.LESS: lambda a, b: _truth(a.high < b.low, a.low < b.high),
    Operation.EQUAL: _equal,
    Operation.AND: _and,
    Operation.WHERE: _where,
}


def _operands_for(
    operation: Operation, result: Interval, a: Interval, b: Interval
) -> Sequence[Interval]:
    """Ranges that the operands must be in, for the result to be in its own."""
    match operation:
        case Operation.ADD:
            return _subtract(result, b), _subtract(result, a)
        case Operation.SUBTRACT:
            return _add(result, b), _subtract(a, result)
        case Operation.MULTIPLY:
            return _factor(result, b), _factor(result, a)
        case Operation.LESS:
            holds = Interval(-np.inf, b.high - 1), Interval(a.low + 1, np.inf)
            return [choose(result.low > 0, need, ANY) for need in holds]
        case Operation.EQUAL:
            return [choose(result.low > 0, need, ANY) for need in (b, a)]
    return ()


def _factor(product: Interval, other: Interval) -> Interval:
    is_negative = other.high < 0
    product, other = (choose(is_negative, Interval(-x.high, -x.low), x) for x in (product, other))
    low, high = _quotients(product, other)
    is_positive = (other.low > 0) | ((other.low >= 0) & ~product.may_be_zero)
    return choose(is_positive, Interval(np.ceil(low), np.floor(high)), ANY)
