"""A bundle for a Cortex-M: fixed sizes, no system, and the weights in the object."""

from __future__ import annotations

from relayq.backend.bare_metal import schedule
from relayq.errors import Error
from relayq.export.bundle import tensors
from relayq.export.bundle.bare_metal import link
from relayq.export.bundle.core_state import State
from relayq.export.bundle.examples import on_board
from relayq.export.bundle.request import Made, Request
from relayq.export.bundle.sizes import choose_sizes
from relayq.export.bundle.sources import Bundle, sources
from relayq.ir import IRModule, check_conditions, fixed, specialize
from relayq.kernels.mcu.cores import Core
from relayq.passes.quantization.bounds import with_range_check


def for_microcontroller(
    mod: IRModule, request: Request, core: Core, threads: int, float_abi: str | None
) -> Made:
    asked = {"max_shape": request.max_shape, "threads": threads > 1}
    for option in (name for name, value in asked.items() if value):
        raise Error(
            f"{core.name} does not take {option}: such a bundle has one thread and fixed sizes"
        )
    abis = ("hard", "soft") if core.fpu else ("soft",)
    if (float_abi := float_abi or abis[0]) not in abis:
        raise Error(
            f"float_abi for {core.name} is {' or '.join(map(repr, abis))}, not {float_abi!r}"
        )
    mod, interface, ranges, pairs = request.prepared(mod)
    sizes = choose_sizes(mod.main, request.shape).fixed
    check_conditions(interface.function.conditions, sizes)
    function = specialize(interface.function, sizes)
    checked = with_range_check(function, ranges) if ranges else function
    plan = schedule(checked, core, inner_outputs=bool(ranges))
    inputs, outputs = (
        tensors.describe(ports, nodes, [fixed(node.shape) for node in nodes])
        for ports, nodes in (
            (interface.inputs, function.params),
            (interface.outputs, function.outputs),
        )
    )
    state = State(pairs, inputs)
    linked = link(plan, core, float_abi == "hard", request.prefix, [*inputs, *outputs], state)
    bundle = Bundle(
        folder=request.folder,
        name=request.name,
        architecture=core.name,
        system="",
        features=tuple(x for x in ("dsp", "mve") if x in core.features),
        max_threads=1,
        inputs=inputs,
        outputs=outputs,
        sizes={},
        gives_shapes=False,
        state=interface.names_of(pairs),
        code_size=linked.code_bytes,
        weights_size=0,
        workspace_size=linked.workspace_bytes,
        state_size=state.nbytes,
        pool_size=0,
        flash_size=linked.flash_bytes,
        stack_size=linked.stack_bytes,
    )
    files = sources(bundle, linked.statuses, on_board(core, float_abi))
    return Made(bundle, {**files, f"{request.name}.o": linked.object}, plan.peak)
