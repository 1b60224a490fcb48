"""The recurrence of an RNN, a GRU or an LSTM. A task takes one sample through all its steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array, Node, Op
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import DOT_BYTES, Builder, Variable
from relayq.kernels.cpu.gemm import add_products
from relayq.kernels.cpu.isa import FLOAT
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.packing import pack_panels
from relayq.kernels.cpu.rows import Row
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import cells, recurrent
from relayq.runtime.expressions import product, rounded_up
from relayq.runtime.views import View

# One sample is a single row, so only the tile's width can hide the latency of its sums.
PANEL_VECTORS = 8


class Sequences(NamedTuple):
    """The inputs and outputs are dense. A thread's scratch is made of lines of `line_bytes`."""

    steps: Word
    batch: Word
    size: Word
    gates: Pointer
    lengths: Pointer
    outputs: Pointer
    scratch: Pointer
    line_bytes: Word


class State(NamedTuple):
    initial: Pointer
    final: Pointer


class Weights(NamedTuple):
    """Those of one phase. Each gate's rows are padded to whole vectors."""

    panels: Pointer
    panel_count: Word
    scales: Pointer


class Constants(NamedTuple):
    address: Pointer


@dataclass(frozen=True)
class RecurrentCode:
    op: Op
    operands: int
    attrs: tuple[tuple[str, Any], ...]
    reverse: bool

    @property
    def cell(self) -> cells.Cell:
        return recurrent.CELLS[self.op](self.operands, **dict(self.attrs))

    @property
    def is_integer(self) -> bool:
        return self.op in recurrent.INTEGER_FORMS.values()

    @property
    def gates(self) -> int:
        return self.cell.phases[-1].gates.stop

    @property
    def scratch_lines(self) -> int:
        """The slots, the codes of one of them, and the products of every gate."""
        return cells.SLOTS + 1 + self.gates

    def emit(self, v: Builder) -> None:
        _Recurrence(v, self).emit()


class _Recurrence:
    def __init__(self, v: Builder, code: RecurrentCode) -> None:
        self.v, self.code, self.cell, self.m = v, code, code.cell, VectorMath(v)
        self.a = a = v.arguments(Sequences)
        self.states = [v.arguments(State) for _ in range(self.cell.states)]
        self.weights = [v.arguments(Weights) for _ in self.cell.phases]
        self.constants = v.arguments(Constants).address if self.cell.constants else None
        first = a.scratch + v.thread * a.line_bytes * code.scratch_lines
        lines = [first + a.line_bytes * line for line in range(cells.SLOTS + 2)]
        *self.slots, self.codes, self.products = lines
        self.state_bytes = a.size * FLOAT

    def emit(self) -> None:
        v, a = self.v, self.a
        length = v.load(a.lengths + v.task * 4, "int32").cast("int64")
        v.status.value = (length.unsigned() > a.steps).cast("int64")
        for slot, state in zip(self.slots, self.states, strict=False):
            self._copy(state.initial + v.task * self.state_bytes, slot)
        with v.loop(0, a.steps) as index:
            step = a.steps - 1 - index if self.code.reverse else index
            row = step * a.batch + v.task
            with v.when(step < length):
                for phase, weights in zip(self.cell.phases, self.weights, strict=True):
                    self._multiply(self.slots[phase.source], weights)
                    self._update(phase, a.gates + row * self.state_bytes * self.code.gates)
            self._copy(self.slots[cells.HIDDEN], a.outputs + row * self.state_bytes, step < length)
        for slot, state in zip(self.slots, self.states, strict=False):
            self._copy(slot, state.final + v.task * self.state_bytes)

    def _copy(self, source: Value, target: Value, active: Value | None = None) -> None:
        v = self.v
        for unit, count in v.blocks(0, self.a.size, v.isa.lanes):
            x = self._load(source, unit, count)
            v.store(target + unit * FLOAT, x if active is None else active.select(x, 0), count)

    def _load(self, address: Value, unit: Value, count: Value | None = None) -> Value:
        return self.v.load(address + unit * FLOAT, "float32", self.v.isa.lanes, count)

    def _multiply(self, state: Value, weights: Weights) -> None:
        v, lanes = self.v, self.v.isa.lanes
        scale = self._quantize(state) if self.code.is_integer else None
        sums = "float32" if scale is None else "int32"
        source, depth = (state, self.state_bytes) if scale is None else (self.codes, self.a.size)
        width, address = PANEL_VECTORS * lanes, Variable(weights.panels)

        def next_weights() -> list[Value]:
            first = address.value
            address.value += width * DOT_BYTES
            return [v.load(first + n * DOT_BYTES, sums, lanes) for n in range(0, width, lanes)]

        with v.loop(0, weights.panel_count * width, width) as column:
            zeros = [v.constant(0, sums, lanes)] * PANEL_VECTORS
            totals = list(map(Variable, zeros if scale is None else next_weights()))
            with v.loop(0, depth, DOT_BYTES) as k:
                add_products(v, totals, v.load(source + k, sums), next_weights())
            for index, total in enumerate(totals):
                unit, x = column + index * lanes, total.value
                if scale is not None:
                    x = x.cast("float32") * self._load(weights.scales, unit) * scale
                v.store(self.products + unit * FLOAT, x)

    def _quantize(self, state: Value) -> Value:
        v, m = self.v, self.m
        low, high = Row(v, state, self.a.size).extremes()
        scale: Value = recurrent.state_scale(m, m.maximum(-low, high))
        zero_point = v.constant(recurrent.STATE_ZERO_POINT, "int32")
        with v.loop(0, self.a.size, v.isa.lanes) as unit:
            v.store(
                self.codes + unit,
                m.round_to_bytes(self._load(state, unit) * (1 / scale), zero_point),
            )
        return scale

    def _update(self, phase: cells.Phase, inputs: Value) -> None:
        v, size, lanes = self.v, self.a.size, self.v.isa.lanes
        padded = (size + lanes - 1) // lanes * lanes
        for unit, count in v.blocks(0, size, lanes):
            x = [self._load(inputs, unit + size * gate, count) for gate in phase.gates]
            past = [self._load(self.products, unit + padded * n) for n in range(len(phase.gates))]
            slots = {n: self._load(slot, unit, count) for n, slot in enumerate(self.slots)}
            constants = [
                self._load(self.constants, unit + size * n, count)
                for n in range(self.cell.constants)
                if self.constants is not None
            ]
            for n, value in phase.update(self.m, x, past, slots, constants).items():
                v.store(self.slots[n] + unit * FLOAT, value)


