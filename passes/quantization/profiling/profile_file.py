"""A profile as YAML, with its arrays in a file beside it. `docs/files.md` has the format."""

from __future__ import annotations

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from relayq.errors import Error
from relayq.host.files import PathLike, as_path, atomic_write, quoted, read_bytes, read_text
from relayq.ir import Array
from relayq.ir.types import require
from relayq.passes.quantization.preparations import Preparation
from relayq.passes.quantization.profiling.statistics import HUGE, Statistics

VERSION = 1
_FORMAT = "relayq-profile"
_MAX_DEPTH = 8
_HEADING = b"# To set a tensor's range by hand, change its [min, max] under `ranges`.\n"

# The inputs of one call, and its results.
Pair = tuple[tuple[Array, ...], tuple[Array, ...]]


class Contents(NamedTuple):
    fingerprint: str
    tensors: Mapping[str, Statistics]
    sizes: Mapping[str, int]
    samples: Sequence[Pair]
    total: int  # of the samples that were read
    peaks: Mapping[str, Sequence[float]]
    excerpt: Sequence[tuple[Array, ...]]
    pictures: Sequence[Preparation]


def samples_path(path: PathLike) -> Path:
    return Path(f"{as_path(path)}.samples")


def write(path: PathLike, contents: Contents) -> None:
    fingerprint, tensors, sizes, samples, count, peaks, excerpt, pictures = contents
    arrays = {
        f"sample {number} {side} {index}": array
        for number, pair in enumerate(samples)
        for side, values in enumerate(pair)
        for index, array in enumerate(values)
    }
    for number, statistics in enumerate(tensors.values()):
        arrays |= {f"sums {number} {axis}": x for axis, x in statistics.channel_sums.items()}
    for number, step in enumerate(excerpt):
        arrays |= {f"step {number} {index}": array for index, array in enumerate(step)}
    if pictures:  # beside the samples, which it describes
        text = json.dumps(pictures, default=np.ndarray.tolist)
        arrays["pictures"] = np.frombuffer(text.encode(), np.uint8)
    packed = io.BytesIO()
    np.savez(packed, **arrays)  # type: ignore[arg-type]
    beside = samples_path(path)
    document = {
        "format": _FORMAT,
        "version": VERSION,
        "fingerprint": fingerprint,
        "samples": {"file": beside.name, "sha256": hashlib.sha256(packed.getbuffer()).hexdigest()},
        "sizes": dict(sizes),
        "ranges": {name: list(s.pinned or s.range) for name, s in tensors.items()},
        "count": count,
        "peaks": dict(peaks),
        "histograms": {name: _histogram(n, s) for n, (name, s) in enumerate(tensors.items())},
    }
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(document, Dumper=dumper, default_flow_style=None, sort_keys=False, width=100)
    # Neither file is replaced until both are written.
    with atomic_write(path) as stream, atomic_write(beside, private=True) as samples_stream:
        stream.write(_HEADING + text.encode())
        stream.flush()
        samples_stream.write(packed.getbuffer())


def _histogram(number: int, statistics: Statistics) -> dict[str, Any]:
    edges = (statistics.bins.astype(np.uint32) << 16).view(np.float32)
    return {
        "number": number,
        "seen": [statistics.low, statistics.high],
        "values": statistics.size,
        "edges": [float(f"{edge:.4g}") for edge in edges.tolist()],
        "counts": statistics.counts.tolist(),
    }


def read(path: PathLike) -> Contents:
    text = read_text(path, "the profile")
    try:
        document = _parse(text.replace(":\N{NO-BREAK SPACE}", ": "))  # as pasted from a web page
        is_ours = isinstance(document, dict) and document.get("format") == _FORMAT
        require(is_ours, "it is not a profile that relayq wrote")
        require(
            document["version"] == str(VERSION),
            f"it has format version {document['version']}, and this relayq reads version "
            f"{VERSION}; upgrade relayq",
        )
        arrays = _arrays(as_path(path), document["samples"])
        ranges, histograms = document["ranges"], document["histograms"]
        unmatched = sorted(ranges.keys() ^ histograms.keys())
        require(not unmatched, f"{unmatched[:1]} is not under both `ranges` and `histograms`")
        tensors = {
            name: _statistics(name, ranges[name], histograms[name], arrays) for name in ranges
        }
        sizes = {name: int(size) for name, size in document["sizes"].items()}
        count, listed = int(document.get("count", 0)), document.get("peaks", {})
        peaks = {name: list(map(float, values)) for name, values in listed.items()}
        return Contents(
            str(document["fingerprint"]),
            tensors,
            sizes,
            _samples(arrays),
            count,
            peaks,
            _excerpt(arrays),
            _pictures(arrays),
        )
    except KeyError as key:
        raise Error(f"cannot load the profile {quoted(path)}: it lacks the entry {key}") from None
    except yaml.MarkedYAMLError as problem:
        line = problem.problem_mark.line + 1 if problem.problem_mark else "?"
        raise Error(
            f"cannot load the profile {quoted(path)}: line {line}: {problem.problem}"
        ) from None
    except (Error, yaml.YAMLError, ValueError, TypeError, AttributeError, OverflowError) as problem:
        raise Error(f"cannot load the profile {quoted(path)}: {problem}") from None


