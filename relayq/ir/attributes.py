"""Hold attributes that come from text to the kinds that their operator's type rule declares."""

from __future__ import annotations

import functools
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.ir.dims import Symbolic
from relayq.ir.function import Function
from relayq.ir.node import Attrs, Op
from relayq.ir.types import TensorType

# Python lets a whole number stand for a float or a flag.
_KINDS: dict[Any, tuple[type, ...]] = {
    float: (float, int),
    bool: (int,),
    **{kind: (kind,) for kind in (int, str, type(None), np.ndarray)},
    **{kind: (kind,) for kind in (Function, Symbolic, TensorType)},
}


@functools.cache
def declared(op: Op) -> dict[str, Any]:
    try:
        own = typing.get_type_hints(op.infer)
    except (NameError, TypeError):  # a user's operator, whose annotations need not resolve
        own = {}
    return {**(declared(op.extends) if op.extends else {}), **own}


def require_kinds(attrs: Attrs, kinds: Mapping[str, Any]) -> None:
    for key, value in attrs.items():
        if key in kinds and not _test_for(kinds[key])(value):
            raise Error(f"its attribute {key!r} cannot be {value!r:.60}")


@functools.cache
def _test_for(hint: Any) -> Callable[[Any], bool]:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hasattr(kind, "__value__"):  # made by a `type` statement, as NumPy 2.5's `NDArray` is
        return _test_for(kind.__value__)
    if kind in (types.UnionType, typing.Union):
        options = list(map(_test_for, parts))
        return lambda value: any(test(value) for test in options)
    if parts and (kind is Sequence or (kind is tuple and parts[-1] is ...)):
        each = _test_for(parts[0])
        return lambda value: isinstance(value, tuple) and all(map(each, value))
    if parts and kind is tuple:
        tests = list(map(_test_for, parts))
        return lambda value: (
            isinstance(value, tuple)
            and len(value) == len(tests)
            and all(map(operator.call, tests, value))
        )
    classes = _KINDS.get(kind, object)
    return lambda value: isinstance(value, classes)
