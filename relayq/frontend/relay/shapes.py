"""The shape arithmetic of Relay's `reshape` and `strided_slice`."""

from relayq.errors import Error
from relayq.ir import Dim, Shape, dims
from relayq.ir.types import require

_INFER, _COPY_REST, _MERGE, _SPLIT = -1, -2, -3, -4


def reshape_target(old: Shape, codes: Shape, allowzero: bool) -> Shape:
    """The shape that the codes mean. A plain size, too, uses up one old axis."""
    remaining, pending = list(old), list(codes)
    new: list[Dim] = []

    def next_size() -> Dim:
        require(remaining, f"{list(codes)} needs more axes than {list(old)} has")
        return remaining.pop(0)

    while pending:
        code = pending.pop(0)
        if code == 0 and not allowzero:
            new.append(next_size())
        elif code == _COPY_REST:
            new, remaining = new + remaining, []
        elif code == _MERGE:
            new.append(next_size() * next_size())
        elif code == _SPLIT:
            require(len(pending) >= 2, f"two sizes must follow {_SPLIT}")
            new += _inferred([pending.pop(0), pending.pop(0)], next_size())
        else:
            new.append(code)
            del remaining[:1]
    return tuple(_inferred(new, dims.product(old)))


def _inferred(sizes: list[Dim], total: Dim) -> list[Dim]:
    require(sizes.count(_INFER) <= 1, f"only one size can be {_INFER}")
    known = dims.product(size for size in sizes if size != _INFER)
    return [total // known if size == _INFER else size for size in sizes]


def slice_span(size: Dim, begin: int | None, end: int | None, step: int) -> tuple[Dim, Dim, int]:
    """The first index, the count and the step of Python's slice of an axis."""
    if step == 0:
        raise Error("a stride is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(index: int | None, default: Dim) -> Dim:
        if index is None:
            return default
        return dims.maximum(size + index, low) if index < 0 else dims.minimum(index, high)

    first = clamped(begin, low if step > 0 else high)
    stop = clamped(end, high if step > 0 else low)
    distance = stop - first if step > 0 else first - stop
    return first, dims.maximum(dims.ceildiv(distance, abs(step)), 0), step
