"""Branches, loops, and the ONNX nodes that were never converted."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from relayq.export.onnx import weights
from relayq.export.onnx.graph import Graph, Step, Tensor
from relayq.export.onnx.writer import Writer, emits
from relayq.ir import Function, Node
from relayq.ir.types import require
from relayq.ops import control, fallback


def _body(w: Writer, function: Function, own: int, captured: Sequence[Node]) -> Graph:
    """The first `own` parameters are the graph's inputs. It reads the others from outside."""
    inputs = [(Tensor(param.name or "state"), param.tensor) for param in function.params[:own]]
    arguments = [*(tensor for tensor, _ in inputs), *map(w.tensor, captured)]
    graph = Writer(w.model, function, arguments, outer=w).write()
    graph.inputs = inputs
    return graph


@emits(control.if_)
def branch(w: Writer, node: Node) -> Sequence[Tensor]:
    condition, *captured = node.inputs
    then, otherwise = (_body(w, node.attrs[key], 0, captured) for key in ("then", "otherwise"))
    count = len(node.attrs["results"])
    return w.op_with_results("If", count, condition, then_branch=then, else_branch=otherwise)


@emits(control.loop)
def loop(w: Writer, node: Node) -> Sequence[Tensor]:
    own = 2 + node.attrs["carried"]
    body = _body(w, node.attrs["body"], own, node.inputs[own:])
    return w.op_with_results("Loop", len(node.attrs["results"]), *node.inputs[:own], body=body)


@emits(fallback.reference)
def unconverted(w: Writer, node: Node) -> Sequence[Tensor]:
    """The node as its file had it, if the opset of the export gives it the same signature."""
    proto = onnx.NodeProto.FromString(node.attrs["node"].tobytes())
    schema = onnx.defs.get_schema(proto.op_type, node.attrs["opset"])
    opset = w.model.opset
    require(
        onnx.defs.has(proto.op_type, opset)
        and _signature(onnx.defs.get_schema(proto.op_type, opset)) == _signature(schema),
        f"opset {opset} does not have this form of {proto.op_type}",
    )
    operands = map(w.tensor, node.inputs)
    inputs = [next(operands) if name else None for name in proto.input]
    if proto.op_type == "ConvInteger":  # operands of mixed signs could saturate
        inputs = _all_unsigned(w, node, [*inputs, None, None])
    outputs = [Tensor(f"{node.label}/{proto.op_type}") if name else None for name in proto.output]
    attrs = {attribute.name: attribute for attribute in proto.attribute}
    w.graph.steps.append(Step(proto.op_type, inputs, outputs, attrs, node.origin))
    return list(filter(None, outputs))


def _all_unsigned(w: Writer, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A ConvInteger's data and weight, then their zero points."""
    result = list(inputs[:4])
    for side in 0, 1:
        if node.inputs[side].dtype == "int8":
            result[side] = weights.unsigned(w, w.tensor(node.inputs[side]))
            result[2 + side] = weights.unsigned(w, inputs[2 + side] or w.constant(0, "int8"))
    return result


def _signature(schema: onnx.defs.OpSchema) -> object:
    """A description lists the values of its attribute, to which later opsets may add."""
    attrs = {name: (str(a.default_value), a.description) for name, a in schema.attributes.items()}
    return [operand.name for operand in schema.inputs], attrs
