"""Reading `.npy` and `.npz` files, and finding the samples in an array."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relayq.errors import Error, suggest
from relayq.host.files import open_input, quoted
from relayq.host.limits import require_memory
from relayq.ir import Array, Shape, dims


class Stored(NamedTuple):
    """Where an array is: its file, and its name if that file is an archive."""

    path: Path
    key: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.path}:{self.key}"

    def read(self) -> Array:
        """A `.npy` file is mapped, so it may be larger than memory."""
        with _decoding(self.path):
            if self.key is None:
                return np.asarray(np.lib.format.open_memmap(self.path, "r"))
            with zipfile.ZipFile(self.path) as archive:
                member = archive.getinfo(f"{self.key}.npy")
                require_memory(member.file_size, f"the array {str(self)!r}")
                with archive.open(member) as stream:
                    array: Array = np.lib.format.read_array(stream, allow_pickle=False)
                    return array


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[None]:
    with open_input(path, "the array file"):
        try:
            yield
        except Error:
            raise
        except Exception as problem:  # NumPy and zipfile raise every kind, down to TokenError
            raise Error(
                f"cannot read the array file {quoted(path)} ({problem}): it must hold plain "
                "numbers, as numpy.save or numpy.savez writes them"
            ) from None


def archive_keys(path: Path) -> list[str] | None:
    """The names of the arrays in a `.npz` file; None for a `.npy` file."""
    if path.suffix.lower() != ".npz":
        return None
    with _decoding(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def choose(path: Path, key: str | None, inputs: Sequence[str], name: str) -> list[Stored]:
    """The arrays of a file that may be meant for the input `name`."""
    keys = archive_keys(path)
    if keys is None:
        return [Stored(path)]
    if key is not None and key not in keys:
        raise Error(f"{quoted(path)} has no array {key!r}, only {keys}{suggest(key, keys)}")
    if key is None and name in keys:
        key = name
    if key is None and sorted(keys) == sorted(f"arr_{i}" for i in range(len(inputs))):
        key = f"arr_{inputs.index(name)}"
    if key is None and (len(inputs) > 1 or not keys):
        raise Error(
            f"{quoted(path)} has no array for the input {name!r}, only {keys}; name it after the "
            f"input, or choose one as in {f'{name}={path}:ARRAY'!r}"
        )
    return [Stored(path, each) for each in (keys if key is None else [key])]


def as_samples(array: Array, shape: Shape, batched: bool) -> Array | None:
    """The array with a first axis over samples, each of the input's rank, if it can be read so.

    It is one sample, or a stack of them, and may then lack their axes of size 1. With a batch axis
    it may also be a stack of batches.
    """
    sample = shape[batched:]
    # Else the first axis of a stack that lacks axes might as well be the input's own.
    stacks = batched or not shape or (isinstance(shape[0], int) and shape[0] > 1)
    for wanted, most in (sample, 1 + batched), (tuple(n for n in sample if n != 1), int(stacks)):
        extra = array.ndim - len(wanted)
        if 0 <= extra <= most and all(map(dims.may_equal, array.shape[extra:], wanted)):
            sizes = iter(array.shape[extra:])
            found = [next(sizes) if wanted is sample or size != 1 else 1 for size in sample]
            return array.reshape(math.prod(array.shape[:extra]), *[1] * batched, *found)
    return None


def as_pictures(array: Array, channels: int) -> Array | None:
    """A uint8 array as (pictures, height, width, channels), if it can be read so."""
    if not 2 <= array.ndim <= 4 or not array.size:
        return None
    is_one_picture = array.shape[-1] in (1, 3, 4) or array.shape[0] == channels
    if array.ndim == 2 or (array.ndim == 3 and not is_one_picture):
        return array.reshape(-1, *array.shape[-2:], 1)
    array = array.reshape(-1, *array.shape[-3:])
    if array.shape[3] in (1, 3, 4):
        return array
    return array.transpose(0, 2, 3, 1) if array.shape[1] in (1, 3, 4) else None
