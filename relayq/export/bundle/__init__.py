"""Ahead-of-time bundles: a model as an object file, a header and weights, to run from C."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from relayq.errors import Error
from relayq.export.bundle import tensors
from relayq.export.bundle.folder import write_bundle
from relayq.export.bundle.linking import link
from relayq.export.bundle.planning import plan
from relayq.export.bundle.processor import architecture_of, isa_for
from relayq.export.bundle.sizes import Sizing, choose_sizes, fixed_sizes
from relayq.export.bundle.sources import Bundle, prefix_for, sources
from relayq.export.bundle.state import StateSizes, require_fit
from relayq.ir import IRModule, verify
from relayq.passes.bind import BindParams
from relayq.passes.quantization.bounds import bounds_of
from relayq.runtime.files import PathLike, as_path
from relayq.runtime.limits import thread_count
from relayq.runtime.state import pairs_of, with_state

__all__ = ["Bundle", "to_bundle"]


def to_bundle(
    qmod: IRModule,
    folder: PathLike,
    *,
    name: str = "model",
    shape: Sizing | None = None,
    max_shape: Sizing | None = None,
    state: Mapping[str, str] | None = None,
    target: str = "cpu",
    threads: int = 1,
    embed_weights: bool = False,
    integer_io: bool = False,
    params: Mapping[str, Any] | None = None,
) -> Bundle:
    """Write `NAME.o`, `NAME.h`, `NAME.weights.bin`, `main.c` and a `Makefile`.

    The last two stay as they are if the user wrote or changed them.

    `shape` fixes the inputs' symbolic sizes, and `max_shape` bounds those that each call gives.
    `state` maps outputs to the inputs that they feed, in place of the module's own pairs.
    `threads` is the most that a call can use.
    `integer_io` leaves quantizing the inputs and dequantizing the outputs to the caller.
    `params` are the weights of a float module.
    """
    path, prefix, isa = as_path(folder), prefix_for(name), isa_for(target)
    architecture, threads = architecture_of(isa), thread_count(threads)
    mod = _with_usable_state(verify(BindParams(params)(qmod)), shape, state)
    interface = tensors.without_conversions(mod) if integer_io else tensors.as_it_is(mod)
    function, pairs = interface.function, tensors.state_of(mod, interface)
    if state and not pairs:
        raise Error(
            "integer inputs and outputs leave out conversions that the state passes through; "
            "give only one of state and integer_io"
        )
    remembered = pairs_of(mod)
    sizes = choose_sizes(
        mod.main, shape, max_shape, StateSizes.of(mod.main, remembered) if remembered else None
    )
    zeros = [int((port.meaning and port.meaning.zero_point) or 0) for port in interface.inputs]
    kept = StateSizes.of(function, pairs) if pairs else None
    planned = plan(function, sizes, isa, threads, () if integer_io else bounds_of(mod), kept, zeros)
    linked = link(planned, isa, prefix, threads, embed_weights)
    bundle = Bundle(
        folder=path,
        name=name,
        architecture=architecture,
        features=isa.features,
        max_threads=threads,
        inputs=tensors.describe(interface.inputs, function.params, planned.extents.inputs),
        outputs=tensors.describe(
            interface.outputs, function.outputs, planned.extents.outputs[planned.checks_range :]
        ),
        sizes=dict(planned.bounds),
        gives_shapes=planned.gives_shapes,
        state={
            interface.outputs[pair.output_index].name: interface.inputs[pair.input_index].name
            for pair in pairs
        },
        code_size=linked.code_bytes,
        weights_size=len(linked.weights),
        workspace_size=linked.workspace_bytes,
        state_size=planned.state.nbytes if planned.state else 0,
        pool_size=linked.pool_bytes,
    )
    files = {file: text.encode() for file, text in sources(bundle, linked.statuses).items()}
    files[f"{name}.o"] = linked.object
    if not embed_weights:
        files[f"{name}.weights.bin"] = linked.weights
    return dataclasses.replace(bundle, kept=write_bundle(path, name, files))


def _with_usable_state(
    mod: IRModule, shape: Sizing | None, state: Mapping[str, str] | None
) -> IRModule:
    """A module's own state that does not fit these shapes can still be passed by hand."""
    mod, sizes = with_state(mod, state), fixed_sizes(mod.main, shape)
    try:
        require_fit(mod.main, pairs_of(mod), sizes)
    except Error:
        if state is not None:
            raise
        return with_state(mod, {})
    return mod