class Recurrent(Kernel):
    ops = tuple(recurrent.CELLS)
    packed = (1,)
    failure = "a sequence's length is negative or more than the number of steps"
    code: RecurrentCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        gates, weight = anchor.inputs[:2]
        return gates.dtype == "float32" and weight.is_const and weight.value.size > 0

    @property
    def description(self) -> str:
        kind = self.anchor.op.name.partition(".")[2]
        return f"{kind} {'int8' if self.code.is_integer else 'float32'}"

    def prepare(self) -> None:
        attrs, weight = dict(self.anchor.attrs), self.anchor.inputs[1].value
        reverse, scales = attrs.pop("reverse"), attrs.pop("weight_scale", np.ones(len(weight), "f"))
        operands = len(self.anchor.inputs) - 3
        self.code = RecurrentCode(self.anchor.op, operands, tuple(sorted(attrs.items())), reverse)
        self._weights = [self._pack(weight, scales, phase.gates) for phase in self.code.cell.phases]

    def _pack(self, weight: Array, scales: Array, gates: Sequence[int]) -> Weights:
        size, width = weight.shape[1], PANEL_VECTORS * self.isa.lanes
        spare = [(0, 0), (0, -size % self.isa.lanes), (0, 0)]
        rows = np.pad(weight.reshape(-1, size, size)[gates], spare).reshape(1, -1, 1, size)
        panels = pack_panels(rows, PANEL_VECTORS, self.isa, recurrent.STATE_ZERO_POINT)
        scales = np.pad(scales.reshape(-1, size)[gates], spare[:2]).ravel()
        scales = np.pad(scales, (0, -len(scales) % width))
        addresses = [self.constants.add(array).address for array in (panels, scales)]
        return Weights(addresses[0], len(panels), addresses[1])

    def reads(self, position: int, view: View) -> bool:
        return view.is_contiguous(len(view.shape))

    def launches(self, call: Call) -> Iterator[Launch]:
        (gates, lengths, *operands), (outputs, *finals) = call.inputs, call.results
        steps, batch, size = outputs.shape
        line_bytes = rounded_up(size, PANEL_VECTORS * self.isa.lanes) * FLOAT
        scratch = call.scratch(product((call.threads, self.code.scratch_lines, line_bytes)))
        sequences = Sequences(
            steps, batch, size, gates.address, lengths.address, outputs.address, scratch, line_bytes
        )
        states = [State(a.address, b.address) for a, b in zip(operands, finals, strict=False)]
        constants = [Constants(view.address) for view in operands[len(finals) :]]
        yield launch(self.code, batch, sequences, *states, *self._weights, *constants)
