"""The rules of a well-formed module that building a node cannot check."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from relayq.errors import Error
from relayq.ir import dims
from relayq.ir.function import Function, IRModule
from relayq.ir.node import VAR
from relayq.ir.types import TensorType, require

# Of functions within functions. Passes recurse into each, and some start afresh in each.
MAX_NESTING = 40
_verified: weakref.WeakSet[Function] = weakref.WeakSet()  # a function never changes


def verify(mod: IRModule) -> IRModule:
    """Return the module, or raise an error that says how it is malformed."""
    for name, function in mod.functions.items():
        if function in _verified:
            continue
        try:
            require(all(p.name is not None for p in function.params), "an input has no name")
            _require_distinct("inputs", (param.label for param in function.params))
            _require_distinct("outputs", function.output_names)
            _verify_function(function, set(), 0)
        except Error as problem:
            raise Error(f"function {name!r} is malformed: {problem}") from None
        _verified.add(function)
    return mod


def require_nesting(depth: int) -> None:
    require(depth <= MAX_NESTING, f"functions nest over {MAX_NESTING} deep, which is the limit")


def _verify_function(function: Function, outer_symbols: set[str], depth: int) -> None:
    require_nesting(depth)
    require(function.outputs, "it has no output")
    params = set(function.params)
    require(len(params) == len(function.params), "a parameter is listed twice")
    require(all(p.op is VAR for p in params), "a parameter is not a variable")
    for output in function.outputs:
        require(isinstance(output.type, TensorType), f"output {output.label!r} is not one tensor")
    known = set(outer_symbols)
    for node in function.nodes:
        if node.op is VAR and node not in params:
            raise Error(f"it reads the variable {node.label!r}, which is not a parameter")
        # A result's size is measured when the node runs, which gives a new symbol its value.
        if node.inputs or node.op is VAR:
            known.update(d.name for d in _symbolic([node.type]) if d.name is not None)
    for node in function.nodes:
        for dim in _symbolic([node.type, *node.attrs.values()]):
            if unknown := dims.symbols(dim) - known:
                raise Error(f"{node.label!r} uses the size {min(unknown)!r}, which nothing sets")
        for value in node.attrs.values():
            if isinstance(value, Function):
                _verify_function(value, known, depth + 1)


def _symbolic(values: Iterable[Any]) -> Iterator[dims.Symbolic]:
    for value in values:
        if isinstance(value, dims.Symbolic):
            yield value
        elif isinstance(value, TensorType):
            yield from _symbolic(value.shape)
        elif isinstance(value, tuple):
            yield from _symbolic(value)


def _require_distinct(what: str, names: Iterable[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    require(not repeated, f"two {what} are named {repeated[:1]}")
