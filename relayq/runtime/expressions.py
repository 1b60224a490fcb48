"""Integer arithmetic on sizes that only a call knows: task counts, offsets and guards.

A `Dim` is a polynomial, so that equal strides are seen to be equal. An `Expr` proves nothing, but
it can compare and choose, and equal parts of it are one object, which a call computes once.
Every function here takes either, and gives a plain `int` where it can.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from relayq.ir import Symbolic


class Operation(enum.IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3  # rounds down, and gives 0 for a divisor of 0
    MINIMUM = 4
    MAXIMUM = 5
    LESS = 6
    EQUAL = 7
    AND = 8
    WHERE = 9


_MEANINGS: dict[Operation, Callable[..., int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda a, b: b and a // b,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
    Operation.LESS: lambda a, b: int(a < b),
    Operation.EQUAL: lambda a, b: int(a == b),
    Operation.AND: operator.and_,
    Operation.WHERE: lambda condition, yes, no: yes if condition else no,
}


def _method(operation: Operation, *, reflected: bool = False) -> Callable[[Expr, Size], Number]:
    def method(self: Expr, other: Size) -> Number:
        return apply(operation, other, self) if reflected else apply(operation, self, other)

    return method


class Expr:
    __slots__ = ("__weakref__", "operands", "operation")

    def __init__(self, operation: Operation | Deferred | None, *operands: Number) -> None:
        self.operation = operation
        self.operands = operands

    def __bool__(self) -> bool:
        raise TypeError("this size is only known when the model runs: use `where`")

    __add__, __radd__ = _method(Operation.ADD), _method(Operation.ADD, reflected=True)
    __sub__, __rsub__ = _method(Operation.SUBTRACT), _method(Operation.SUBTRACT, reflected=True)
    __mul__, __rmul__ = _method(Operation.MULTIPLY), _method(Operation.MULTIPLY, reflected=True)
    __floordiv__ = _method(Operation.DIVIDE)
    __rfloordiv__ = _method(Operation.DIVIDE, reflected=True)

    def __neg__(self) -> Number:
        return 0 - self


class Variable(Expr):
    """A symbol of the IR, or a counter of the program's own."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        super().__init__(None)
        self.name = name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.name == other.name


Number: TypeAlias = int | Expr
Size: TypeAlias = int | Symbolic | Expr


def number(size: Size) -> Number:
    return _from_polynomial(size) if isinstance(size, Symbolic) else size


def fixed_number(size: Size) -> int:
    assert isinstance(size, int), "it is known only when the model runs"
    return size


# Remembering makes equal parts one object. Forgetting only has a call compute a part twice.
@functools.lru_cache(maxsize=1 << 14, typed=True)
def apply(operation: Operation, *sizes: Size) -> Number:
    operands = tuple(map(number, sizes))
    if not any(isinstance(operand, Expr) for operand in operands):
        return _MEANINGS[operation](*operands)
    if operands != sizes:
        return apply(operation, *operands)
    simpler = _simplified(operation, *operands)
    return Expr(operation, *operands) if simpler is None else simpler


def minimum(a: Size, b: Size) -> Number:
    return apply(Operation.MINIMUM, a, b)


def maximum(*sizes: Size) -> Number:
    return functools.reduce(
        functools.partial(apply, Operation.MAXIMUM), sizes[1:], number(sizes[0])
    )


def product(sizes: Iterable[Size]) -> Number:
    """Fixed factors come last, so that tensors of one batch and length share the rest."""
    fixed = 1
    rest: Number = 1
    for size in sizes:
        if isinstance(size, int):
            fixed *= size
        else:
            rest = apply(Operation.MULTIPLY, rest, size)
    return rest * fixed


def floordiv(a: Size, b: Size) -> Number:
    return apply(Operation.DIVIDE, a, b)


def ceildiv(a: Size, b: Size) -> Number:
    return floordiv(number(a) + (number(b) - 1), b)


