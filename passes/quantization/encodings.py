"""The scale and zero point of each integer tensor, read from the operators around it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, IRModule, Node, Role, TensorType
from relayq.ops import qnn
from relayq.passes.quantization.attributes import BORDER
from relayq.passes.quantization.layers import channel_shape


class Encoding(NamedTuple):
    """A code `q` stands for `(q - zero_point) * scale`. None is a value found at run time.

    The scale of a computed tensor broadcasts against it.
    """

    scale: Array | None
    zero_point: int | None


def encodings(function: Function) -> dict[Node, Encoding]:
    """For the tensors of the quantized domain, and no others."""
    found: dict[Node, Encoding] = {}
    # What a reader says of its operands covers inputs, weights and the results of tables.
    for node in reversed(function.nodes):
        found.update(_of_operands(node, found))
    for node in function.nodes:
        if encoding := _of_result(node, found) if node.inputs else None:
            found[node] = encoding
    return found


def border_encodings(mod: IRModule) -> dict[str, Encoding]:
    """What the codes of a module's integer inputs and outputs stand for, by name."""
    main = mod.main
    ends = {
        **{p.label: p for p in main.params},
        **dict(zip(main.output_names, main.outputs, strict=True)),
    }
    if not any("int" in node.dtype for node in ends.values()):
        return {}
    known = module_encodings(mod)
    return {name: known[node] for name, node in ends.items() if node in known}


def zero_points(mod: IRModule) -> dict[str, int | None]:
    return {name: encoding.zero_point for name, encoding in border_encodings(mod).items()}


def module_encodings(mod: IRModule) -> dict[Node, Encoding]:
    """Those of `main`, with what a cut recorded of its inputs and outputs."""
    main, known = mod.main, encodings(mod.main)
    recorded = {name: Encoding(*encoding) for name, *encoding in mod.attrs.get(BORDER, ())}
    ends = [
        *((p.label, p) for p in main.params),
        *zip(main.output_names, main.outputs, strict=True),
    ]
    return known | {node: recorded[name] for name, node in ends if name in recorded}


def _of_operands(node: Node, found: Mapping[Node, Encoding]) -> dict[Node, Encoding]:
    attrs = node.attrs
    if node.op is qnn.dequantize:
        return {node.inputs[0]: Encoding(_constant(node.inputs[1]), attrs["zero_point"])}
    if "weight_scale" in attrs and "input_scale" not in attrs:  # a recurrent layer, on floats
        return {node.inputs[1]: Encoding(attrs["weight_scale"], 0)}
    if "weight_scale" in attrs:
        data, weight = node.inputs
        scale = attrs["input_scale"]
        static = Encoding(np.asarray(scale), attrs["zero_point"])
        return {
            data: Encoding(None, None) if scale is None else static,
            weight: Encoding(attrs["weight_scale"], 0),
        }
    if node in found and node.op.quantization in (Role.SAME_SCALE, Role.JOIN):
        return {x: found[node] for x in _moved(node) if x not in found}
    return {}


def _of_result(node: Node, found: Mapping[Node, Encoding]) -> Encoding | None:
    attrs, first = node.attrs, found.get(node.inputs[0])
    if node.op is qnn.quantize:
        scale, zero_point = map(_constant, node.inputs[1:])
        one = zero_point is not None and zero_point.size == 1
        return Encoding(scale, zero_point.item() if zero_point is not None and one else None)
    if node.op is qnn.requantize:
        return Encoding(np.asarray(attrs["out_scale"]), attrs["out_zero_point"])
    if "input_scale" in attrs:
        scale = _product(attrs["input_scale"], attrs["weight_scale"])
        if scale is not None and scale.size > 1:
            scale = scale.reshape(channel_shape(node))
        return Encoding(scale, 0)
    if first is None or not isinstance(node.type, TensorType) or "int" not in node.dtype:
        return None
    if node.op in (qnn.avg_pool, qnn.mean):
        return Encoding(_product(first.scale, 2.0**-qnn.AVERAGE_BITS), 0)
    if node.op is ops.cast or node.op.quantization in (Role.SAME_SCALE, Role.JOIN):
        return first
    if node.op in (ops.add, ops.subtract):  # a bias, or the removal of a zero point
        return Encoding(first.scale, 0)
    if node.op is ops.multiply and node not in found:
        other = found.get(node.inputs[1], Encoding(None, None))
        return Encoding(_product(first.scale, other.scale), 0)
    return None


def _moved(node: Node) -> tuple[Node, ...]:
    return node.inputs if node.op.quantization is Role.JOIN else node.inputs[:1]


def _constant(node: Node) -> Array | None:
    return node.value if node.is_const else None


def _product(a: Array | float | None, b: Array | float | None) -> Array | None:
    """None also where both vary, perhaps along different axes."""
    if a is None or b is None or min(np.size(a), np.size(b)) != 1:
        return None
    return np.asarray(np.multiply(a, b))
