"""Export to standard ONNX: QDQ for what is quantized, and ordinary operators for the rest."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.host.files import PathLike, as_path, atomic_write
from relayq.ir import IRModule, require_module, verify
from relayq.ops.simulation import simulated_quantize
from relayq.passes.bind import BindParams
from relayq.passes.lowering import UnpackWeights
from relayq.passes.quantization.attributes import SIZES, SOURCE_SCALES
from relayq.passes.quantization.layers import find_layers, is_layer, name_layers, nested_nodes
from relayq.passes.simplification import FoldConstant
from relayq.report.layers import layers as layer_rows


def to_onnx(
    mod: IRModule,
    path: PathLike,
    params: Mapping[str, Any] | None = None,
    *,
    signed_weights: bool = False,
) -> None:
    """Write a quantized or a float module as an ONNX file. A float one's weights are `params`.

    `signed_weights` stores all quantized weights as int8, not uint8. Other runtimes have faster
    kernels for those, but on an x86 processor without VNNI such kernels give wrong results.

    Warns:
        PerformanceWarning: ONNX Runtime is likely to run the file slower than the float model.
    """
    import onnx  # noqa: PLC0415 - slow to load

    from relayq.export.onnx.proto import model_proto  # noqa: PLC0415 - it loads `onnx`

    if not isinstance(signed_weights, bool):
        raise Error(f"signed_weights must be True or False, not {signed_weights!r}")
    path, mod = as_path(path), verify(BindParams(params)(require_module(mod)))
    if any(node.op is simulated_quantize for node, _ in nested_nodes(mod.main)):
        raise Error("the module's rounding is only simulated: quantize it without do_simulation")
    # ONNX Runtime would round the input of a float layer that had packed weights.
    unpack = UnpackWeights(has_kernel=lambda layer: False)
    main = FoldConstant()(unpack(name_layers(mod))).main
    proto = model_proto(main, signed_weights, dict(mod.attrs.get(SIZES, ())))
    if scales := _equalized_scales(mod):
        proto.metadata_props.add(key=f"relayq.{SOURCE_SCALES}", value=json.dumps(scales))
    data = proto.SerializeToString()
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        raise Error(f"ONNX cannot express this module: {problem}") from None
    with atomic_write(path) as stream:
        stream.write(data)


def _equalized_scales(mod: IRModule) -> dict[str, list[Any]]:
    """In the file an equalized tensor's gains are part of the layers on both sides of it."""
    rows = {row.name: row for row in layer_rows(mod) if row.input_scale is not None}
    names = {name for name, row in rows.items() if isinstance(row.input_scale, np.ndarray)}
    for layer in [layer for layer in find_layers(mod.main) if layer.name in names]:
        producer = layer.nodes[0].inputs[0]
        while producer.inputs and not is_layer(producer):
            producer = producer.inputs[0]
        names |= {producer.origin.layer} & rows.keys() if producer.origin else set()
    return {
        name: [np.asarray(scale).tolist() for scale in (row.weight_scale, row.input_scale)]
        for name, row in rows.items()
        if name in names
    }
