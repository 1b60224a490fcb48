"""A profile: all that calibration keeps of a dataset, in bounded memory."""

from __future__ import annotations

import hashlib
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.host.files import PathLike
from relayq.ir import Array, Function, Node
from relayq.passes.quantization.layers import is_layer
from relayq.passes.quantization.preparations import Preparation
from relayq.passes.quantization.profiling import profile_file
from relayq.passes.quantization.profiling.dataset import Peak, highest
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.traits import is_float32

_NAMES_SHOWN = 8
_SAMPLE_COUNT = 64
SAMPLE_BYTES = 128 << 20

# Consecutive calls of a model with state. One that starts a recording has all the inputs, and the
# others lack the state.
Excerpt = Sequence[tuple[Array, ...]]


class Sample(NamedTuple):
    """The inputs of one call, and what the float model made of them."""

    inputs: tuple[Array, ...]
    results: tuple[Array, ...]

    @property
    def key(self) -> bytes:
        digest = hashlib.blake2b(digest_size=16)
        for array in self.inputs:
            digest.update(repr(array.shape).encode())
            digest.update(array.tobytes())
        return digest.digest()


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Statistics of a simplified graph's tensors, and a sample of its inputs.

    It holds no scales, so it serves every option. Only a state depends on the data's order.
    """

    fingerprint: str
    tensors: Mapping[str, Statistics]  # by `tensor_keys`
    sizes: Mapping[str, int]  # the largest value of each symbolic size
    samples: Mapping[bytes, Sample]  # by key, ascending
    count: int = 0  # of all the samples that were read; 0 if that is not known
    peaks: Mapping[str, tuple[Peak, ...]] = field(default_factory=dict)  # by input, highest first
    excerpt: Excerpt = ()
    pictures: Sequence[Preparation] = ()

    def merge(self, other: Profile) -> Profile:
        """The profile of both datasets together."""
        if not isinstance(other, Profile):
            raise Error(f"a profile merges with another profile, not with {type(other).__name__}")
        if (self.fingerprint, self.tensors.keys()) != (other.fingerprint, other.tensors.keys()):
            detail = _difference(self.tensors.keys() ^ other.tensors.keys())
            raise Error(f"these profiles are of different models, and cannot be merged: {detail}")
        return Profile(
            self.fingerprint,
            {key: mine.merge(other.tensors[key]) for key, mine in self.tensors.items()},
            largest_sizes(self.sizes, other.sizes),
            choose_samples({**self.samples, **other.samples}),
            self.count + other.count if self.count and other.count else 0,
            {
                name: highest([*self.peaks.get(name, ()), *other.peaks.get(name, ())])
                for name in sorted({*self.peaks, *other.peaks})
            },
            max(self.excerpt, other.excerpt, key=_rank),
            self.pictures if repr(self.pictures) == repr(other.pictures) else (),
        )

    def by_node(self, function: Function) -> dict[Node, Statistics]:
        keys = tensor_keys(function).items()
        return {node: self.tensors[key] for node, key in keys if key in self.tensors}

    def mismatch(self, function: Function) -> Error:
        keys = tensor_keys(function)
        read = (node.inputs[0] for node in function.nodes if is_layer(node))
        lacking = {keys[x] for x in read if x in keys and is_float32(x)} - self.tensors.keys()
        detail = _difference(lacking | self.tensors.keys() - set(keys.values()))
        return Error(
            f"the profile is of another model: {detail}; make one of this model with "
            "relayq.profile(mod, params, dataset)"
        )

    def save(self, path: PathLike) -> None:
        """Write YAML to `path`, and some of the dataset's inputs to `PATH.samples`, for you alone.

        Those are up to 64 samples (128 MiB) with the float model's results and, with state, the
        first 512 chunks (16 MiB). Keep the files together, and share them as you would the data.
        """
        peaks = {name: [peak.value for peak in each] for name, each in self.peaks.items()}
        pairs = list(self.samples.values())
        contents = (self.fingerprint, self.tensors, self.sizes, pairs, self.count, peaks)
        profile_file.write(path, profile_file.Contents(*contents, self.excerpt, self.pictures))

    def __repr__(self) -> str:
        return f"<profile of {len(self.tensors)} tensors, with {len(self.samples)} samples>"


def load_profile(path: PathLike) -> Profile:
    """Read what `Profile.save` wrote. A range that was edited by hand is used as it stands."""
    fingerprint, tensors, sizes, pairs, count, values, excerpt, pictures = profile_file.read(path)
    samples = [Sample(*pair) for pair in pairs]
    peaks = {name: highest(map(Peak, each)) for name, each in values.items()}
    chosen = choose_samples({sample.key: sample for sample in samples})
    return Profile(fingerprint, tensors, sizes, chosen, count, peaks, excerpt, pictures)


def _rank(excerpt: Excerpt) -> tuple[int, list[bytes]]:
    """The longer is the better. Hashes decide between equals, whichever comes first."""
    return len(excerpt), [Sample(step, ()).key for step in excerpt]


def _difference(names: Collection[str]) -> str:
    if not names:
        return "they have the same tensors, but other weights or operators"
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"only one of them has {', '.join(map(repr, sorted(names)[:_NAMES_SHOWN]))}{rest}"


def largest_sizes(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
    return {name: max(a.get(name, 0), b.get(name, 0)) for name in sorted({*a, *b})}


def choose_samples(samples: Mapping[bytes, Sample]) -> dict[bytes, Sample]:
    """Those with the lowest hashes: a fair choice that any order of the data repeats."""
    chosen: dict[bytes, Sample] = {}
    used = 0
    for key in sorted(samples)[:_SAMPLE_COUNT]:
        used += sum(array.nbytes for array in samples[key].inputs + samples[key].results)
        if chosen and used > SAMPLE_BYTES:
            break
        chosen[key] = samples[key]
    return chosen


def tensor_keys(function: Function) -> dict[Node, str]:
    """Each tensor's name in the source model; one that has none is numbered within its layer."""
    counts: Counter[str] = Counter()
    keys = {}
    for node in function.nodes:
        if not node.is_const:
            stem = node.name or f"{node.label}~"
            keys[node] = f"{stem}~{counts[stem]}" if counts[stem] or not node.name else stem
            counts[stem] += 1
    return keys


def fingerprint(function: Function) -> str:
    """A hash of the operators, their wiring and the float weights, but not of sizes."""
    digest = hashlib.blake2b(digest_size=8)
    index: dict[Node, int] = {}
    for node in function.nodes:
        if not node.is_const:
            index[node] = len(index)
            operands = [index[x] if x in index else _checksum(x.value) for x in node.inputs]
            digest.update(repr((node.op.name, operands)).encode())
    return digest.hexdigest()


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data) if array.dtype.kind == "f" else 0
