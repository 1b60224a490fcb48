"""Functions that the C library computes, one lane at a time."""

from relayq.kernels.common.values import Value, call
from relayq.kernels.cpu.builder import Builder
from relayq.runtime.abi import WORD


def each_lane(v: Builder, name: str, x: Value, *others: Value) -> Value:
    """The function of doubles serves both types. A loop compiles quicker than a call for each."""
    if x.dtype not in ("float32", "float64"):
        raise NotImplementedError(x.dtype)
    lanes = x.lanes or 1
    staged = [v.scratch(lanes * WORD) for _ in (x, *others)]
    for address, operand in zip(staged, (x, *others), strict=True):
        v.store(address, operand.splat(x.lanes).cast("float64"))
    with v.loop(0, lanes * WORD, WORD) as at:
        arguments = [v.load(address + at, "float64").raw for address in staged]
        result = call(v.b, name, arguments[0].type, *arguments)
        v.store(staged[0] + at, x.like(result, "float64"))
    return v.load(staged[0], "float64", x.lanes).cast(x.dtype)
