"""Ahead-of-time bundles: a model as an object file, a header and weights, to run from C."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from relayq.export.bundle import tensors
from relayq.export.bundle.folder import write_bundle
from relayq.export.bundle.linking import link
from relayq.export.bundle.planning import bind_shapes, plan
from relayq.export.bundle.processor import architecture_of, isa_for
from relayq.export.bundle.sources import Bundle, prefix_for, sources
from relayq.ir import IRModule, verify
from relayq.passes.bind import BindParams
from relayq.passes.quantization.bounds import bounds_of
from relayq.runtime.files import PathLike, as_path
from relayq.runtime.limits import thread_count
from relayq.runtime.shapes import Shapes

__all__ = ["Bundle", "to_bundle"]


def to_bundle(
    qmod: IRModule,
    folder: PathLike,
    *,
    name: str = "model",
    shape: Shapes | None = None,
    target: str = "cpu",
    threads: int = 1,
    embed_weights: bool = False,
    integer_io: bool = False,
    params: Mapping[str, Any] | None = None,
) -> Bundle:
    """Write `NAME.o`, `NAME.h`, `NAME.weights.bin`, `main.c` and a `Makefile`.

    The last two stay as they are if the user wrote or changed them.

    `shape` fixes the inputs' symbolic sizes, and `threads` is the most that a call can use.
    `integer_io` leaves quantizing the inputs and dequantizing the outputs to the caller.
    `params` are the weights of a float module.
    """
    path, prefix, isa = as_path(folder), prefix_for(name), isa_for(target)
    architecture, threads = architecture_of(isa), thread_count(threads)
    mod = verify(BindParams(params)(qmod))
    sizes = bind_shapes(mod.main, shape)
    interface = tensors.without_conversions(mod) if integer_io else tensors.as_it_is(mod)
    planned = plan(interface.function, sizes, isa, threads, () if integer_io else bounds_of(mod))
    linked = link(planned, isa, prefix, threads, embed_weights)
    bundle = Bundle(
        folder=path,
        name=name,
        architecture=architecture,
        features=isa.features,
        max_threads=threads,
        inputs=tensors.describe(interface.inputs, planned.program.inputs),
        outputs=tensors.describe(interface.outputs, planned.outputs),
        code_size=linked.code_bytes,
        weights_size=len(linked.weights),
        workspace_size=planned.workspace_bytes,
        pool_size=linked.pool_bytes,
    )
    files = {file: text.encode() for file, text in sources(bundle, planned.program.steps).items()}
    files[f"{name}.o"] = linked.object
    if not embed_weights:
        files[f"{name}.weights.bin"] = linked.weights
    return dataclasses.replace(bundle, kept=write_bundle(path, name, files))
