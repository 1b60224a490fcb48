"""Files as batches for a model."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from relayq.data.preprocessing import ImageOptions
from relayq.data.samples import File, Sample, SampleFinder
from relayq.data.sources import find_files, is_array_file
from relayq.errors import Error, listed, suggest
from relayq.ir import Array, Function, IRModule, Symbolic, require_module
from relayq.runtime.feeds import Signature
from relayq.runtime.files import PathLike, as_path
from relayq.runtime.limits import require_memory

Source: TypeAlias = PathLike | Sequence[PathLike]


class Batch(dict[str, Array]):
    """A feed, with the names of its samples. Rows beyond those only fill a fixed batch size."""

    def __init__(self, feed: Mapping[str, Array], samples: Sequence[str]) -> None:
        super().__init__(feed)
        self.samples = tuple(samples)


class Dataset:
    """Batches that are read as they are needed, and as often as they are asked for."""

    def __init__(
        self,
        function: Function,
        files: Mapping[str, Sequence[File]],
        minibatch: int | None,
        options: ImageOptions,
    ) -> None:
        self._signature = Signature(function)
        names = self._signature.names
        pictured = [name for name in names if not is_array_file(files[name][0].path)]
        # Beside real pictures, an array of bytes is something else, such as a mask.
        own = dict.fromkeys(pictured or names, options)
        finders = {
            p.label: SampleFinder(p, names, own.get(p.label, ImageOptions()))
            for p in function.params
        }

        def find(batched: bool) -> dict[str, list[Sample]]:
            return {
                name: [sample for file in files[name] for sample in finder.find(file, batched)]
                for name, finder in finders.items()
            }

        # Whether the first axis of every input runs over samples. It may be a picture's height.
        self.batched = _has_batch_axis(function)
        found = find(self.batched)
        if any(f.preprocessing and not f.preprocessing.has_batch_axis for f in finders.values()):
            self.batched, found = False, find(False)
        # How each input that takes pictures gets them, in words.
        self.pictures = {n: str(f.preprocessing) for n, f in finders.items() if f.preprocessing}
        if options.given and not self.pictures:
            raise Error(
                f"{', '.join(options.given)}: only pictures and uint8 arrays of pixels take that; "
                "other arrays go to the model as they are"
            )
        self._columns = _aligned(found, self.batched)
        leading = max(found.values(), key=len)
        self.samples = tuple(sample.name for sample in leading)
        fixed = function.params[0].shape[0] if self.batched else 1
        self._least_rows = fixed if isinstance(fixed, int) else 1
        takes_any = isinstance(fixed, Symbolic) or (self.batched and self._signature.fixed_at_one)
        self._batches = _ranges(leading, minibatch if takes_any else self._least_rows)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, self._batches)

    def _batch(self, indices: range) -> Batch:
        rows = list(itertools.islice(itertools.cycle(indices), max(len(indices), self._least_rows)))
        values = [_joined([column[row] for row in rows]) for column in self._columns]
        samples = self.samples[indices.start : indices.stop]
        try:
            arrays = self._signature.ordered(values)
        except Error as problem:
            hint = "; for pixels, give the image mode" * any(v.dtype == np.uint8 for v in values)
            raise Error(f"{samples[0]!r}: {problem}{hint}") from None
        return Batch(dict(zip(self._signature.names, arrays, strict=True)), samples)


def load(
    source: Source | Mapping[str, Source],
    mod: IRModule,
    params: Mapping[str, Any] | None = None,
    *,
    minibatch: int | None = 1,
    **image_options: Any,
) -> Dataset:
    """Batches for `quantize`, `profile` or `model.run`, read from files.

    A source is a folder, a glob, a list file, a picture, a `.npy` or `.npz` file, or a list of
    those. For several inputs, give `.npz` files, or a dict of input name to source. With
    `minibatch=None` an array stays whole. `image_options` are those of the command line.
    """
    known = [field.name for field in dataclasses.fields(ImageOptions)]
    for name in image_options.keys() - known:
        raise Error(f"there is no option {name!r}{suggest(name, [*known, 'minibatch'])}")
    if minibatch is not None and not (isinstance(minibatch, int | np.integer) and minibatch > 0):
        raise Error(f"minibatch must be a positive whole number, not {minibatch!r}")
    main = require_module(mod).main
    inputs = [param for param in main.params if param.label not in (params or {})]
    files = _files_by_input(source, [param.label for param in inputs])
    return Dataset(Function(inputs, main.outputs), files, minibatch, ImageOptions(**image_options))


def _files_by_input(
    source: Source | Mapping[str, Source], names: Sequence[str]
) -> dict[str, list[File]]:
    if not names:
        raise Error("the model has no inputs, so it takes no data")
    if not isinstance(source, Mapping):
        files = _files(source)
        if len(names) > 1 and any(f.key or f.path.suffix.lower() != ".npz" for f in files):
            raise Error(
                f"the model has the inputs {listed(names)}: give a .npz file with arrays of "
                "those names, or a source for each input (NAME=PATH)"
            )
        return dict.fromkeys(names, files)
    for name in source.keys() - names:
        raise Error(f"there is no input {name!r}, only {listed(names)}{suggest(name, names)}")
    if missing := [name for name in names if name not in source]:
        raise Error(f"no data was given for the input {missing[0]!r}")
    return {name: _files(source[name]) for name in names}


def _files(source: Source) -> list[File]:
    files: list[File] = []
    for entry in source if isinstance(source, list | tuple) else [source]:
        text = str(as_path(entry))
        chosen = None if os.path.exists(text) else re.fullmatch(r"(?i)(.+?\.npz):(.+)", text)
        path, key = chosen.groups() if chosen else (text, None)
        files += [File(file, key) for file in find_files(path)]
    if not files:
        raise Error("the list of sources is empty")
    return files


def _has_batch_axis(function: Function) -> bool:
    if not all(param.rank for param in function.params):
        return False
    sizes = {param.shape[0] for param in function.params}
    if all(isinstance(size, Symbolic) for size in sizes):
        return any(param.rank > 1 for param in function.params)
    shared = all(output.shape[:1] == (size,) for output in function.outputs for size in sizes)
    return sizes == {1} or (len(sizes) == 1 and shared and sizes != {0})


def _aligned(found: Mapping[str, list[Sample]], batched: bool) -> list[list[Sample]]:
    """Where there is no batch axis, one value, such as a first state, serves every sample."""
    count = max(map(len, found.values()))
    if any(len(column) != count and (batched or len(column) != 1) for column in found.values()):
        counts = ", ".join(f"{name!r} has {len(column)}" for name, column in found.items())
        raise Error(f"every input needs as many samples as the others, but {counts}")
    return [column * (count // len(column)) for column in found.values()]


def _ranges(samples: Sequence[Sample], size: int | None) -> list[range]:
    count = len(samples)
    if size is None:
        starts = [i for i in range(count) if not i or samples[i].batch != samples[i - 1].batch]
    else:
        starts = list(range(0, count, size))
    return [range(*ends) for ends in itertools.pairwise([*starts, count])]


def _joined(samples: Sequence[Sample]) -> Array:
    first = samples[0].read()
    if len(samples) == 1:
        return np.array(first)
    require_memory(2 * first.nbytes * len(samples), f"a minibatch of {len(samples):,} samples")
    arrays = [first, *(sample.read() for sample in samples[1:])]
    for sample, array in zip(samples, arrays, strict=True):
        if array.shape != first.shape or array.dtype.kind != first.dtype.kind:
            raise Error(
                f"{sample.name!r} is {array.dtype} {array.shape} but {samples[0].name!r} is "
                f"{first.dtype} {first.shape}, so they cannot share a batch; use a minibatch of 1"
            )
    return np.concatenate(arrays)
