"""The bundle's one object: the cached kernels, their program, and the entry points."""

from __future__ import annotations

from typing import NamedTuple

from relayq.backend.cache import COMPILING
from relayq.backend.objects import kernel_module, kernel_symbol
from relayq.errors import Error
from relayq.export.bundle.entry import Entry
from relayq.export.bundle.image import Image
from relayq.export.bundle.native import Library
from relayq.export.bundle.planning import Planned
from relayq.export.bundle.platforms import Platform
from relayq.export.bundle.pool import Pool
from relayq.export.bundle.processor import add_processor_check
from relayq.export.bundle.statuses import Statuses
from relayq.kernels.cpu.kernel import Code
from relayq.kernels.cpu.scheduler import StepLoop, WorkerLoop

# Code reaches its data by 32-bit offsets, and the rest of the program needs room too.
_MOST_EMBEDDED_BYTES = 1 << 30


class Linked(NamedTuple):
    object: bytes
    weights: bytes  # empty if they are in the object
    code_bytes: int
    pool_bytes: int
    workspace_bytes: int
    statuses: Statuses


def link(
    planned: Planned, platform: Platform, prefix: str, threads: int, embed_weights: bool
) -> Linked:
    programs = [routine.program for routine in (planned.run, planned.step) if routine]
    isa, library = platform.isa, Library(prefix, platform.pointer_bytes)
    image = Image(programs, isa, planned.state)
    if embed_weights and len(image.weights) > _MOST_EMBEDDED_BYTES:
        raise Error(
            f"{len(image.weights) >> 20:,} MiB of weights are too many to embed; the limit is "
            f"{_MOST_EMBEDDED_BYTES >> 20:,} MiB: keep them in a file"
        )
    loops: list[Code] = [StepLoop(), WorkerLoop()]
    codes = [code for steps in image.steps for code in steps.layout.kernels.values()]
    kernels = {kernel_symbol(x, isa): x for x in (*codes, *(loops if threads > 1 else loops[:1]))}
    for symbol in kernels:
        library.declare_kernel(symbol)
    pool = Pool(threads, image.tag, *(kernel_symbol(code, isa) for code in loops))
    add_processor_check(library, platform)
    entry = Entry(planned, image, pool, embed_weights)
    entry.add_to(library)
    modules = [kernel_module(code, isa, platform.triple) for code in kernels.values()]
    modules += library.routines
    with COMPILING:
        from relayq.backend.compiler import compile_linked  # noqa: PLC0415 - slow to load

        built = compile_linked(
            str(library.module), modules, platform.triple, platform.baseline, library.exported
        )
    weights = b"" if embed_weights else image.weights
    sizes = built.code_bytes, pool.nbytes, entry.workspace_bytes
    return Linked(library.filled(built.object), weights, *sizes, entry.statuses)
