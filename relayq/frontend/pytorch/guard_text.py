"""Reading, without running it, the Python in which an exported program keeps its guards."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from relayq.errors import Error
from relayq.frontend.pytorch import internals

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: sympy.Mod,
    ast.Pow: lambda a, b: sympy.Pow(a, b, evaluate=False),
    ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge, ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": sympy.Abs,
    "max": sympy.Max,
    "min": sympy.Min,
    "math.ceil": sympy.ceiling,
    "math.floor": sympy.floor,
    "math.trunc": sympy.Function("TruncToInt"),
    "torch.sym_float": lambda x: x,
    "torch.sym_max": sympy.Max,
    "torch.sym_min": sympy.Min,
}


def read_guard(text: str, arguments: Mapping[str, Any]) -> Any:
    """SymPy's form of a guard such as `L['x'].size()[1] % 4 == 0`, where `L` is `arguments`."""
    try:
        return _read(ast.parse(text, mode="eval").body, arguments)
    except (SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise Error(
            f"the program holds only where {text[:200]!r}, which a built model cannot check: "
            "export it with that size fixed"
        ) from None


def _read(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def apply(function: Callable[..., Any], *operands: ast.expr) -> Any:
        return function(*(_read(operand, arguments) for operand in operands))

    match node:
        case ast.Constant(value=int() | float() as number):
            return sympy.sympify(number)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return apply(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(unary, operand):
            return apply(_OPERATORS[type(unary)], operand)
        case ast.BoolOp(logical, values):
            return apply(_OPERATORS[type(logical)], *values)
        case ast.Subscript(ast.Call(ast.Attribute(source, "size"), []), ast.Constant(int(axis))):
            tensor = _argument(source, arguments)
            if torch.is_tensor(tensor):
                return sympy.sympify(internals.expression(tensor.shape[axis]), strict=True)
        case ast.Call(function, operands, []):
            return apply(_FUNCTIONS[ast.unparse(function)], *operands)
    raise KeyError(node)


def _argument(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name("L"):
            return arguments
        case ast.Subscript(source, ast.Constant(key)) | ast.Attribute(source, key):
            parent = _argument(source, arguments)
            if isinstance(parent, dict) and key not in parent and isinstance(key, int):
                return list(parent.values())[key]  # a named tuple's field
            if isinstance(parent, dict | list):
                return parent[key]  # type: ignore[index]
    raise KeyError(node)
