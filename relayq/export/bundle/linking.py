"""The bundle's one object: the cached kernels, their program, and the entry points."""

from __future__ import annotations

from typing import NamedTuple

from relayq.backend.cache import COMPILING
from relayq.backend.objects import kernel_object, kernel_symbol
from relayq.errors import Error
from relayq.export.bundle.elf import ObjectFile, Section
from relayq.export.bundle.entry import Entry
from relayq.export.bundle.image import Image
from relayq.export.bundle.native import Library
from relayq.export.bundle.planning import Planned
from relayq.export.bundle.pool import Pool
from relayq.export.bundle.processor import add_processor_check, architecture_of
from relayq.export.bundle.statuses import Statuses
from relayq.kernels.cpu.isa import Isa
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


def link(planned: Planned, isa: Isa, prefix: str, threads: int, embed_weights: bool) -> Linked:
    programs = [routine.program for routine in (planned.run, planned.step) if routine]
    image = Image(programs, isa, planned.state)
    if embed_weights and len(image.weights) > _MOST_EMBEDDED_BYTES:
        raise Error(
            f"{len(image.weights) >> 20:,} MiB of weights are too many to embed; the limit is "
            f"{_MOST_EMBEDDED_BYTES >> 20:,} MiB: keep them in a file"
        )
    file, library = ObjectFile(architecture_of(isa)), Library(prefix)
    loops: list[Code] = [StepLoop(), WorkerLoop()]
    kernels = (code for steps in image.steps for code in steps.layout.kernels.values())
    for code in [*dict.fromkeys(kernels), *(loops if threads > 1 else loops[:1])]:
        file.add(kernel_object(code, isa))
    step_loop, worker_loop = (kernel_symbol(code, isa) for code in loops)
    pool = Pool(threads, image.tag, step_loop, worker_loop)
    add_processor_check(library, file, isa)
    entry = Entry(planned, image, pool, embed_weights)
    entry.add_to(library, file)
    with COMPILING:
        from relayq.backend.compiler import compile_text, triple_of  # noqa: PLC0415 - slow to load

        file.add(compile_text(str(library.module), triple_of(isa)))
    weights = b"" if embed_weights else image.weights
    sizes = file.size_of(Section.CODE), pool.nbytes, entry.workspace_bytes
    return Linked(file.tobytes(library.exported), weights, *sizes, entry.statuses)
