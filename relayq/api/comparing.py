"""A quantized module set beside the float one that it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from relayq.api.quantization import simplified
from relayq.errors import Error
from relayq.ir import Function, IRModule, Symbolic, require_module, specialize
from relayq.ir.function import STATE
from relayq.ir.language import LANGUAGE
from relayq.passes.quantization.attributes import RECIPE
from relayq.passes.quantization.encodings import module_encodings
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.pixels import with_prefixes
from relayq.passes.quantization.preparations import preparations_of
from relayq.report.comparison import Comparison
from relayq.report.measuring import measure
from relayq.tuning.recordings import with_carried_state


def compare(
    mod: IRModule, params: Mapping[str, Any] | None, qmod: IRModule, dataset: Any
) -> Comparison:
    """The error of each layer and output of `qmod`, against `mod` with its `params`.

    `dataset` is as for `quantize`. If `qmod` has state and the batches are consecutive chunks,
    each model carries its own, so that drift shows. NaN, infinity and masks in the float model's
    values do not count. A layer whose result has no match by name, as inside a branch or a loop,
    is measured at the next tensor that has one. The two rows of an attention share their figures.
    """
    if RECIPE in require_module(mod).attrs:
        raise Error("compare takes the float module first, but that one is quantized")
    qmod = name_layers(require_module(qmod))
    reference = with_prefixes(simplified(mod, params).main, preparations_of(qmod).values())
    reference = _aligned(reference, qmod.main)
    attrs = {key: value for key, value in qmod.attrs.items() if key in (STATE, LANGUAGE)}
    dataset = with_carried_state(dataset, IRModule({"main": reference}, attrs))
    return measure(reference, qmod, module_encodings(qmod), dataset)


def _aligned(reference: Function, quantized: Function) -> Function:
    """The float graph with the sizes, and just the outputs, that the quantized one has."""
    sizes = {
        dim.name: size
        for param, other in zip(reference.params, quantized.params, strict=False)
        for dim, size in zip(param.shape, other.shape, strict=False)
        if isinstance(dim, Symbolic) and dim.name is not None and isinstance(size, int)
    }
    reference = specialize(reference, sizes) if sizes else reference
    ours, theirs = ([f"{x.label}: {x.type}" for x in f.params] for f in (reference, quantized))
    if ours != theirs:
        raise Error(
            f"the float model takes {_listed(ours)}, but the quantized one {_listed(theirs)}: "
            "pass the module and the params that it was made from"
        )
    known = {node.name: node for node in reference.nodes if node.name}
    known |= dict(zip(reference.output_names, reference.outputs, strict=True))
    for name, output in zip(quantized.output_names, quantized.outputs, strict=True):
        if name not in known or known[name].rank != output.rank:
            raise Error(
                f"the float model has nothing like the quantized one's output {name!r}: "
                "pass the module that it was made from"
            )
    names = quantized.output_names
    return Function(reference.params, [known[name] for name in names], names)


def _listed(inputs: list[str], most: int = 4) -> str:
    return f"({', '.join(inputs[:most])}{', ...' * (len(inputs) > most)})"
