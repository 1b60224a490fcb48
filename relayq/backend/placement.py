"""Where each tensor should be written, so that it need not be copied afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Node, Op, TensorType, fixed
from relayq.kernels.common.kernel import Kernel
from relayq.ops.movement import inverse
from relayq.runtime.program import Buffer, Storage
from relayq.runtime.views import View

# Operators that are another look at their input's memory; None where a copy is needed first.
VIEWS: dict[Op, Callable[[View, Node], View | None]] = {
    ops.reshape: lambda view, node: view.reshape(fixed(node.shape)),
    ops.transpose: lambda view, node: view.transpose(node.attrs["axes"]),
    ops.strided_slice: lambda view, node: view.slice(**node.attrs),
    ops.broadcast_to: lambda view, node: view.broadcast_to(fixed(node.shape)),
}
# Operators whose inputs are parts of their own memory.
JOINS = (ops.concatenate, ops.pad)


def dense_view(kind: TensorType, storage: Storage = Storage.ARENA, index: int = 0) -> View:
    shape, itemsize = fixed(kind.shape), np.dtype(kind.dtype).itemsize
    (size,) = fixed([kind.size])
    return View.dense(Buffer(storage, size * itemsize, index), shape, itemsize)


def parts(join: Node, whole: View) -> Iterator[View]:
    """Where in a concatenation or a padded tensor each input lies."""
    padded = join.op is ops.pad
    begin = [before for before, _ in join.attrs["pad_width"]] if padded else [0] * join.rank
    for x in join.inputs:
        shape = fixed(x.shape)
        yield whole.slice(begin, shape)
        if not padded:
            begin[join.attrs["axis"]] += shape[join.attrs["axis"]]


def borders(pad: Node, whole: View) -> Iterator[View]:
    """The rest of a padded tensor."""
    begin, shape = [0] * pad.rank, list(whole.shape)
    for axis, (before, after) in enumerate(pad.attrs["pad_width"]):
        size = shape[axis]
        for begin[axis], shape[axis] in ((0, before), (size - after, after)):
            yield whole.slice(begin, shape)
        begin[axis], shape[axis] = before, size - before - after


def choose_homes(
    nodes: Sequence[Node], outputs: Sequence[tuple[Node, View]], kernels: Mapping[Node, Kernel]
) -> dict[Node, View]:
    """Working back from the outputs, let producers write where their results are wanted.

    `nodes` are those that are computed on each call. Every join gets a home. A reshape uses its
    own only if it has to copy.
    """
    homes: dict[Node, View] = {}
    computed = set(nodes)

    def place(node: Node, view: View | None) -> None:
        while view is not None and node.op in (ops.reshape, ops.transpose):
            if node.op is ops.reshape:
                homes.setdefault(node, view)
                view = view.reshape(fixed(node.inputs[0].shape))
            else:
                view = view.transpose(inverse(node.attrs["axes"]))
            node = node.inputs[0]
        if view is None or node in homes or node not in computed:
            return
        if (
            kernels[node].writes(view)
            if node in kernels
            else node.op in JOINS and view.is_contiguous()
        ):
            homes[node] = view

    for node, view in outputs:
        place(node, view)
    for node in reversed(nodes):
        if node.op in JOINS:
            whole = homes.setdefault(node, dense_view(node.tensor))
            for x, part in zip(node.inputs, parts(node, whole), strict=True):
                place(x, part)
        elif node.op is ops.reshape and node.inputs[0].op is ops.transpose:
            place(node, dense_view(node.tensor))
    return homes
