"""Structural equality: the same computation, whatever its tensors are called."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from relayq.ir.function import Function, IRModule, free_vars
from relayq.ir.node import VAR, Attrs, Node
from relayq.ir.types import Array

Comparable: TypeAlias = IRModule | Function | Node


def structural_equal(lhs: Comparable, rhs: Comparable, map_free_vars: bool = False) -> bool:
    """Equality up to the names of tensors and the sharing of constants."""
    return _difference(lhs, rhs, map_free_vars) is None


def assert_structural_equal(lhs: Comparable, rhs: Comparable, map_free_vars: bool = False) -> None:
    if (difference := _difference(lhs, rhs, map_free_vars)) is not None:
        sides = (x if isinstance(x, IRModule) else IRModule.from_expr(x) for x in (lhs, rhs))
        raise AssertionError("\n\n".join([difference, *map(repr, sides)]))


def attr_key(value: Any) -> Hashable:
    """A key that is equal for equal attributes, and tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(attr_key, value))
    return repr(value) if isinstance(value, float | bool) else (value,)


def array_key(array: Array) -> Hashable:
    """The same for an array, without a copy of its bytes."""
    return array.dtype.name, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _difference(lhs: Comparable, rhs: Comparable, map_free_vars: bool) -> str | None:
    if isinstance(lhs, IRModule) and isinstance(rhs, IRModule):
        if lhs.functions.keys() != rhs.functions.keys() or not _same_attrs(lhs.attrs, rhs.attrs):
            return "the modules have different functions or attributes"
        differences = (_difference(lhs[name], rhs[name], False) for name in lhs.functions)
        return next(filter(None, differences), None)
    if isinstance(lhs, Function) and isinstance(rhs, Function):
        if (len(lhs.params), len(lhs.outputs)) != (len(rhs.params), len(rhs.outputs)):
            return f"{lhs!r} differs from {rhs!r}"
        needs = [{(c.size, c.relation, c.other) for c in f.conditions} for f in (lhs, rhs)]
        if needs[0] != needs[1]:
            return "the functions have different conditions on their sizes"
        return _graph_difference(lhs.outputs + lhs.params, rhs.outputs + rhs.params)
    if isinstance(lhs, Node) and isinstance(rhs, Node):
        if not map_free_vars and free_vars(lhs) != free_vars(rhs):
            return "the expressions read different variables"
        return _graph_difference([lhs], [rhs])
    return f"{type(lhs).__name__} differs from {type(rhs).__name__}"


def _graph_difference(lhs: Sequence[Node], rhs: Sequence[Node]) -> str | None:
    forward: dict[Node, Node] = {}
    backward: dict[Node, Node] = {}
    stack = list(zip(lhs, rhs, strict=True))
    while stack:
        a, b = stack.pop()
        if forward.get(a) is b:
            continue
        if a in forward or b in backward:
            return f"{a!r} and {b!r} are {'bound' if a.op is VAR else 'shared'} differently"
        if a.op is not b.op or len(a.inputs) != len(b.inputs) or not _same_attrs(a.attrs, b.attrs):
            return f"{a!r} differs from {b!r}"
        if not a.is_const:
            forward[a], backward[b] = b, a
        stack.extend(zip(a.inputs, b.inputs, strict=True))
    return None


def _same_attrs(lhs: Attrs, rhs: Attrs) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Function) and isinstance(b, Function):
            return structural_equal(a, b)
        return a is b or attr_key(a) == attr_key(b)

    return lhs.keys() == rhs.keys() and all(same(lhs[key], rhs[key]) for key in lhs)
