"""From a fused function to a program for one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from relayq import ops
from relayq.backend.device import Device
from relayq.backend.memory import plan_arena
from relayq.backend.placement import JOINS, VIEWS, borders, choose_homes, dense_view, parts
from relayq.ir import ITEM, Array, Function, Node, Sizes, TensorType, check_conditions, fixed
from relayq.ir.rewriting import specialize_attr, specialize_nodes
from relayq.kernels.common.kernel import Call, Kernel, Launch
from relayq.passes.lowering.fuse import varying_nodes
from relayq.runtime.limits import require_memory
from relayq.runtime.program import Address, Buffer, Program, Step, Storage
from relayq.runtime.views import ConstantPool, View

# Large enough for the system to back with huge pages; only what is used becomes resident.
_POOL_BLOCK_BYTES = 32 << 20


def runs_natively(node: Node, device: Device) -> bool:
    if node.op is ITEM:
        return device.kernel_for(node.inputs[0]) is not None
    return node.op in VIEWS or node.op in JOINS or device.kernel_for(node) is not None


class Scheduler:
    """Holds all that does not depend on sizes: the kernels, their code and their weights."""

    def __init__(self, function: Function, device: Device) -> None:
        self.function = function
        self.device = device
        self.varying = varying_nodes(function)
        pool = ConstantPool(_POOL_BLOCK_BYTES)
        self.kernels: dict[Node, Kernel] = {}
        self.constants: dict[Node, View] = {}
        for node in function.nodes:
            if node in self.varying and (make := device.kernel_for(node)):
                kernel = self.kernels[node] = make(node, constants=pool)
                for position, x in enumerate(node.inputs):
                    if x.is_const and position not in kernel.packed and x not in self.constants:
                        self.constants[x] = pool.add(x.value)
        codes = [code for kernel in self.kernels.values() for code in kernel.codes]
        # Any tensor may need a copy at some size, and no size may need a compilation.
        tensors = (node.type for node in function.nodes if isinstance(node.type, TensorType))
        codes += {device.copy_code(np.dtype(kind.dtype).itemsize) for kind in tensors}
        self.symbols = {code: device.load(code) for code in dict.fromkeys(codes)}

    def program(self, sizes: Sizes) -> Program:
        check_conditions(self.function.conditions, sizes)
        return _Planner(self, sizes).program()


class _Planner:
    def __init__(self, scheduler: Scheduler, sizes: Sizes) -> None:
        function = scheduler.function
        sized = specialize_nodes(function.nodes, sizes) if sizes else {n: n for n in function.nodes}
        self.scheduler = scheduler
        self.sizes = sizes
        self.inputs = [sized[node] for node in function.params]
        self.outputs = [sized[node] for node in function.outputs]
        others = function.nodes[len(function.params) :]
        self.computed = [sized[node] for node in others if node in scheduler.varying]
        self.kernels = {sized[node]: kernel for node, kernel in scheduler.kernels.items()}
        self.steps: list[Step] = []
        self.views: dict[Node, Any] = dict(scheduler.constants)
        self.copies: dict[View, View] = {}
        self.table_bytes: dict[int, int] = {}  # by address, since layers share tables
        for node in (sized[node] for node in others if isinstance(node.type, TensorType)):
            require_memory(dense_view(node.tensor).buffer.nbytes, f"the tensor {node.label!r}")
        # What depends on sizes alone is computed here, once.
        self.known: dict[Node, Any] = {}
        for node in (sized[node] for node in others if node not in scheduler.varying):
            self.known[node] = ops.evaluate(node, [self.known[x] for x in node.inputs], {})

    def program(self) -> Program:
        for index, node in enumerate(self.inputs):
            self.views[node] = dense_view(node.tensor, Storage.INPUT, index)
        results = [(x, dense_view(x.tensor, Storage.OUTPUT, i)) for i, x in enumerate(self.outputs)]
        homes = choose_homes(self.computed, results, self.kernels)
        for node in self.computed:
            self.views[node] = self._compute(node, homes.get(node))
        for node, view in results:
            self._copy(node, self._view(node), view)
        inputs, outputs = (tuple(x.tensor for x in side) for side in (self.inputs, self.outputs))
        offsets, arena_bytes = plan_arena(self.steps)
        require_memory(arena_bytes, "running the model on these inputs")
        table_bytes = sum(self.table_bytes.values())
        return Program(inputs, outputs, tuple(self.steps), offsets, arena_bytes, table_bytes)

    def _table(self, array: Array) -> View:
        view = View.of(array)
        self.table_bytes[array.ctypes.data] = view.buffer.nbytes
        return view

    def _view(self, node: Node) -> View:
        if node not in self.views:
            self.views[node] = self._table(self.known[node])
        view: View = self.views[node]
        return view

    def _compute(self, node: Node, home: View | None) -> View | list[View] | None:
        if node.op is ITEM:
            item: View = self.views[node.inputs[0]][node.attrs["index"]]
            return item
        if node.op in VIEWS:
            look, view = VIEWS[node.op], self._view(node.inputs[0])
            if seen := look(view, node):
                return seen
            if home and (target := home.reshape(view.shape)):
                self._copy(node, view, target)
                return home
            return look(self._dense_copy(node, view), node)
        if node.op in JOINS:
            assert home is not None
            self._join(node, home)
            return home
        kinds = node.type if isinstance(node.type, tuple) else (node.type,)
        outputs = [home] if home else list(map(dense_view, kinds))
        if any(output.size for output in outputs):
            self._launch(node, self.kernels[node], outputs)
        return outputs if isinstance(node.type, tuple) else outputs[0]

    def _join(self, node: Node, home: View) -> None:
        for x, part in zip(node.inputs, parts(node, home), strict=True):
            self._copy(node, self._view(x), part)
        if node.op is ops.pad:
            fill = View.of(np.array(node.attrs["pad_value"]).astype(node.dtype))
            for border in borders(node, home):
                self._copy(node, fill.broadcast_to(border.shape), border, "fill")

    def _launch(self, node: Node, kernel: Kernel, outputs: list[View]) -> None:
        inputs, results, shape = [], list(outputs), outputs[0].shape
        for position, x in enumerate(node.inputs[: kernel.anchor_inputs]):
            if position not in kernel.packed:
                view = self._view(x)
                inputs.append(view if kernel.reads(position, view) else self._dense_copy(x, view))
        operands = zip(node.inputs[kernel.anchor_inputs :], kernel.epilogue.operands, strict=True)
        for x, operand in operands:
            view = self._view(x)
            if operand.is_table:
                view = view if view.is_contiguous() else self._dense_copy(x, view)
                results.append(view.laid_out(shape, (0,) * len(shape)))
                continue
            if not kernel.takes(operand, view.broadcast_to(shape)):
                view = self._dense_copy(x, view)
            if not kernel.takes(operand, view.broadcast_to(shape)):
                view = self._dense_copy(x, view.broadcast_to(shape))
            results.append(view.broadcast_to(shape))
        attrs = {key: specialize_attr(a, self.sizes) for key, a in kernel.anchor.attrs.items()}
        call = Call(
            inputs,
            results,
            attrs,
            self.scheduler.device.threads,
            lambda x: self._table(x).address,
            _scratch,
        )
        (macs,) = fixed([node.op.macs(node) if node.op.macs else 0])
        self._add_steps(node, kernel.launches(call), kernel.description, macs, kernel.failure)

    def _dense_copy(self, node: Node, view: View) -> View:
        if view not in self.copies:
            buffer = Buffer(Storage.ARENA, math.prod(view.shape) * view.itemsize)
            self.copies[view] = View.dense(buffer, view.shape, view.itemsize)
            self._copy(node, view, self.copies[view])
        return self.copies[view]

    def _copy(self, node: Node, source: View, target: View, description: str = "copy") -> None:
        if source != target and target.size:
            launches = self.scheduler.device.copy_launches(source, target)
            self._add_steps(node, launches, description)

    def _add_steps(
        self,
        node: Node,
        launches: Iterable[Launch],
        description: str,
        macs: int = 0,
        fault: str = "",
    ) -> None:
        steps, label = list(launches), _label(node)
        for number, (code, tasks, arguments) in enumerate(steps, 1):
            share = macs if number == len(steps) else 0
            symbol = self.scheduler.symbols[code]
            self.steps.append(Step(symbol, tasks, arguments, label, description, share, fault))


def _label(node: Node) -> str:
    """A step that the compiler added goes by the name of the tensor that it works on."""
    while not (node.name or node.origin) and node.inputs:
        node = next((x for x in node.inputs if not x.is_const), node.inputs[0])
    return node.label


def _scratch(nbytes: int) -> Address:
    return Address(Buffer(Storage.ARENA, nbytes))
