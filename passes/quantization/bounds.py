"""The inputs that a module's static scales were calibrated for, and the test of an input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from relayq import ops
from relayq.errors import Error
from relayq.ir import Array, Function, IRModule, Node, const, dims
from relayq.ir.function import FALLBACK
from relayq.passes.quantization.attributes import BOUNDS
from relayq.passes.quantization.profiling.statistics import HUGE
from relayq.runtime.state import pairs_of

CHECK = "range check"  # what profiles call its steps


class Bounds(NamedTuple):
    """Of one input, for `(x - centre) * gain`. The two arrays broadcast against the input."""

    input: str
    by_sample: bool  # the first axis is a batch
    centre: Array
    gain: Array
    low: float
    high: float
    rms: float  # of every `step`-th value of a sample
    step: int
    fewest: int  # of those values in the shortest sample; fewer are more often loud by chance
    rules_out_nan: bool = False  # the data had none, and a static scale would hide one


def bounds_of(mod: IRModule) -> list[Bounds]:
    """None unless the module has a fallback for what lies beyond them.

    A state that grows has none: the test would read all of it on every step.
    """
    inputs = {param.label for param in mod.main.params}
    inputs -= {pair.input for pair in pairs_of(mod) if pair.growing_axes}
    rows = mod.attrs.get(BOUNDS, ()) if FALLBACK in mod.attrs else ()
    return [Bounds(*row) for row in rows if row[0] in inputs]


def with_range_check(function: Function, bounds: Sequence[Bounds]) -> Function:
    """With a new first output: for each sample, which bounds it breaks, counted from 1, or 0.

    So it runs first, and leaves the inputs in cache for the model.
    """
    params = {param.label: param for param in function.params}
    broken = const(0)
    for number, each in enumerate(bounds, 1):
        try:
            broken = ops.where(_is_beyond(params[each.input], each), const(number), broken)
        except Error as problem:
            raise Error(f"the bounds of the input {each.input!r} do not fit: {problem}") from None
    outputs, names = (_named(broken), *function.outputs), (CHECK, *function.output_names)
    return Function(function.params, outputs, names, function.conditions)


def _is_beyond(x: Node, bounds: Bounds) -> Node:
    if bounds.centre.size == bounds.gain.size == 1:  # moving the limits spares a pass
        centre, unit = bounds.centre.item(), 1 / bounds.gain.item()
    else:
        x, centre, unit = _named((x - const(bounds.centre)) * const(bounds.gain)), 0.0, 1.0
    lead = int(bounds.by_sample)
    samples, length = dims.product(x.shape[:lead]), dims.product(x.shape[lead:])
    rows = ops.reshape(x, shape=(samples, length))
    lowest, highest = (_named(f(rows, axes=[1])) for f in (ops.reduce_min, ops.reduce_max))
    # Infinity and masks set no range in calibration, and break none here.
    beyond = ops.bitwise_or(
        _is_between(-HUGE, lowest, centre + bounds.low * unit),
        _is_between(centre + bounds.high * unit, highest, HUGE),
    )
    if bounds.rules_out_nan:
        beyond = ops.where(ops.equal(highest, highest), beyond, const(True))
    if bounds.rms == math.inf:
        return beyond
    count = (length + bounds.step - 1) // bounds.step
    some = ops.strided_slice(rows, begin=[0, 0], shape=[samples, count], steps=[1, bounds.step])
    scaled = (_named(some) - centre) * (1 / (bounds.rms * unit))
    squares = _named(scaled * scaled)
    is_loud = _is_between(bounds.fewest, _named(ops.reduce_sum(squares, axes=[1])), HUGE)
    if count != bounds.fewest:
        is_loud = ops.bitwise_and(
            is_loud, _is_between(1, _named(ops.mean(squares, axes=[1])), HUGE)
        )
    return ops.bitwise_or(beyond, is_loud)


def _is_between(low: float, x: Node, high: float) -> Node:
    return ops.bitwise_and(ops.less(const(low, "float32"), x), ops.less(x, const(high, "float32")))


def _named(node: Node) -> Node:
    return node.replace(name=CHECK)
