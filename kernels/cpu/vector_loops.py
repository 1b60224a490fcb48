"""Loops along one contiguous row of any length."""

from collections.abc import Callable, Iterator, Sequence

from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Builder, Index, Variable

# Vectors in flight at once: enough to hide an instruction's latency, and a register of bytes.
UNROLL = 4

Combine = Callable[[Value, Value], Value]


def vector_loop(
    v: Builder, start: Index, stop: Value, ragged: bool = True, unroll: int = UNROLL
) -> Iterator[tuple[Value, int, Value | None]]:
    """Runs its `for` body twice: in a loop over wide blocks, then in one over the rest.

    It gives the first column, the number of vectors, and the `count` to load and store with. That
    is left out for a row that is not `ragged`, but whole vectors.
    """
    lanes = v.isa.lanes
    end = stop - (stop - start) % (unroll * lanes)
    with v.loop(start, end, unroll * lanes) as column:
        yield column, unroll, None
    with v.loop(end, stop, lanes) as column:
        yield column, 1, stop - column if ragged else None


def load_vectors(
    v: Builder, row: Value, dtype: str, column: Value, vectors: int, count: Value | None
) -> list[Value]:
    lanes, size = v.isa.lanes, bytes_of(dtype)
    return [
        v.load(row + (column + skip) * size, dtype, lanes, None if count is None else count - skip)
        for skip in range(0, vectors * lanes, lanes)
    ]


def reduce_row(
    v: Builder,
    length: Value,
    values: Callable[[Value, int, Value | None], Sequence[Value]],
    neutral: Value,
    combine: Combine,
) -> Value:
    """Combine the vectors that `values` makes for each step of the loop, lane by lane."""
    totals = [Variable(neutral.splat(v.isa.lanes)) for _ in range(UNROLL)]
    for column, vectors, count in vector_loop(v, 0, length):
        for total, x in zip(totals, values(column, vectors, count), strict=False):
            kept = x if count is None else v.first_lanes(count, v.isa.lanes).select(x, neutral)
            total.value = combine(total.value, kept)
    a, b, c, d = (total.value for total in totals)
    return combine(combine(a, b), combine(c, d))
