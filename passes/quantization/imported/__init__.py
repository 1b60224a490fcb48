"""Models that arrive quantized: their own scales, on integer operators, with no calibration."""

from __future__ import annotations

from collections.abc import Mapping

from relayq.ir import Array, IRModule
from relayq.ops.formats import FLOAT32
from relayq.passes.bind import BindParams
from relayq.passes.quantization.imported.constants import fold_constants
from relayq.passes.quantization.imported.integer_layers import with_weight_scales
from relayq.passes.quantization.imported.operators import dequantize_linear, quantize_linear
from relayq.passes.quantization.imported.realization import GivenScales
from relayq.passes.quantization.layers import find_layers, name_layers, nested_nodes
from relayq.passes.quantization.recipe import Choice, with_choices

# The module attribute that says so.
PREQUANTIZED = "prequantized"


def realize_given_scales(
    mod: IRModule, params: Mapping[str, Array], ties_to_even: bool = True
) -> tuple[IRModule, dict[str, Array]]:
    """Finish a front end's result. A quantized model has its weights bound; others are as given."""
    nodes = (node for node, _ in nested_nodes(mod.main))
    if not any(
        n.op in (quantize_linear, dequantize_linear) or "weight_scale" in n.attrs for n in nodes
    ):
        return mod, dict(params)
    mod = name_layers(BindParams(params)(mod))
    function, stored = fold_constants(mod.main)
    reasons: dict[str, str] = {}
    mod = mod.with_main(
        with_weight_scales(GivenScales(function, stored, reasons, ties_to_even).function)
    )
    if not any("weight_scale" in layer.nodes[0].attrs for layer in find_layers(mod.main)):
        return mod, {}  # every layer is float, and `relayq.quantize` can still change that
    floats = {name: Choice(FLOAT32, reason) for name, reason in reasons.items()}
    return with_choices(mod, floats).with_attrs(**{PREQUANTIZED: True}), {}
