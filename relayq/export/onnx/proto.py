"""A whole module as an ONNX model."""

from __future__ import annotations

import onnx
from onnx import helper

from relayq.errors import Error
from relayq.export.onnx import (  # noqa: F401 - importing a family registers it
    control,
    dynamic,
    elementwise,
    layers,
    movement,
    norms,
    pools,
    quantized,
    recurrent,
    rescale,
)
from relayq.export.onnx.fences import add_fences
from relayq.export.onnx.graph import Claim, Serializer, Tensor
from relayq.export.onnx.speed import warn_if_slow
from relayq.export.onnx.writer import OPSET, WIDE_OPSET, Model, Writer
from relayq.ir import Function, Node, Sizes
from relayq.ir.types import require
from relayq.ops import int4, qnn
from relayq.passes.quantization.layers import nested_nodes

# Protocol buffers end at 2 GiB, and the graph needs some of that.
_MOST_BYTES = 2**31 - 2**25


def model_proto(main: Function, signed_weights: bool, sizes: Sizes) -> onnx.ModelProto:
    inputs = {param.label: Tensor(param.label) for param in main.params}
    claims = [(Claim.BORDER, tensor, name) for name, tensor in inputs.items()]
    is_wide = any(_converts_int16(node) or node.op is int4.unpack for node, _ in nested_nodes(main))
    model = Model(signed_weights, WIDE_OPSET if is_wide else OPSET, claims)
    graph = Writer(model, main, list(inputs.values())).write()
    if model.refusals:
        raise Error(f"ONNX cannot express these nodes: {'; '.join(model.refusals)}")
    graph.inputs = [(inputs[param.label], param.tensor) for param in main.params]
    for index, (node, name) in enumerate(zip(main.outputs, main.output_names, strict=True)):
        if name in inputs:  # ONNX has one namespace
            passed_on = node in main.params and node.label == name
            require(passed_on, f"ONNX cannot give an input and an output the one name {name!r}")
            graph.outputs[index] = inputs[name], node.tensor
        model.claims.append((Claim.BORDER, graph.outputs[index][0], name))

    add_fences(graph, {})
    serializer = Serializer(graph, model.claims)
    require(
        serializer.stored_bytes <= _MOST_BYTES,
        f"the weights take {serializer.stored_bytes // 2**20:,} MiB, and an ONNX file holds 2 GiB",
    )
    imports = [helper.make_opsetid("", model.opset)]
    proto = helper.make_model(
        serializer.proto,
        opset_imports=imports,
        ir_version=helper.find_min_ir_version_for(imports),
        producer_name="relayq",
    )
    proto.graph.initializer.extend(serializer.initializers())
    warn_if_slow(main, graph, model, sizes)
    return proto


def _converts_int16(node: Node) -> bool:
    converts = node.op in (qnn.quantize, qnn.dequantize, *layers.INTEGER_LAYERS)
    return converts and any(x.dtype == "int16" for x in node.inputs)
