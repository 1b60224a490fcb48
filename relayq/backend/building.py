"""A function through the whole compiler. A process that restores snapshots never imports this."""

from __future__ import annotations

import functools

import numpy as np

from relayq.backend.batches import Footprint, InParts
from relayq.backend.checked import Checked, split_conditions
from relayq.backend.compiled import Compiled, lower
from relayq.backend.cpu import Cpu
from relayq.backend.runnable import CUDA, Runnable
from relayq.backend.snapshot_writer import write_snapshot
from relayq.backend.snapshots import Snapshot
from relayq.backend.targets import instruction_set
from relayq.ir import Dim, Function, Node, TensorType
from relayq.passes.batching import batch_symbol
from relayq.passes.lowering.fuse import varying_nodes
from relayq.runtime.expressions import maximum


def build_function(
    function: Function, target: str, threads: int, snapshot: Snapshot | None
) -> Runnable:
    if target == CUDA:
        from relayq.backend.cuda import Cuda, find_gpu  # noqa: PLC0415 - only if it is asked for

        gpu = Cuda(find_gpu())
        return Compiled(lower(function, gpu), gpu)
    cpu = Cpu(instruction_set(target), threads)
    conditions, lowered = split_conditions(lower(function, cpu))
    compiled = Compiled(lowered, cpu)
    run: Runnable = compiled
    if compiled.is_native:
        run = InParts(compiled, functools.partial(_footprint, lowered), threads)
    if conditions:
        run = Checked(run, [param.tensor for param in lowered.params], conditions)
    if snapshot and compiled.is_native:
        write_snapshot(snapshot, run, compiled.native[lowered].program, cpu.isa)
    return run


def _footprint(function: Function) -> Footprint | None:
    if not batch_symbol(function):
        return None
    varying = varying_nodes(function)
    steps = {sum(_nbytes(x) for x in (y, *y.inputs) if x in varying) for y in varying}
    weights = sum(node.value.nbytes for node in function.nodes if node.is_const)
    return Footprint([param.tensor for param in function.params], maximum(0, *steps), weights)


def _nbytes(node: Node) -> Dim:
    if not isinstance(node.type, TensorType):
        return 0
    return node.tensor.size * np.dtype(node.dtype).itemsize
