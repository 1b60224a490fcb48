"""Hold attributes that come from text to the kinds that their operator's type rule declares."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Mapping, Sequence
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
        if not _conforms(value, kinds.get(key, Any)):
            raise Error(f"its attribute {key!r} cannot be {value!r:.60}")


def _conforms(value: object, hint: Any) -> bool:
    if isinstance(hint, type) and hint in _KINDS:
        return isinstance(value, _KINDS[hint])
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hasattr(kind, "__value__"):  # made by a `type` statement, as NumPy 2.5's `NDArray` is
        return _conforms(value, kind.__value__)
    if kind in (types.UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if kind in (tuple, Sequence) and parts:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if kind is Sequence or parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_conforms, value, parts))
    return isinstance(value, _KINDS.get(kind, object))
