"""The samples that some files hold for one input. None is kept in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from relayq.data import arrays, pictures
from relayq.data.arrays import Stored
from relayq.data.preprocessing import ImageOptions, Preprocessing
from relayq.data.sources import is_array_file
from relayq.errors import Error
from relayq.ir import Array, Node
from relayq.passes.batching import Batch, require_samples


class File(NamedTuple):
    path: Path
    key: str | None = None  # the array that the user chose from an archive


class Sample(NamedTuple):
    name: str
    read: Callable[[], Array]  # of the input's rank
    batch: Hashable  # equal for samples that are stored as one batch
    starts_recording: bool = False  # the first of several chunks in one array


class SampleFinder:
    """Finds the samples of `param`, which is one of the inputs named in `inputs`.

    `batch` is what the graph shows of its first axis. With `in_chunks`, the rows of an array that
    has the input's rank follow each other in time.
    """

    def __init__(
        self,
        param: Node,
        inputs: Sequence[str],
        options: ImageOptions,
        batch: Batch,
        in_chunks: bool,
    ) -> None:
        self._param, self._inputs, self._options, self._batch = param, inputs, options, batch
        self._batched, self._in_chunks = batch.size is not None, in_chunks
        self._read = functools.lru_cache(maxsize=1)(Stored.read)
        self.preprocessing: Preprocessing | None = None  # set once the input gets a picture

    def _prepare_for_pictures(self) -> Preprocessing:
        if self.preprocessing is None:
            try:
                self.preprocessing = Preprocessing(self._param.tensor, self._options)
            except Error as problem:
                source = getattr(self._options, "source", "")
                where = f", as {source} describes them" * bool(source)
                raise Error(f"pictures for {self._described}{where}: {problem}") from None
        return self.preprocessing

    def find(self, file: File) -> Iterator[Sample]:
        if not is_array_file(file.path):
            yield self._picture(str(file.path), lambda: pictures.decode(file.path))
            return
        stored = self._choose(file)
        array = self._read(stored)
        count, are_pictures = len(self._split(stored)), self._holds_pictures(array)
        if not count:
            raise Error(f"{str(stored)!r} has no samples: its shape is {array.shape}")
        rows = 1 if self._in_chunks else count
        together = rows if array.ndim <= self._param.rank else array.shape[1]
        for index in range(count):
            name = f"{stored}[{index}]" if count > 1 else str(stored)
            read = functools.partial(self._entry, stored, index)
            batch = (stored, index // together if self._batched else index)
            sample = self._picture(name, read) if are_pictures else Sample(name, read, batch)
            has_several = count > (together if self._batched and not are_pictures else 1)
            yield sample._replace(starts_recording=self._in_chunks and has_several and not index)

    @property
    def _described(self) -> str:
        return f"the input {self._param.label!r}, {self._param.type}"

    def _picture(self, name: str, pixels: Callable[[], Array]) -> Sample:
        preprocess = self._prepare_for_pictures()

        def read() -> Array:
            decoded = pixels()
            try:
                return preprocess(decoded)
            except Error as problem:
                raise Error(f"the picture {name!r}: {problem}") from None

        return Sample(name, read, name)

    def _choose(self, file: File) -> Stored:
        """An archive may hold other things too, such as labels."""
        candidates = arrays.choose(file.path, file.key, self._inputs, self._param.label)
        if len(candidates) == 1:
            return candidates[0]
        fitting = [stored for stored in candidates if self._fits(stored)]
        if len(fitting) != 1:
            keys = [stored.key for stored in fitting or candidates]
            raise Error(
                f"{'several' if fitting else 'none'} of the arrays {keys} fit {self._described}; "
                f"choose one as in {str((fitting or candidates)[0])!r}"
            )
        return fitting[0]

    def _fits(self, stored: Stored) -> bool:
        try:
            return len(self._split(stored)) > 0
        except Error:
            return False

    def _holds_pictures(self, array: Array) -> bool:
        may_be_ready = getattr(self._options, "spares_fitting", False)
        if may_be_ready and arrays.as_samples(array, self._param.shape, self._batched) is not None:
            return False
        return bool(self._options.given) and array.dtype == "uint8" and array.ndim > 1

    def _split(self, stored: Stored) -> Array:
        array = self._read(stored)
        if self._holds_pictures(array):
            samples = arrays.as_pictures(array, self._prepare_for_pictures().channels)
        else:
            samples = arrays.as_samples(array, self._param.shape, self._batched)
        if samples is None:
            self._require_samples(stored, array.shape)
            hint = "; for uint8 pixels, give the image mode" * (array.dtype == "uint8")
            raise Error(
                f"{str(stored)!r} has the shape {array.shape}, which is not that of samples for "
                f"{self._described}{hint}"
            )
        if not self._holds_pictures(array) and array.ndim <= self._param.rank and self._batched:
            self._require_samples(stored, (len(samples), *samples.shape[2:]))
        return samples

    def _require_samples(self, stored: Stored, shape: tuple[int, ...]) -> None:
        try:
            require_samples(self._param, shape, self._batch)
        except Error as problem:
            raise Error(f"{str(stored)!r}: {problem}") from None

    def _entry(self, stored: Stored, index: int) -> Array:
        return self._split(stored)[index, ...]
