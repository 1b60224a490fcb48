"""A language model's function, reshaped for generating and for validation."""

from __future__ import annotations

from collections.abc import Collection

from relayq import ops
from relayq.ir import Dim, Function, Node, dims, substitute, variable
from relayq.ir.language import LOGITS
from relayq.ir.types import symbols_in

# The name of the output that alone is compared, where a function has it.
DISTRIBUTION = "~distribution"
# Of each passage. A profile's samples hold them, and a row has a number for each word.
_COMPARED_TOKENS = 32


def with_last_logits(function: Function) -> Function:
    """Lowering then narrows all that only the other tokens' logits needed."""
    pairs = zip(function.output_names, function.outputs, strict=True)
    return function.with_outputs([_last(x, 1) if name == LOGITS else x for name, x in pairs])


def with_distribution(function: Function) -> Function:
    """With a last output: the square roots of the probabilities of some tokens, in one row.

    Where they change little, twice their squared error is the KL divergence.
    """
    logits = function.outputs[function.output_names.index(LOGITS)]
    rows = _last(logits, dims.minimum(logits.shape[1], _COMPARED_TOKENS))
    roots = ops.sqrt(ops.softmax(rows, axis=2))
    compared = ops.reshape(roots, shape=(rows.shape[0], dims.product(rows.shape[1:])))
    outputs = (*function.outputs, compared.replace(name=DISTRIBUTION))
    names = (*function.output_names, DISTRIBUTION)
    return Function(function.params, outputs, names, function.conditions)


def without_distribution(function: Function) -> Function:
    outputs, names = function.outputs[:-1], function.output_names[:-1]
    return Function(function.params, outputs, names, function.conditions)


def kl_divergence(sqnr_db: float) -> float:
    """In nats for each token, from the SQNR of that output."""
    return float(2 * 10 ** (-sqnr_db / 10))


def _last(logits: Node, count: Dim) -> Node:
    batch, tokens, words = logits.shape
    begin, shape = (0, tokens - count, 0), (batch, count, words)
    return ops.strided_slice(logits, begin=begin, shape=shape, steps=(1, 1, 1))


def hoist(function: Function, steady: Collection[str]) -> tuple[Function, Function]:
    """What the `steady` inputs alone decide, and the rest, whose last inputs are those results."""
    given = [param for param in function.params if param.label in steady]
    known = symbols_in(tuple(param.shape for param in given))
    early, late = set(given), set(function.params) - set(given)
    for node in function.nodes[len(function.params) :]:
        if not late.isdisjoint(node.inputs) or symbols_in(tuple(node.attrs.values())) - known:
            late.add(node)
        elif not early.isdisjoint(node.inputs):
            early.add(node)
    read = (x for node in function.nodes if node in late for x in node.inputs)
    crossing = [x for x in dict.fromkeys(read) if x in early and x not in given]
    params = {x: variable(f"hoisted {index}", x.tensor) for index, x in enumerate(crossing)}
    conditions = [condition for condition in function.conditions if condition.symbols <= known]
    rest = Function(
        [*function.params, *params.values()],
        substitute(function.outputs, params),
        function.output_names,
        function.conditions,
    )
    return Function(given, crossing, [x.label for x in params.values()], conditions), rest
