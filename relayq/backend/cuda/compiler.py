"""numba-cuda compiles a kernel to PTX. That needs the extra, but neither a GPU nor its driver."""

import functools
import hashlib
import importlib.util
import re
from pathlib import Path

from relayq.backend import cache, sources
from relayq.backend.cuda import toolkit
from relayq.kernels import cuda
from relayq.kernels.cuda.kernel import Code

Architecture = tuple[int, int]
# PTX for one of these also runs on every later card.
TURING, AMPERE, HOPPER = ARCHITECTURES = (7, 5), (8, 0), (9, 0)


def is_installed() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def symbol_of(code: Code, architecture: Architecture) -> str:
    digest = hashlib.sha256(f"{_generator_digest()} {architecture} {code!r}".encode()).hexdigest()
    return f"relayq_{type(code).__name__}_{digest[:32]}"


def cached_ptx(code: Code, architecture: Architecture) -> bytes:
    name = f"{symbol_of(code, architecture)}.ptx"
    return cache.stored(name, lambda: _compile(code, architecture).encode())


def _compile(code: Code, architecture: Architecture) -> str:
    with toolkit.prepared():
        from numba.cuda import compile_ptx  # noqa: PLC0415 - from the extra

        from relayq.kernels.cuda.native import Native, record_type  # noqa: PLC0415

        m = Native(has_async_copies=architecture >= AMPERE, starts_early=architecture >= HOPPER)
        signature, bounds = (record_type(code),), (code.threads, code.resident)
        ptx: str = compile_ptx(code.source(m), signature, cc=architecture, launch_bounds=bounds)[0]
    # Numba's name spells out the record's type; a short one reads better in a profiler.
    (entry,) = re.findall(r"\.entry (\S+)\(", ptx)
    return ptx.replace(entry, symbol_of(code, architecture))


@functools.cache
def _generator_digest() -> str:
    digest = hashlib.sha256(f"{sources.generator_digest()} {toolkit.versions()}".encode())
    for path in (*sorted(Path(cuda.__path__[0]).glob("*.py")), Path(__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()
