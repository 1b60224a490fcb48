"""A function's inputs, for callers that run a batch a sample at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from relayq.ir import Array, Function, Node, Shape, Symbolic
from relayq.ir.lazy import cached_property
from relayq.passes.batching.batch import Batch, find_batch
from relayq.runtime.feeds import Signature, shape_error
from relayq.runtime.shapes import fits


class BatchSignature(Signature):
    """Also takes several samples where the batch is fixed at one."""

    def __init__(self, function: Function, *, takes_device_arrays: bool = False) -> None:
        super().__init__(function, takes_device_arrays=takes_device_arrays)
        self._function = function
        self._starts_with_one = all(param.shape[:1] == (1,) for param in function.params)

    @cached_property
    def batch(self) -> Batch:
        return find_batch(self._function)

    def is_too_large(self, arrays: Sequence[Array]) -> bool:
        """Whether these checked arrays need a call for each sample."""
        return self._starts_with_one and bool(arrays) and len(arrays[0]) > 1

    def samples(self, arrays: list[Array]) -> Iterator[list[Array]]:
        """Each sample alone where the function takes that, and else the arrays as they are."""
        if not (self.is_too_large(arrays) or self._has_free_batch(arrays)):
            yield arrays
            return
        for index in range(len(arrays[0])):
            yield [array[index : index + 1] for array in arrays]

    def _has_free_batch(self, arrays: Sequence[Array]) -> bool:
        firsts = {array.shape[:1] for array in arrays}
        if len(firsts) != 1 or firsts.pop() < (2,) or all(array.ndim < 2 for array in arrays):
            return False
        return isinstance(self.batch.size, Symbolic)

    def _expected(self, shapes: Sequence[tuple[int, ...]]) -> list[Shape]:
        own = super()._expected(shapes)
        if not (self._starts_with_one and shapes and shapes[0][:1] > (1,)):
            return own
        for param, shape in zip(self._function.params, shapes, strict=True):
            require_samples(param, shape, self.batch)
        return [(shapes[0][0], *shape[1:]) for shape in own]


def require_samples(param: Node, shape: tuple[int, ...], batch: Batch) -> None:
    """If the array is too long for a fixed first axis, check that it can be read as samples."""
    size = param.shape[0] if param.rank else None
    if not (isinstance(size, int) and shape[:1] > (size,) and fits(shape[1:], param.shape[1:])):
        return
    apart = "pass the samples one by one, or as data stack them along a new first axis"
    if batch.size is None:
        doubt = f"its first axis is not proved to be a batch: {batch.doubt}"
        raise shape_error(param, shape, f", and {doubt}. If it is one, {apart}")
    # Readers of sound give (length, channels).
    free = [n for n, dim in zip(shape, param.shape, strict=True) if isinstance(dim, Symbolic)]
    is_signal = "float" in param.dtype and len([dim for dim in param.shape if dim != 1]) == 1
    if size == 1 and (1 in free or (is_signal and free and free[0] < shape[0])):
        raise shape_error(param, shape, f"; transpose it or, if it is {shape[0]} samples, {apart}")
