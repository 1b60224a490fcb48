"""The reference interpreter: slow, plain, and the definition of what a module computes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from relayq.errors import Error
from relayq.host.limits import require_memory
from relayq.ir import Array, Function, Node, Symbolic, TensorType, check_conditions, dims
from relayq.ir.rewriting import specialize_attr
from relayq.runtime.shapes import KnownSizes, bind_sizes

Value: TypeAlias = Array | tuple[Array, ...]
# Runs a function that a node holds as an attribute, given the sizes known around it.
Runner: TypeAlias = Callable[[Function, Sequence[Array], KnownSizes], list[Array]]


def interpret(
    function: Function, arguments: Sequence[Array], sizes: KnownSizes | None = None
) -> list[Array]:
    """The outputs of `function`."""
    return run_nodes(function, arguments, dict(sizes or {}), interpret)


def run_nodes(
    function: Function, arguments: Sequence[Array], sizes: KnownSizes, run: Runner
) -> list[Array]:
    """The same, adding to `sizes`. A value is dropped as soon as its last reader has run."""
    values: dict[Node, Any] = dict(zip(function.params, arguments, strict=True))
    bind_sizes([param.tensor for param in function.params], arguments, sizes)
    check_conditions(function.conditions, sizes)
    uses = function.uses()
    for node in function.nodes[len(function.params) :]:
        known = len(sizes)
        values[node] = evaluate(node, [values[x] for x in node.inputs], sizes, run)
        if len(sizes) > known:
            check_conditions(function.conditions, sizes)
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[output] for output in function.outputs]


def evaluate(
    node: Node, inputs: Sequence[Value], sizes: KnownSizes, run: Runner = interpret
) -> Any:
    """The value of one node. A size that only its result reveals is added to `sizes`."""
    if node.is_const:
        return node.value

    def resolve(attr: Any) -> Any:
        if isinstance(attr, Function):
            return lambda *arguments: run(attr, arguments, sizes)
        return specialize_attr(attr, sizes)

    attrs = {key: resolve(attr) for key, attr in node.attrs.items()}
    try:
        if _is_symbolic(node):
            _check_types(node, inputs, attrs)
        _require_room(node, sizes)
        with np.errstate(all="ignore"):
            result = node.op.evaluate(*inputs, **attrs)
            several = isinstance(node.type, tuple)
            types = node.type if isinstance(node.type, tuple) else (node.type,)
            pairs = zip(result if several else [result], types, strict=True)
            arrays = tuple(np.asarray(value).astype(t.dtype, copy=False) for value, t in pairs)
        bind_sizes(types, arrays, sizes)
    except (Error, ValueError, IndexError, MemoryError) as problem:
        raise Error(f"{node.op.name} at {node.label!r}: {problem}") from None
    return arrays if several else arrays[0]


def _require_room(node: Node, sizes: KnownSizes) -> None:
    """A result may be a view that takes no memory, but its readers would never finish."""
    if isinstance(node.type, TensorType):
        count = dims.product(dims.substitute(dim, sizes) for dim in node.shape)
        if isinstance(count, int):
            require_memory(count * np.dtype(node.dtype).itemsize, "its result")


def _is_symbolic(node: Node) -> bool:
    types = [x.type for x in (node, *node.inputs) if isinstance(x.type, TensorType)]
    return any(isinstance(dim, Symbolic) for kind in types for dim in kind.shape)


def _check_types(node: Node, inputs: Sequence[Value], attrs: dict[str, Any]) -> None:
    """A type rule lets unknown sizes pass, so it runs again once they are known."""
    arrays = [value for value in inputs if not isinstance(value, tuple)]
    if len(arrays) == len(inputs) and not any(map(callable, attrs.values())):
        node.op.infer(*map(TensorType.of, arrays), **attrs)
