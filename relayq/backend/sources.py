"""Digests of relayq's own sources, so that the cache never gives what another version made."""

import functools
import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import llvmlite
import numpy as np

from relayq import passes
from relayq.kernels import common, cpu, mcu

_PACKAGE = Path(__file__).parents[1]
_GENERATORS = [_PACKAGE / "ir", _PACKAGE / "ops", *map(Path, [*common.__path__, *cpu.__path__])]
_BUILDERS = [
    _PACKAGE / "backend",
    _PACKAGE / "host",
    _PACKAGE / "runtime",
    _PACKAGE / "storage",
    Path(passes.__path__[0]),
    Path(mcu.__path__[0]),
]


def generator_sources() -> list[str | Path]:
    """Every file that has a say in a kernel's machine code."""
    layouts = ("abi", "expressions", "program", "views")
    runtime = (_PACKAGE / "runtime" / f"{name}.py" for name in layouts)
    compiler = [_PACKAGE / "backend" / "compiler.py", *_numba_version_file()]
    return [*_files_in(_GENERATORS), *runtime, *compiler]


def build_sources() -> list[str | Path]:
    """Every file that has a say in the program that a saved module becomes."""
    targets = _PACKAGE / "kernels" / "targets.py"
    return [*_files_in([*_GENERATORS, *_BUILDERS]), targets, *_numba_version_file()]


@functools.cache
def generator_digest() -> str:
    """A process that has been upgraded from beneath runs a mixture of two versions."""
    return _digest(generator_sources()) + ("" if are_unchanged() else BUILD_DIGEST)


def are_unchanged() -> bool:
    """Since relayq was imported. The compiler is imported later, and only if it is needed."""
    return _build_digest() == BUILD_DIGEST


def _build_digest() -> str:
    """NumPy folds constants, and pickles hold its arrays and Python's objects."""
    return f"{_digest(build_sources())} {np.__version__} {sys.version}"


def _files_in(folders: Iterable[Path]) -> list[str]:
    listings = (listing for folder in folders for listing in sorted(os.walk(folder)))
    return [
        os.path.join(folder, name)
        for folder, _, names in listings
        for name in sorted(names)
        if name.endswith(".py")
    ]


def _numba_version_file() -> list[Path]:
    numba = importlib.util.find_spec("numba")
    return list(Path(numba.origin).parent.glob("_version.py")) if numba and numba.origin else []


def _digest(files: Iterable[str | Path]) -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.platform} {platform.machine()}".encode())
    for path in files:
        with open(path, "rb", buffering=0) as stream:
            digest.update(stream.read())
    return digest.hexdigest()


BUILD_DIGEST = _build_digest()
