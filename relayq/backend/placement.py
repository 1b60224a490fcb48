"""Where each tensor should be written, so that it need not be copied afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from relayq import ops
from relayq.backend.facts import Facts
from relayq.ir import Attrs, Dim, Node, Op, Shape
from relayq.kernels.common.kernel import Kernel
from relayq.ops import dynamic
from relayq.ops.movement import Padding, inverse
from relayq.runtime.views import View

# Operators that are another look at their input's memory; None where a copy is needed first.
VIEWS: dict[Op, Callable[[View, Attrs], View | None]] = {
    ops.reshape: lambda view, attrs: view.reshape(**attrs),
    ops.transpose: lambda view, attrs: view.transpose(**attrs),
    ops.strided_slice: lambda view, attrs: view.slice(**attrs),
    ops.broadcast_to: lambda view, attrs: view.broadcast_to(**attrs),
    dynamic.after: lambda view, attrs: view,
}
# Operators whose inputs are parts of their own memory.
JOINS = (ops.concatenate, ops.pad)


def parts(join: Node, whole: View, facts: Facts) -> Iterator[View]:
    """Where in a concatenation or a padded tensor each input lies."""
    padded = join.op is ops.pad
    begin: list[Dim] = [0] * join.rank
    if padded:
        begin = [before for before, _ in facts.spelled(join.attrs["pad_width"])]
    for x in join.inputs:
        shape = facts.spelled(x.shape)
        yield whole.slice(begin, shape)
        if not padded:
            begin[join.attrs["axis"]] += shape[join.attrs["axis"]]


def borders(widths: Padding, whole: View) -> Iterator[View]:
    """The rest of a padded tensor."""
    begin: list[Dim] = [0] * len(widths)
    shape = list(whole.shape)
    for axis, (before, after) in enumerate(widths):
        size = shape[axis]
        for begin[axis], shape[axis] in ((0, before), (size - after, after)):
            yield whole.slice(begin, shape)
        begin[axis], shape[axis] = before, size - before - after


def choose_homes(
    nodes: Sequence[Node],
    outputs: Sequence[tuple[Node, View]],
    kernels: Mapping[Node, Kernel],
    facts: Facts,
    allocate: Callable[[Shape, str], View],
) -> dict[Node, View]:
    """Working back from the outputs, let producers write where their results are wanted.

    Only `nodes` may be placed. Every join gets a home. A reshape uses its own only if it has to
    copy.
    """
    homes: dict[Node, View] = {}
    movable = set(nodes)

    def place(node: Node, view: View | None) -> None:
        while view is not None and node in movable and node.op in (ops.reshape, ops.transpose):
            if node.op is ops.reshape:
                homes.setdefault(node, view)
                view = view.reshape(facts.spelled(node.inputs[0].shape))
            else:
                view = view.transpose(inverse(node.attrs["axes"]))
            node = node.inputs[0]
        if view is None or node in homes or node not in movable:
            return
        if (
            kernels[node].writes(view)
            if node in kernels
            else node.op in JOINS and view.is_contiguous()
        ):
            homes[node] = view

    for node, view in outputs:
        if node in movable and view.shape == facts.spelled(node.shape):
            place(node, view)
    for node in reversed(nodes):
        if node.op in JOINS:
            whole = homes.setdefault(node, allocate(node.shape, node.dtype))
            for x, part in zip(node.inputs, parts(node, whole, facts), strict=True):
                place(x, part)
        elif node.op is ops.reshape and node.inputs[0].op is ops.transpose:
            place(node, allocate(node.shape, node.dtype))
    return homes
