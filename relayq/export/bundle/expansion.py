"""Operators that have no kernel, spelled with others that have. It takes fixed sizes.

In process the interpreter runs these. A bundle has none, and they are too common to refuse: RoBERTa
numbers its tokens with a running sum, and PyTorch writes an assignment to a slice as a scatter.
"""

import numpy as np

from relayq import ops
from relayq.ir import Function, Node, Uses, const, fixed, rewrite, rule
from relayq.ops import indexing


def expanded(function: Function) -> Function:
    return rewrite(function, (_running_total, _search, _scatter_at_known_places))


@rule(indexing.cumsum, indexing.cumprod)
def _running_total(node: Node, uses: Uses) -> Node:
    """Each round doubles the span that a total covers. Only the rounding of floats changes."""
    combine, neutral = (ops.add, 0) if node.op is indexing.cumsum else (ops.multiply, 1)
    (total,), axis, shape = node.inputs, node.attrs["axis"], fixed(node.shape)
    for shift in (1 << n for n in range(max(shape[axis] - 1, 0).bit_length())):
        widths = [(shift * (a == axis), 0) for a in range(node.rank)]
        kept = [size - before for size, (before, _) in zip(shape, widths, strict=True)]
        earlier = ops.strided_slice(total, begin=[0] * node.rank, shape=kept, steps=[1] * node.rank)
        total = combine(total, ops.pad(earlier, pad_width=widths, pad_value=neutral))
    return total


@rule(indexing.argmax, indexing.argmin)
def _search(node: Node, uses: Uses) -> Node | None:
    """The least index that holds the extreme. If there is a NaN, that is the extreme."""
    (x,), axis = node.inputs, node.attrs["axis"]
    count = fixed(x.shape)[axis]
    if not count:
        return None
    extreme = (ops.reduce_max if node.op is indexing.argmax else ops.reduce_min)(x, axes=[axis])
    indices = const(np.arange(count).reshape(count, *[1] * (x.rank - axis - 1)), "int64")
    unless_nan = ops.where(ops.equal(x, x), const(count, "int64"), indices)
    return ops.reduce_min(ops.where(ops.equal(x, extreme), indices, unless_nan), axes=[axis])


@rule(indexing.scatter, indexing.scatter_nd)
def _scatter_at_known_places(node: Node, uses: Uses) -> Node | None:
    """Scattering the elements' numbers now tells where each result will come from."""
    x, indices, updates = node.inputs
    if not indices.is_const or node.attrs["combine"] is not None:
        return None
    old, new = fixed([x.tensor.size, updates.tensor.size])
    before = np.arange(old).reshape(fixed(x.shape))
    written = np.arange(old, old + new).reshape(fixed(updates.shape))
    numbered = node.with_inputs([const(before), indices, const(written)])
    sources = ops.evaluate(numbered, [value.value for value in numbered.inputs], {})
    both = ops.concatenate(ops.reshape(x, shape=[old]), ops.reshape(updates, shape=[new]), axis=0)
    return ops.take(both, const(sources), axis=0)
