"""The bytes of a `.rq` file: a graph's text and its arrays. `docs/files.md` has the layout."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import mmap
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.ir.types import DTYPES, require

Contents: TypeAlias = bytes | mmap.mmap

VERSION = 2
MAX_GRAPH_BYTES = 64 * 2**20
# Every version starts with the magic and its number, and ends with the SHA-256 of all before it.
_MAGIC = b"\x89RELAYQ\n"
_HEADER = struct.Struct("<8sII")  # the magic, the version, the size of the compressed graph
_DIGEST_BYTES = hashlib.sha256().digest_size
_ALIGNMENT = 8
_DAMAGED = "its checksum is wrong, so it is truncated or damaged; copy or save it again"


def write(stream: BinaryIO, text: str, arrays: Sequence[Array]) -> None:
    digest = hashlib.sha256()
    for chunk in _chunks(text, arrays):
        digest.update(chunk)
        stream.write(chunk)
    stream.write(digest.digest())


def _chunks(text: str, arrays: Sequence[Array]) -> Iterator[bytes]:
    types = [[array.dtype.name, array.shape] for array in arrays]
    graph = json.dumps({"text": text, "arrays": types}).encode()
    require(len(graph) <= MAX_GRAPH_BYTES, f"the graph's text is over {MAX_GRAPH_BYTES:,} bytes")
    packed = zlib.compress(graph, 9)
    yield _padded(_HEADER.pack(_MAGIC, VERSION, len(packed)) + packed)
    for array in arrays:
        yield _padded(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def _padded(chunk: bytes) -> bytes:
    return chunk.ljust(_aligned(len(chunk)), b"\0")


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def digest_of(contents: Contents) -> bytes:
    return contents[-_DIGEST_BYTES:]


@contextlib.contextmanager
def checked(contents: Contents) -> Iterator[None]:
    """Another thread takes the checksum while the block reads. Damage is the error that counts."""
    require(
        _MAGIC.startswith(contents[: len(_MAGIC)]),
        "it is not a .rq file, or is damaged; other formats go through relayq.frontend",
    )
    require(len(contents) >= _HEADER.size + _DIGEST_BYTES, _DAMAGED)
    digest = hashlib.sha256()
    hashing = threading.Thread(target=digest.update, args=[memoryview(contents)[:-_DIGEST_BYTES]])
    try:
        hashing.start()
    except RuntimeError:  # at a limit on threads, or while the interpreter exits
        hashing.run()
    try:
        yield
    finally:
        if hashing.is_alive():
            hashing.join()
        require(digest.digest() == digest_of(contents), _DAMAGED)


def read(contents: Contents) -> tuple[str, list[Array], int]:
    """The text, read-only arrays that share the memory of `contents`, and the version."""
    body = memoryview(contents)[:-_DIGEST_BYTES]
    _, version, graph_size = _HEADER.unpack_from(body)
    require(
        1 <= version <= VERSION,
        f"it has format version {version}, and this relayq reads up to {VERSION}; upgrade relayq",
    )
    graph_end = _HEADER.size + graph_size
    text, types = _graph(body[_HEADER.size : graph_end])
    offset, arrays = _aligned(graph_end), []
    for dtype, shape in types:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        require(offset + size <= len(body), "an array runs past the end of the file")
        arrays.append(_array(body[offset : offset + size], dtype, shape))
        offset += _aligned(size)
    require(offset == len(body), "its size is not that of its graph and arrays")
    return text, arrays, version


def _graph(packed: memoryview) -> tuple[str, list[Any]]:
    try:
        inflater = zlib.decompressobj()
        raw = inflater.decompress(packed, MAX_GRAPH_BYTES + 1)
        require(len(raw) <= MAX_GRAPH_BYTES, f"its graph is over {MAX_GRAPH_BYTES:,} bytes")
        graph = json.loads(raw)
    except (zlib.error, ValueError, RecursionError) as problem:
        raise Error(f"its graph cannot be decoded: {problem}") from None
    match graph:
        case {"text": str(text), "arrays": list(types)} if all(map(_is_array_type, types)):
            return text, types
    raise Error("its graph is not a text with a list of array types")


def _is_array_type(entry: object) -> bool:
    match entry:
        case [str(dtype), list(shape)] if dtype in DTYPES and len(shape) <= 64:
            return all(type(size) is int and size >= 0 for size in shape)
    return False


def _array(raw: memoryview, dtype: str, shape: Sequence[int]) -> Array:
    if dtype == "bool":  # kernels take a bool to be 0 or 1
        require(np.frombuffer(raw, np.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")
    stored = np.frombuffer(raw, np.dtype(dtype).newbyteorder("<"))
    try:
        return stored.astype(dtype, copy=False).reshape(shape)
    except ValueError as problem:  # too many axes, or an empty array with enormous ones
        raise Error(f"an array's shape is impossible: {problem}") from None
