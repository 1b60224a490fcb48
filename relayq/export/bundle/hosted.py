"""A bundle for a machine with an operating system: the kernels and the table that `build` runs."""

from __future__ import annotations

from collections.abc import Mapping

from relayq.errors import Error
from relayq.export.bundle import tensors
from relayq.export.bundle.examples import on_platform
from relayq.export.bundle.linking import link
from relayq.export.bundle.planning import plan
from relayq.export.bundle.platforms import LINUX, Platform
from relayq.export.bundle.request import Made, Request
from relayq.export.bundle.sizes import choose_sizes
from relayq.export.bundle.sources import Bundle, sources
from relayq.export.bundle.state import StateSizes
from relayq.ir import Function, IRModule, Node
from relayq.passes.quantization.layers import choice_name, count, is_layer
from relayq.runtime.state import pairs_of


def for_system(
    mod: IRModule, request: Request, platform: Platform, threads: int, embed_weights: bool
) -> Made:
    if threads > 1 and platform.system != LINUX:
        raise Error(f"a bundle for {platform} has one thread; only those for Linux have more")
    mod, interface, ranges, pairs = request.prepared(mod)
    isa, shape, function = platform.isa, request.shape, interface.function
    remembered = StateSizes.of(mod.main, pairs_of(mod)) if pairs_of(mod) else None
    sizes = choose_sizes(mod.main, shape, request.max_shape, remembered)
    zeros = [int((port.encoding and port.encoding.zero_point) or 0) for port in interface.inputs]
    kept = StateSizes.of(function, pairs) if pairs else None
    planned = plan(function, sizes, isa, threads, ranges, kept, zeros)
    linked = link(planned, platform, request.prefix, threads, embed_weights)
    inputs, outputs = planned.extents.inputs, planned.extents.outputs[planned.checks_range :]
    bundle = Bundle(
        folder=request.folder,
        name=request.name,
        architecture=platform.architecture,
        system=platform.system,
        features=isa.features,
        max_threads=threads,
        inputs=tensors.describe(interface.inputs, function.params, [x.shape for x in inputs]),
        outputs=tensors.describe(interface.outputs, function.outputs, [x.shape for x in outputs]),
        sizes=dict(planned.bounds),
        gives_shapes=planned.gives_shapes,
        state=interface.names_of(pairs),
        code_size=linked.code_bytes,
        weights_size=len(linked.weights),
        workspace_size=linked.workspace_bytes,
        state_size=planned.state.nbytes if planned.state else 0,
        pool_size=linked.pool_bytes,
        flash_size=len(linked.object) + len(linked.weights),
    )
    if (nbytes := bundle.ram_size + bundle.flash_size) >> 8 * platform.pointer_bytes - 1:
        raise Error(f"the model needs {nbytes:,} bytes, and {platform} has addresses for 2 GiB")
    files = sources(bundle, linked.statuses, on_platform(platform, threads))
    files[f"{request.name}.o"] = linked.object
    if not embed_weights:
        files[f"{request.name}.weights.bin"] = linked.weights
    return Made(bundle, files, _largest_layer(function, sizes.fixed | sizes.bounds))


def _largest_layer(function: Function, sizes: Mapping[str, int]) -> str:
    def elements(layer: Node) -> int:
        return sum(count(x.tensor.size, sizes) for x in (layer.inputs[0], layer))

    layers = (x for x in function.nodes if is_layer(x) and not isinstance(x.type, tuple))
    return max(((elements(x), choice_name(x)) for x in layers), default=(0, ""))[1]
