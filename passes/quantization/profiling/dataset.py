"""Reading a calibration dataset: once, and in whatever form its items come."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from relayq.errors import Error
from relayq.ir import Array, Function, Symbolic
from relayq.passes.batching import BatchSignature, require_samples
from relayq.passes.quantization.profiling.statistics import HUGE
from relayq.runtime.feeds import Signature, as_array

# Enough to show the gap below a few corrupt samples.
_PEAKS = 8


class Batch(dict[str, Array]):
    """A feed, with the names of its samples. Rows beyond those only fill a fixed batch size."""

    def __init__(
        self, feed: Mapping[str, Array], samples: Sequence[str], starts_recording: bool = False
    ) -> None:
        super().__init__(feed)
        self.samples, self.starts_recording = tuple(samples), starts_recording


class Peak(NamedTuple):
    """The largest magnitude of one input in one sample."""

    value: float
    where: str = ""  # which a saved profile does not keep


def peak_of(array: Array) -> float:
    magnitudes = np.abs(array)
    return float(magnitudes.max(initial=0, where=magnitudes < np.float64(HUGE)))


def highest(peaks: Iterable[Peak]) -> tuple[Peak, ...]:
    return tuple(sorted(peaks, reverse=True)[:_PEAKS])


class Census:
    """The number of samples that were read, and the highest peaks of each float input."""

    def __init__(self, function: Function) -> None:
        self._params = function.params
        self.count = 0
        self.peaks: dict[str, tuple[Peak, ...]] = {}

    def add(self, samples: list[list[Array]], item: int, names: Sequence[str]) -> None:
        self.count += len(samples)
        for row, arrays in enumerate(samples):
            place = f"item {item}" + f", sample {row}" * (len(samples) > 1)
            where = repr(names[row]) if len(names) == len(samples) else place
            for param, array in zip(self._params, arrays, strict=True):
                if array.dtype.kind == "f":
                    found = (*self.peaks.get(param.label, ()), Peak(peak_of(array), where))
                    self.peaks[param.label] = highest(found)


def batches(
    dataset: Any, function: Function, census: Census | None = None
) -> Iterator[list[Array]]:
    """Each item's checked arrays, in input order. A terminal shows the progress."""
    signature = BatchSignature(function)
    items = items_of(dataset, signature, function)
    total = len(items) if isinstance(items, Sized) and not _is_stream(items) else None
    empty = True
    with tqdm(total=total, desc="calibrating", unit="batch", disable=None, leave=False) as bar:
        for index, item in enumerate(items):
            try:
                arrays = arrays_of(item, signature, function)
            except Error as problem:
                raise Error(f"calibration item {index}: {problem}") from None
            if not arrays or any(array.size for array in arrays):
                empty = False
                if census is not None:
                    census.add(list(signature.samples(arrays)), index, getattr(item, "samples", ()))
                yield arrays
            bar.update()
    if empty:
        raise Error(
            "the calibration dataset is empty; if it is a generator, it may have been read already"
        )


def _is_stream(items: Sized) -> bool:
    """A data loader over a stream has `__len__`, but refuses to answer."""
    try:
        len(items)
    except (TypeError, NotImplementedError):
        return True
    return False


def _is_array(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("__array__", "__dlpack__", "asnumpy"))


def items_of(dataset: Any, signature: BatchSignature, function: Function) -> Iterable[Any]:
    if _is_array(dataset):
        return _split(as_array(dataset), signature, function)
    if isinstance(dataset, Mapping):
        raise Error("the dataset is a single dict, not an iterable of batches: pass [feed]")
    iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if not iterable or isinstance(dataset, str | bytes | os.PathLike):
        hint = "; call it to get its batches" if callable(dataset) else ""
        raise Error(
            f"the dataset must be an iterable of batches, not {type(dataset).__name__}{hint}"
        )
    items: Iterable[Any] = dataset
    return items


def _split(array: Array, signature: BatchSignature, function: Function) -> Iterable[Any]:
    """A bare array is a stack of items or, if it has the input's own rank, one batch."""
    if array.ndim == 0:
        raise Error("the dataset is a single number, not an array of samples")
    if array.dtype == object or len(function.params) != 1 or array.ndim != function.params[0].rank:
        return array
    (param,) = function.params
    size = param.shape[0]
    require_samples(param, array.shape, signature.batch)
    if signature.batch.size is None or (array.ndim == 1 and isinstance(size, Symbolic)):
        return [array]
    step = size if isinstance(size, int) else 1
    # A last batch that would be short overlaps the one before it.
    starts = (max(min(start, len(array) - step), 0) for start in range(0, len(array), step))
    return [array[start : start + step] for start in starts]


def arrays_of(item: Any, signature: Signature, function: Function) -> list[Array]:
    if hasattr(item, "provide_data"):  # what MXNet's iterators yield
        item = item.data
    if _wraps_batch(item, function):
        item = item[0]
    if isinstance(item, Mapping):
        # Other keys, such as "labels", are dropped. A misspelt input is still a missing one.
        complete = all(name in item for name in signature.names)
        return signature.arrays(
            {name: item[name] for name in signature.names} if complete else item
        )
    several = len(function.params) != 1 and isinstance(item, tuple | list)
    return signature.ordered(item if several else [item])


def _wraps_batch(item: Any, function: Function) -> bool:
    """Whether an item is `(batch,)` or `(batch, labels)`, not a nested list that is the batch."""
    if not isinstance(item, tuple | list) or len(item) not in (1, 2):
        return False
    first = item[0]
    if isinstance(first, Mapping) or len(function.params) != 1:
        return isinstance(first, Mapping)
    rank = np.ndim(as_array(first)) if _is_array(first) else None
    return isinstance(item, tuple) or rank == function.params[0].rank