def _parse(text: str) -> Any:
    """Lists, dicts and strings only: YAML would take the name `no` for a bool, `1e-3` for text."""
    open_nodes: list[list[Any]] = [[]]
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.ScalarEvent):
            open_nodes[-1].append(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            require(len(open_nodes) < _MAX_DEPTH, "it is nested too deeply")
            open_nodes.append([])
        elif isinstance(event, yaml.CollectionEndEvent):
            items = open_nodes.pop()
            open_nodes[-1].append(
                _mapping(items) if isinstance(event, yaml.MappingEndEvent) else items
            )
        elif isinstance(event, yaml.AliasEvent):
            raise Error("it uses a YAML alias; write the value out")
    return open_nodes[0][0] if len(open_nodes[0]) == 1 else None


def _mapping(items: list[Any]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        require(key not in mapping, f"{key!r} is listed twice")
        mapping[key] = value
    return mapping


def _arrays(path: Path, entry: Mapping[str, str]) -> dict[tuple[str, ...], Array]:
    """A profile that was renamed may have kept its samples' old name, or not."""
    beside = samples_path(path)
    beside = beside if beside.exists() else path.with_name(entry["file"])
    contents = read_bytes(beside, "its samples")
    matches = hashlib.sha256(contents).hexdigest() == entry["sha256"]
    require(matches, f"{quoted(beside)} is damaged, or belongs to another profile")
    try:
        with np.load(io.BytesIO(contents), allow_pickle=False) as archive:
            return {tuple(key.split()): archive[key] for key in archive.files}
    except (zipfile.BadZipFile, EOFError, MemoryError) as problem:
        raise Error(f"{quoted(beside)} cannot be read: {problem}") from None


def _statistics(
    name: str, wanted: Any, histogram: Mapping[str, Any], arrays: Mapping[tuple[str, ...], Array]
) -> Statistics:
    with np.errstate(over="ignore"):
        edges = np.array(histogram["edges"], np.float64).astype(np.float32)
    bins = ((edges.view(np.uint32) + np.uint32(1 << 15)) >> np.uint32(16)).astype(np.uint16)
    counts, size = np.array(histogram["counts"], np.int64), int(histogram["values"])
    low, high = map(float, histogram["seen"])
    ordered = bins.ndim == 1 and bins.shape == counts.shape and (bins[1:] > bins[:-1]).all()
    counted = (counts > 0).all() and counts.sum() <= size
    bounded = -HUGE < low <= high < HUGE or (low, high, len(bins)) == (math.inf, -math.inf, 0)
    is_whole = ordered and counted and bounded and (np.abs(edges) <= HUGE).all()
    require(is_whole, f"the histogram of {name!r} is damaged")
    owner = ("sums", histogram["number"])
    sums = {int(key[2]): array for key, array in arrays.items() if key[:2] == owner}
    seen, given = Statistics(low, high, bins, counts, sums, size), _range(name, wanted)
    return seen if given == seen.range else Statistics(low, high, bins, counts, sums, size, given)


def _range(name: str, ends: Any) -> tuple[float, float]:
    try:
        low, high = map(float, ends if isinstance(ends, list) else ())
    except (ValueError, TypeError):
        low = high = math.nan
    require(-HUGE < low <= high < HUGE, f"the range of {name!r} must be [min, max], not {ends}")
    return min(low, 0.0), max(high, 0.0)  # zero always has a code


def _samples(arrays: Mapping[tuple[str, ...], Array]) -> list[Pair]:
    sides: dict[str, tuple[list[Array], list[Array]]] = {}
    for key, array in arrays.items():
        if key[0] == "sample":
            sides.setdefault(key[1], ([], []))[key[2] == "1"].append(array)
    return [(tuple(inputs), tuple(results)) for inputs, results in sides.values()]


def _excerpt(arrays: Mapping[tuple[str, ...], Array]) -> list[tuple[Array, ...]]:
    steps: dict[str, list[Array]] = {}
    for key, array in arrays.items():
        if key[0] == "step":
            steps.setdefault(key[1], []).append(array)
    return list(map(tuple, steps.values()))


def _pictures(arrays: Mapping[tuple[str, ...], Array]) -> list[Preparation]:
    rows = json.loads(arrays["pictures",].tobytes()) if ("pictures",) in arrays else ()
    listed = (Preparation(*row) for row in rows)
    return [x._replace(gain=np.array(x.gain), offset=np.array(x.offset)) for x in listed]
