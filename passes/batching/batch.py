"""Whether the first axis of a function's inputs is a batch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from relayq.errors import Error
from relayq.host.system import IMPORTING
from relayq.ir import Dim, Function, Node, Symbolic, check_conditions, dims, specialize
from relayq.passes.batching.indices import Place
from relayq.passes.batching.many_samples import ManySamples
from relayq.passes.batching.one_sample import OneSample
from relayq.passes.batching.tracing import Mixed, first_mixed


class Batch(NamedTuple):
    """What the graph shows of that axis."""

    size: Dim | None  # None unless it is proved to be a batch
    leads_outputs: bool = False  # every output has a row for each sample too
    doubt: str = ""  # why it is not proved


def find_batch(function: Function, inputs: Collection[Node] | None = None) -> Batch:
    """`inputs` are the parameters that would hold the samples: by default, all."""
    held = [inputs is None or param in inputs for param in function.params]
    firsts = [p.shape[0] if p.rank else 0 for p, h in zip(function.params, held, strict=True) if h]
    names = [first.name for first in firsts if isinstance(first, Symbolic) and first.name]
    if firsts and len(names) == len(firsts):
        # Files often give each input a symbol of its own.
        same = dict.fromkeys(names, firsts[0])
        function = specialize(function, same) if len(same) > 1 else function
    elif len(set(firsts)) != 1 or firsts[0] == 0 or isinstance(firsts[0], Symbolic):
        return Batch(None, doubt="the inputs do not all start with the same size")
    if firsts[0] == 1:
        return _of_one(function, held)
    if doubt := _needs_several(function, firsts[0]):
        return Batch(None, doubt=doubt)
    if (batch := _of_many(function, held, firsts[0])).size:
        return batch
    # Simplification is slow beside the proof, and few graphs need it: those that build indices.
    with IMPORTING:
        from relayq.passes.simplification import Simplify  # noqa: PLC0415
    return _of_many(Simplify().run(function), held, firsts[0])


def batch_symbol(function: Function) -> str | None:
    """The size of the first axis of all inputs and outputs, if any run of samples can go alone."""
    firsts = {node.shape[:1] for node in (*function.params, *function.outputs)}
    size = next(iter(firsts.pop()), None) if len(firsts) == 1 else None
    if not isinstance(size, Symbolic) or size.name is None:
        return None
    is_proved = _of_many(function, [True] * len(function.params), size).leads_outputs
    return size.name if is_proved else None


def _of_one(function: Function, held: Sequence[bool]) -> Batch:
    states = OneSample().outputs(function, [frozenset([0]) if h else None for h in held])
    if mixed := first_mixed(states):
        return _doubted(mixed)
    is_ragged = _symbols(function.outputs) - _symbols(function.params)
    return Batch(1, all(y.shape[:1] == (1,) for y in function.outputs) and not is_ragged)


def _of_many(function: Function, held: Sequence[bool], size: Dim) -> Batch:
    states = ManySamples(size).outputs(function, [Place(0) if h else None for h in held])
    if mixed := first_mixed(states):
        return _doubted(mixed)
    pairs = list(zip(function.outputs, states, strict=True))
    for output, state in pairs:
        if isinstance(state, Place) and state.stride != 0:
            return _doubted(Mixed(output))
    return Batch(size, all(state == Place(0) and y.shape[0] == size for y, state in pairs))


def _symbols(nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes for size in node.shape for name in dims.symbols(size)}


def _needs_several(function: Function, size: Dim) -> str:
    try:
        check_conditions(function.conditions, dict.fromkeys(dims.symbols(size), 1))
    except Error as problem:
        return str(problem)
    return ""


def _doubted(mixed: Mixed) -> Batch:
    node = mixed.by
    kind = node.origin.op if node.origin else node.op.name
    return Batch(None, doubt=f"{kind} at {node.label!r} may work along it")
