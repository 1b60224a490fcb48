"""Einsum, as transposes, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.frontend.onnx.converters.linear import matmul
from relayq.ir import Node, dims
from relayq.ir.types import require


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    x: Node
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[dims.Dim]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Node:
        return compose.transpose(self.x, map(self.labels.index, labels))


@converts("Einsum")
def einsum(call: Call, *operands: Node, equation: str) -> Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    require(len(texts) == len(operands), f"{equation!r} takes {len(texts)} inputs")
    terms = [_Term(x, _labels(text, x.rank)) for text, x in zip(texts, operands, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in counts if n.isalpha() and counts[n] == 1))
    unnamed = sum(not label.isalpha() for label in counts) if "..." in wanted else 0
    output = _labels(wanted, len(wanted.replace("...", "")) + unnamed)
    require(counts.keys() >= set(output), f"the output of {equation!r} has a label of its own")

    result, *rest = (_diagonal(call, term) for term in terms)
    while rest:
        other = rest.pop(0)
        result = _contract(call, result, other, {*output, *(n for t in rest for n in t.labels)})
    return _summed(result, output).ordered(output)


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    require(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text), f"{text!r} is not a list of axes")
    before, ellipsis, after = text.partition("...")
    unnamed = range(rank - len(before + after), 0, -1) if ellipsis else ()
    labels = [*before, *map(str, unnamed), *after]
    require(len(labels) == rank, f"{text!r} does not describe {rank} axes")
    return labels


def _diagonal(call: Call, term: _Term) -> _Term:
    for label, count in Counter(term.labels).items():
        if count > 1:
            same = [axis for axis, name in enumerate(term.labels) if name == label]
            others = [axis for axis in range(term.x.rank) if axis not in same]
            x = compose.transpose(term.x, same + others)
            for size in x.shape[1:count]:
                call.require(size, "equal", x.shape[0], f"has two axes labelled {label!r}")
            x = compose.gather(x, [ops.iota(size=x.shape[0])] * count)
            term = _Term(x, [label, *(term.labels[axis] for axis in others)])
    return term


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    x = compose.squeeze(compose.reduce(ops.reduce_sum, term.x, axes), *axes)
    return _Term(x, [label for label in term.labels if label in kept])


def _contract(call: Call, a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(a, {*kept, *b.labels}), _summed(b, {*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = list(map(dims.broadcast, a.sizes(inner), b.sizes(inner)))

    def matrices(term: _Term, free: list[str]) -> Node:
        wide = compose.expand(term.ordered(batch + free + inner), depth)
        sizes = dims.product(term.sizes(free)), dims.product(depth)
        return compose.reshape(wide, (*term.sizes(batch), *sizes))

    left, right = matrices(a, rows), compose.move_axis(matrices(b, columns), -1, -2)
    y = matmul(call, left, right) if inner else left * right
    shape = (*y.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(compose.reshape(y, shape), batch + rows + columns)