def rounded_up(size: Size, unit: Size) -> Number:
    return ceildiv(size, unit) * number(unit)


def less(a: Size, b: Size) -> Number:
    """Like every condition, 1 or 0."""
    return apply(Operation.LESS, a, b)


def at_most(a: Size, b: Size) -> Number:
    return less(a, b + 1) if isinstance(b, int) else less(number(a) - 1, b)


def equal(a: Size, b: Size) -> Number:
    return apply(Operation.EQUAL, a, b)


def all_of(*conditions: Size) -> Number:
    return product(conditions)


def any_of(*conditions: Size) -> Number:
    return 1 if 1 in conditions else maximum(*[c for c in conditions if c != 0] or [0])


def where(condition: Size, yes: Size, no: Size) -> Number:
    return apply(Operation.WHERE, condition, yes, no)


class Deferred(NamedTuple):
    """A call in Python, for a device whose programs Python binds."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, *values: int) -> Any:
        return self.function(*_filled(self.arguments, iter(values)))


def deferred(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, once the sizes in them, or in their tuples, have values."""
    is_open = bool(list(_open_sizes(arguments)))
    return _call(Deferred(function, arguments)) if is_open else function(*arguments)


def in_order(root: Size, done: Container[Any]) -> Iterator[Expr]:
    """The parts that are not `done`, operands first. The caller adds each to `done`."""
    stack = [number(root)]
    while stack:
        if not isinstance(expr := stack[-1], Expr) or expr in done:
            stack.pop()
        elif waiting := [x for x in expr.operands if isinstance(x, Expr) and x not in done]:
            stack += waiting
        else:
            yield expr


class Values(dict[Expr, Any]):
    """Those of the variables, and of every part that has been computed from them."""

    def __init__(self, variables: Mapping[str, int], default: int | None = None) -> None:
        super().__init__({Variable(name): value for name, value in variables.items()})
        self.default = default


def evaluate(size: Size, values: Values) -> Any:
    for expr in in_order(size, values):
        if (operation := expr.operation) is None:
            values[expr] = values.default
            continue
        meaning = operation if isinstance(operation, Deferred) else _MEANINGS[operation]
        values[expr] = meaning(*[values[x] if isinstance(x, Expr) else x for x in expr.operands])
    result = number(size)
    return values[result] if isinstance(result, Expr) else result


@functools.lru_cache(maxsize=1024)
def _call(call: Deferred) -> Expr:
    return Expr(call, *map(number, _open_sizes(call.arguments)))


def _simplified(operation: Operation, a: Number, b: Number, c: Number = 0) -> Number | None:
    match operation:
        case Operation.WHERE if isinstance(a, int) or b == c:
            return c if a == 0 else b
        case Operation.ADD if 0 in (a, b):
            return b if a == 0 else a
        case Operation.MULTIPLY if {0, 1} & {a, b}:
            return 0 if 0 in (a, b) else b if a == 1 else a
        case Operation.EQUAL if a == b:
            return 1
    is_same = a == b and operation in (Operation.MINIMUM, Operation.MAXIMUM)
    is_neutral = (operation, b) in ((Operation.SUBTRACT, 0), (Operation.DIVIDE, 1))
    return a if is_same or is_neutral else None


_FACTORS: dict[str, Callable[[Size, Size], Number]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": lambda a, b: where(equal(a, 1), b, a),
}


@functools.lru_cache(maxsize=4096)
def _from_polynomial(dim: Symbolic) -> Number:
    total: Number = 0
    for monomial, coefficient in dim.terms.items():
        factors = (
            _FACTORS[f.name](*f.operands) if f.operands else Variable(f.name) for f in monomial
        )
        total += product((*factors, coefficient))
    return total


def _open_sizes(value: Any) -> Iterator[Size]:
    if isinstance(value, Symbolic | Expr):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _open_sizes(item)


def _filled(value: Any, sizes: Iterator[int]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_filled(item, sizes) for item in value])
    return next(sizes) if isinstance(value, Symbolic | Expr) else value
