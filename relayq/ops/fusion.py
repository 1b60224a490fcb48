"""The operator that stands for the work of one kernel."""

from collections.abc import Callable
from typing import Any

from relayq.ir import Array, Dim, Function, Fusion, Node, Op, TensorType, Type
from relayq.ir.types import require
from relayq.ops import qnn


def inner_anchor(body: Function) -> Node | None:
    """The one operator of a body that is not elementwise. It reads the first parameters."""
    return next((node for node in body.nodes if node.op.fusion is Fusion.ANCHOR), None)


def _fused_type(*inputs: TensorType, body: Function) -> Type:
    require(inputs == tuple(param.type for param in body.params), "its body takes other types")
    require(len(body.outputs) == 1, "its body must have one output")
    attrs = (attr for node in body.nodes for attr in node.attrs.values())
    require(not any(isinstance(attr, Function) for attr in attrs), "its body holds a function")
    return body.outputs[0].type


def _fused(*arrays: Array, body: Callable[..., list[Array]]) -> Any:
    return body(*arrays)[0]


def _fused_macs(node: Node) -> Dim:
    anchor = inner_anchor(node.attrs["body"])
    return anchor.op.macs(anchor) if anchor and anchor.op.macs else 0


fused = Op("fused", _fused_type, _fused, macs=_fused_macs)
# The same followed by `qnn.quantize_rows`, so that its floats need not reach memory.
fused_quantize_rows = Op(
    "fused_quantize_rows",
    lambda *inputs, body: qnn.quantize_rows.infer(_fused_type(*inputs, body=body)),
    lambda *arrays, body: qnn.quantize_rows.evaluate(_fused(*arrays, body=body)),
)
