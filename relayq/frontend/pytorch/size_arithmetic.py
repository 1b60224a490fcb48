"""Python's arithmetic on dynamic sizes, in ONNX, whose integers divide and promote otherwise."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, tensor
from onnxscript import opset20 as onnx

# The exporter takes a float to be a float32. Its float64 goes with it, since a size is rounded
# from that: int(100 * 0.29) is 28, and in float32 it is 29.
_EXACT = "relayq.exact"


def _is_float(number: Any) -> bool:
    if isinstance(number, int | float):
        return isinstance(number, float)
    return bool(number.dtype.is_floating_point())


def _double(number: Any) -> Any:
    if isinstance(number, int | float):
        return onnx.Constant(value=tensor(number, dtype=DataType.DOUBLE))
    exact = number.meta.get(_EXACT)
    return onnx.Cast(number, to=DataType.DOUBLE) if exact is None else exact


def _float(exact: Any) -> Any:
    rounded = onnx.Cast(exact, to=DataType.FLOAT)
    rounded.meta[_EXACT] = exact
    return rounded


def _arithmetic(
    on_floats: Callable[..., Any], on_integers: Callable[..., Any] | None = None
) -> Any:
    def translate(a: Any, b: Any) -> Any:
        if on_integers is None or _is_float(a) or _is_float(b):
            return _float(on_floats(_double(a), _double(b)))
        return on_integers(a, b)

    return translate


def _comparison(compare: Callable[..., Any]) -> Any:
    def translate(a: Any, b: Any) -> Any:
        return compare(_double(a), _double(b)) if _is_float(a) or _is_float(b) else compare(a, b)

    return translate


def _rounding(rounded: Callable[..., Any]) -> Any:
    def translate(number: Any) -> Any:
        return onnx.Cast(rounded(_double(number)), to=DataType.INT64)

    return translate


def _floor_divide(a: Any, b: Any) -> Any:
    """ONNX's Div rounds towards zero, and `-(-n // 2)` needs the floor."""
    return onnx.Div(onnx.Sub(a, onnx.Mod(a, b)), b)


def _float_remainder(a: Any, b: Any) -> Any:
    return onnx.Mod(onnx.Add(onnx.Mod(a, b, fmod=1), b), b, fmod=1)


def _float_floor_divide(a: Any, b: Any) -> Any:
    return onnx.Round(onnx.Div(onnx.Sub(a, _float_remainder(a, b)), b))


def _power(base: Any, exponent: Any) -> Any:
    whole = not (isinstance(exponent, int) and exponent < 0)
    return _arithmetic(onnx.Pow, onnx.Pow if whole else None)(base, exponent)


def _to_float(number: Any) -> Any:
    return _float(_double(number))


def _negative(number: Any) -> Any:
    return _float(onnx.Neg(_double(number))) if _is_float(number) else onnx.Neg(number)


SIZE_TRANSLATIONS = {
    operator.add: _arithmetic(onnx.Add, onnx.Add),
    operator.sub: _arithmetic(onnx.Sub, onnx.Sub),
    operator.mul: _arithmetic(onnx.Mul, onnx.Mul),
    operator.truediv: _arithmetic(onnx.Div),
    operator.floordiv: _arithmetic(_float_floor_divide, _floor_divide),
    operator.mod: _arithmetic(_float_remainder, onnx.Mod),
    operator.pow: _power,
    operator.neg: _negative,
    operator.eq: _comparison(onnx.Equal),
    operator.ne: _comparison(lambda a, b: onnx.Not(onnx.Equal(a, b))),
    operator.lt: _comparison(onnx.Less),
    operator.le: _comparison(onnx.LessOrEqual),
    operator.gt: _comparison(onnx.Greater),
    operator.ge: _comparison(onnx.GreaterOrEqual),
    math.floor: _rounding(onnx.Floor),
    math.ceil: _rounding(onnx.Ceil),
    math.trunc: _rounding(onnx.Identity),
    round: _rounding(onnx.Round),
    torch.sym_float: _to_float,
    torch.sym_max: _arithmetic(onnx.Max, onnx.Max),
    torch.sym_min: _arithmetic(onnx.Min, onnx.Min),
}
