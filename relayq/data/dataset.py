"""Files as batches for a model."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from relayq.data.arrays import archive_keys
from relayq.data.preprocessing import ImageOptions, completed
from relayq.data.processor_config import read_config
from relayq.data.samples import File, Sample, SampleFinder
from relayq.data.sources import find_files, is_array_file
from relayq.errors import Error, listed, suggest
from relayq.host.files import PathLike, as_path
from relayq.host.limits import require_memory
from relayq.ir import Array, Function, IRModule, Node, Symbolic, require_module
from relayq.passes import batching
from relayq.passes.batching import BatchSignature
from relayq.passes.bind import BorrowParams
from relayq.passes.quantization.preparations import Preparation, preparations_of
from relayq.passes.quantization.profiling.dataset import Batch
from relayq.runtime.state import State, pairs_of

Source: TypeAlias = PathLike | Sequence[PathLike]


class Dataset:
    """Batches that are read as they are needed, and as often as they are asked for."""

    def __init__(
        self,
        function: Function,
        files: Mapping[str, Sequence[File]],
        minibatch: int | None,
        options: ImageOptions,
        config: PathLike | None,
        remembered: Mapping[str, Preparation],
        in_chunks: bool = False,
    ) -> None:
        self.in_chunks = in_chunks  # the batches follow each other, and lack the model's state
        self._signature = BatchSignature(function)
        names = self._signature.names
        self.files = tuple(dict.fromkeys(file.path for name in names for file in files[name]))
        pictured = [p for p in function.params if not is_array_file(files[p.label][0].path)]
        # Beside real pictures, an array of bytes is something else, such as a mask.
        own = dict.fromkeys(function.params, ImageOptions())
        own |= dict.fromkeys(pictured or function.params, options)
        for param in (x for x in function.params if x.label in remembered):
            own[param] = completed(own[param], remembered[param.label])
        floats = [p for p in pictured if "float" in p.dtype and not own[p].says_values]
        if config is not None and floats:
            own |= dict.fromkeys(floats, read_config(config, options))

        def find(batch: batching.Batch) -> tuple[dict[str, SampleFinder], dict[str, list[Sample]]]:
            finders = {
                p.label: SampleFinder(p, names, own[p], _own_batch(function, p, batch), in_chunks)
                for p in function.params
            }
            found = {n: [s for file in files[n] for s in f.find(file)] for n, f in finders.items()}
            return finders, found

        self._first_axis = _common_batch(function, self._signature.batch)
        finders, found = find(self._first_axis)
        if any(f.preprocessing and not f.preprocessing.has_batch_axis for f in finders.values()):
            self._first_axis = batching.Batch(None, doubt="it is an axis of a picture")
            finders, found = find(self._first_axis)
        # Whether the first axis of every input runs over samples, and that of every output.
        self.batched = self._first_axis.size is not None
        self.outputs_batched = self._first_axis.leads_outputs and not in_chunks
        # How each input that takes pictures gets them, in words.
        self.pictures = {n: str(f.preprocessing) for n, f in finders.items() if f.preprocessing}
        self.preparations = [
            f.preprocessing.record(n) for n, f in finders.items() if f.preprocessing
        ]
        if options.given and not self.pictures:
            raise Error(
                f"{', '.join(options.given)}: only pictures and uint8 arrays of pixels take that; "
                "other arrays go to the model as they are"
            )
        self._columns = _aligned(found, self.batched)
        leading = max(found.values(), key=len)
        self.samples = tuple(sample.name for sample in leading)
        size = self._first_axis.size
        is_free = all(isinstance(dim, Symbolic) for p in function.params for dim in p.shape[:1])
        if size is None and is_free and minibatch not in (None, 1):
            raise Error(
                f"a minibatch of {minibatch} would join samples along the first axis, which is not "
                f"proved to be a batch ({self._first_axis.doubt}); leave the option out"
            )
        self._least_rows = size if isinstance(size, int) else 1
        takes_any = isinstance(size, Symbolic) or (size == 1 and self.outputs_batched)
        rows = None if in_chunks else minibatch
        self._batches = _ranges(leading, rows if takes_any else self._least_rows)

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
            if self.pictures and not self.batched:
                hint = f"; pictures are not joined along its first axis: {self._first_axis.doubt}"
            raise Error(f"{samples[0]!r}: {problem}{hint}") from None
        starts = any(column[indices.start].starts_recording for column in self._columns)
        return Batch(dict(zip(self._signature.names, arrays, strict=True)), samples, starts)


def load(
    source: Source | Mapping[str, Source],
    mod: IRModule,
    params: Mapping[str, Any] | None = None,
    *,
    minibatch: int | None = 1,
    preprocessor_config: PathLike | None = None,
    **image_options: Any,
) -> Dataset:
    """Batches for `quantize`, `profile` or `model.run`, read from files.

    A source is a folder, a glob, a list file, a picture, a `.npy` or `.npz` file, or a list of
    those. For several inputs, give `.npz` files, or a dict of input name to source. With
    `minibatch=None` an array stays whole. `image_options` are those of the command line.
    A module that was quantized on pictures remembers them.
    Where they do not give the range of a picture's values, a `preprocessor_config` file may.
    For a module with state, a source that lacks the state's inputs gives consecutive chunks.
    """
    known = [field.name for field in dataclasses.fields(ImageOptions)]
    for name in image_options.keys() - known:
        raise Error(f"there is no option {name!r}{suggest(name, [*known, 'minibatch'])}")
    if minibatch is not None and not (isinstance(minibatch, int | np.integer) and minibatch > 0):
        raise Error(f"minibatch must be a positive whole number, not {minibatch!r}")
    mod = BorrowParams(params)(require_module(mod))
    state = State(mod.main, pairs_of(mod))
    in_chunks = bool(state.pairs) and not _gives_state(source, state)
    if in_chunks and minibatch not in (None, 1):
        raise Error("a minibatch would join chunks that follow each other; leave the option out")
    function = state.chunk if in_chunks else mod.main
    files = _files_by_input(source, [param.label for param in function.params])
    options = ImageOptions(**image_options)
    return Dataset(
        function, files, minibatch, options, preprocessor_config, preparations_of(mod), in_chunks
    )


def _gives_state(source: Source | Mapping[str, Source], state: State) -> bool:
    if isinstance(source, Mapping):
        return not source.keys().isdisjoint(state.names)
    first = _files(source)[0]
    keys = archive_keys(first.path) if is_array_file(first.path) and not first.key else None
    last = f"arr_{len(state.chunk.params) + len(state.names) - 1}"  # as `np.savez` numbers them
    return not {*state.names, last}.isdisjoint(keys or ())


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


def _common_batch(function: Function, batch: batching.Batch) -> batching.Batch:
    if isinstance(batch.size, Symbolic) and all(param.rank == 1 for param in function.params):
        return batching.Batch(None, doubt="a vector is one sample")
    if isinstance(batch.size, int) and batch.size > 1 and not batch.leads_outputs:
        # The results of the samples that fill a short batch could not be left out.
        return batching.Batch(None, doubt="not every output starts with it")
    return batch


def _own_batch(function: Function, param: Node, common: batching.Batch) -> batching.Batch:
    """Beside an input with no batch axis, such as a state, another may have one of size 1."""
    if common.size is None and param.shape[:1] == (1,) and len(function.params) > 1:
        return batching.find_batch(function, [param])
    return common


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
