"""A function with fixed sizes as a list of steps for a microcontroller, and their one workspace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.backend.compiled import lower
from relayq.backend.facts import Facts, nbytes_of
from relayq.backend.overlap import Layout, lay_out, size_of
from relayq.backend.placement import JOINS, VIEWS, borders, parts
from relayq.errors import Error, listed
from relayq.ir import ITEM, Array, Function, Node, TensorType, fixed
from relayq.kernels.common.kernel import anchor_of
from relayq.kernels.cpu.epilogue import has_vector_form
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.mcu.builder import Builder, Tensor
from relayq.kernels.mcu.catalog import kernel_for
from relayq.kernels.mcu.cores import Core
from relayq.kernels.mcu.kernel import Kernel, copy
from relayq.ops.fusion import fused
from relayq.passes.base import Pass
from relayq.passes.lowering import LowerRotations, UnpackWeights
from relayq.passes.lowering.fuse import computed_nodes
from relayq.passes.lowering.rescales import LowerRescalesInWords
from relayq.passes.lowering.row_operators import ExpandRowOperators
from relayq.passes.simplification import Simplify
from relayq.runtime.program import Buffer, Storage
from relayq.runtime.views import View


class Step(NamedTuple):
    label: str
    emit: Callable[[Builder], None]
    buffers: Sequence[Buffer]  # all that it reads or writes, but for constants
    failure: str = ""  # why it may return 1


class Schedule(NamedTuple):
    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    layout: Layout
    peak: str  # the step at which most of the workspace is in use


class _Device:
    layout_passes: Sequence[Pass] = (ExpandRowOperators(), LowerRotations())
    kernel_for = staticmethod(kernel_for)
    has_formula = staticmethod(functools.partial(has_vector_form, isa=Isa(())))


def schedule(function: Function, core: Core, inner_outputs: int = 0) -> Schedule:
    """The first `inner_outputs` lie in the workspace, and last until the end."""
    for step in UnpackWeights(all=True), Simplify(), LowerRescalesInWords():
        function = step.run(function)
    function = lower(function, _Device())
    work = computed_nodes(function).difference(function.params)
    if lacking := [x for x in function.nodes if x in work and not _is_supported(x)]:
        names = dict.fromkeys(f"{node.op.name} at {node.label!r}" for node in lacking)
        raise Error(
            f"{core.name} has no kernel for {listed(names, 10, str)}; take the part that has "
            "kernels with relayq.cut, or --cut-inputs and --cut-outputs, and do the rest in C"
        )
    return _Scheduler(function, core, inner_outputs).finished()


def _is_supported(node: Node) -> bool:
    return node.op in (*VIEWS, *JOINS, ITEM) or kernel_for(node) is not None


class _Scheduler:
    def __init__(self, function: Function, core: Core, inner_outputs: int) -> None:
        self._core = core
        self._steps: list[Step] = []
        self._leads: dict[tuple[Buffer, Buffer], int] = {}
        self._values: dict[Node, Any] = {}
        self._inputs = [_dense(x.tensor, Storage.INPUT) for x in function.params]
        self._outputs = [
            _dense(x.tensor, Storage.ARENA if n < inner_outputs else Storage.OUTPUT)
            for n, x in enumerate(function.outputs)
        ]
        self._tensors = dict(zip(function.params, self._inputs, strict=True))
        self._homes: dict[Node, Tensor] = {}
        for node, target in zip(function.outputs, self._outputs, strict=True):
            while node.op is ops.reshape:
                node = node.inputs[0]
            view = View.dense(target.view.buffer, node.shape, target.view.itemsize)
            self._homes.setdefault(node, target.seen_as(view))
        computed = computed_nodes(function)
        for node in function.nodes[len(function.params) :]:
            if node in computed:
                self._tensors[node] = self._computed(node)
            else:
                self._values[node] = ops.evaluate(node, [self._values[x] for x in node.inputs], {})
        for node, target in zip(function.outputs, self._outputs, strict=True):
            if self._tensor(node) != target:
                self._copy(node, self._tensor(node), target)

    def finished(self) -> Schedule:
        inputs, outputs = ([x.view.buffer for x in side] for side in (self._inputs, self._outputs))
        lives: dict[Buffer, range] = {}
        for number, buffers in enumerate([*(step.buffers for step in self._steps), outputs]):
            for buffer in (x for x in buffers if x.storage is Storage.ARENA):
                lives[buffer] = range(
                    lives[buffer].start if buffer in lives else number, number + 1
                )
        leads = {
            (result, source): lead
            for (result, source), lead in self._leads.items()
            if result in lives and source in lives and lives[source][-1] == lives[result][0]
        }
        layout = lay_out(lives, leads)

        def span(number: int) -> int:
            starts = {x: at for x, at in layout.offsets.items() if number in lives[x]}
            ends = (at + size_of(x) for x, at in starts.items())
            return max(ends, default=0) - min(starts.values(), default=0)

        peak = self._steps[max(range(len(self._steps)), key=span)].label if self._steps else ""
        return Schedule(self._steps, inputs, outputs, layout, peak)

    def _tensor(self, node: Node) -> Tensor:
        if node not in self._tensors:
            self._tensors[node] = Tensor.of(np.asarray(self._values[node]))
        return self._tensors[node]

    def _computed(self, node: Node) -> Tensor:
        inputs = list(map(self._tensor, node.inputs))
        if node.op in VIEWS:
            source = inputs[0]
            if VIEWS[node.op](source.view, node.attrs) is None:
                source = self._as_dense(node, source)
            view = VIEWS[node.op](source.view, node.attrs)
            assert view is not None
            return source.seen_as(view)
        if (source_index := _flipped_operand(node, self._values)) is not None:
            source = inputs[source_index]
            return Tensor(source.view, node.dtype, not source.is_flipped)
        result = self._homes.get(node) or _dense(node.tensor, Storage.ARENA)
        if node.op in JOINS:
            self._join(node, inputs, result)
        elif 0 not in result.shape:
            kind = kernel_for(node)
            assert kind is not None
            count = len((anchor_of(node) or node).inputs) * kind.reads_dense
            inputs[:count] = [self._as_dense(node, x) for x in inputs[:count]]
            self._run(node, kind(node, inputs, self._core), result)
        return result

    def _run(self, node: Node, kernel: Kernel, result: Tensor) -> None:
        scratch = Buffer(Storage.ARENA, kernel.scratch_bytes)

        def emit(v: Builder) -> None:
            kernel.emit(v, result, v.addresses.get(scratch, v.constant(0)))

        leads: dict[Buffer, list[int | None]] = {}
        for position, x in enumerate(kernel.inputs):
            leads.setdefault(x.view.buffer, []).append(kernel.lead(position, result))
        for source, each in leads.items():
            if None not in each:
                self._leads[result.view.buffer, source] = max(lead or 0 for lead in each)
        buffers = [result.view.buffer, *leads, *[scratch] * bool(kernel.scratch_bytes)]
        self._add(node, emit, buffers, kernel.failure)

    def _join(self, node: Node, inputs: Sequence[Tensor], whole: Tensor) -> None:
        for source, part in zip(inputs, parts(node, whole.view, Facts((), {})), strict=True):
            self._copy(node, source, whole.seen_as(part))
        if node.op is ops.pad:
            fill = Tensor.of(np.array(node.attrs["pad_value"]).astype(node.dtype))
            for border in borders(node.attrs["pad_width"], whole.view):
                self._copy(node, fill, whole.seen_as(border))

    def _as_dense(self, reader: Node, source: Tensor) -> Tensor:
        if source.is_dense:
            return source
        dense = _dense(TensorType(source.shape, source.dtype), Storage.ARENA)
        self._copy(reader, source, dense)
        return dense

    def _copy(self, node: Node, source: Tensor, target: Tensor) -> None:
        if 0 not in target.shape:
            emit = functools.partial(copy, source=source, target=target)
            self._add(node, emit, [target.view.buffer, source.view.buffer])

    def _add(
        self,
        node: Node,
        emit: Callable[[Builder], None],
        buffers: Sequence[Buffer],
        failure: str = "",
    ) -> None:
        last = node.attrs["body"].outputs[0] if node.op is fused else node
        label = (node.origin and node.origin.layer) or node.name or last.label
        changing = [x for x in dict.fromkeys(buffers) if x.storage is not Storage.CONSTANT]
        self._steps.append(Step(label, emit, changing, failure))


def _dense(kind: TensorType, storage: Storage) -> Tensor:
    buffer = Buffer(storage, nbytes_of(kind.shape, kind.dtype))
    view = View.dense(buffer, fixed(kind.shape), np.dtype(kind.dtype).itemsize)
    return Tensor(view, kind.dtype, kind.dtype == "uint8" and storage is Storage.ARENA)


def _flipped_operand(node: Node, constants: Mapping[Node, Array]) -> int | None:
    """Which operand's top bit a node changes, as from int8 to uint8, if it does no more."""
    if node.op is not fused or anchor_of(node):
        return None
    (position, *others) = (n for n, x in enumerate(node.inputs) if x not in constants)
    x, scalars = node.inputs[position], [y for y in node.inputs if y in constants]
    are_bytes = {x.dtype, node.dtype} == {"int8", "uint8"} and x.shape == node.shape
    if others or not are_bytes or any(y.tensor.size != 1 for y in scalars):
        return None
    every, body = np.arange(256, dtype=np.uint8), node.attrs["body"]
    given = (every.view(x.dtype) if y is x else constants[y].ravel() for y in node.inputs)
    values = dict(zip(body.params, given, strict=True))
    for inner in body.nodes[len(body.params) :]:
        values[inner] = inner.op.evaluate(*map(values.get, inner.inputs), **inner.attrs)
    return position if (values[body.outputs[0]].view(np.uint8) == every ^ 128).all() else None
