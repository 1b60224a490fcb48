"""Making, reading and removing fake quantizers: the nodes that round in an annotated graph."""

from __future__ import annotations

from collections.abc import Sequence

from relayq import ops
from relayq.ir import ITEM, Array, Function, Node, const, dims, map_functions, transform
from relayq.ops import int4, qnn
from relayq.ops.formats import Scale
from relayq.ops.movement import inverse
from relayq.ops.simulation import SIMULATED_OPS, chosen_rounding, simulated_quantize
from relayq.ops.windows import to_channels_last
from relayq.passes.quantization.scales import QParams
from relayq.passes.quantization.weights import Weights
from relayq.passes.simplification.matching import constant


def on_activation(x: Node, qparams: QParams) -> Node:
    scale, zero_point = const(qparams.scale, "float32"), const(qparams.zero_point, qparams.dtype)
    return simulated_quantize(x, scale, zero_point, bounds=qparams.bounds)


def at_run_time(x: Node, scale: Scale, channel_axis: int) -> Node:
    """Rounding with scales and zero points that are found from the values."""
    return simulated_quantize(x, *quantize_at_run_time(x, scale, channel_axis)[1:])


def quantize_at_run_time(x: Node, scale: Scale, channel_axis: int) -> tuple[Node, Node, Node]:
    """Codes, and the scales and zero points that broadcast against them."""
    if scale is not Scale.ROW:
        each = (x.shape[0], *(1,) * (x.rank - 1)) if scale is Scale.SAMPLE else ()
        flat = dims.product(each), dims.product(x.shape[bool(each) :])
        rows = qnn.quantize_rows(ops.reshape(x, shape=flat))
        parts = [ops.reshape(rows[n], shape=each if n else x.shape) for n in range(3)]
    elif channel_axis == x.rank - 1:
        parts = list(map(qnn.quantize_rows(x).__getitem__, range(3)))
    else:
        order = to_channels_last(x.rank)
        rows = qnn.quantize_rows(ops.transpose(x, axes=order))
        parts = [ops.transpose(rows[n], axes=inverse(order)) for n in range(3)]
    return parts[0], parts[1], parts[2]


def on_weights(x: Node, weights: Weights) -> Node:
    scale = const(weights.scale, "float32")
    if groups := weights.groups:
        multipliers = const(groups.multipliers)
        scale = int4.group_scales(scale, multipliers, shape=x.shape, group_size=groups.size)
    return simulated_quantize(x, scale, const(0, "uint8"), kind="weight", bounds=weights.bounds)


def static_qparams_of(node: Node) -> QParams | None:
    """The parameters of a node that `on_activation` could have made."""
    if node.op is not simulated_quantize or node.attrs["kind"] != "activation":
        return None
    _, scale, zero_point = node.inputs
    if not all(operand.is_const and operand.rank == 0 for operand in (scale, zero_point)):
        return None
    return QParams(
        float(scale.value), int(zero_point.value), node.attrs["bounds"], zero_point.dtype
    )


def qparams_of(node: Node) -> QParams | None:
    """The same for uint8, the one type that other operators than layers work on."""
    qparams = static_qparams_of(node)
    return qparams if qparams and qparams.dtype == "uint8" else None


def run_time_scale_of(node: Node) -> Scale | None:
    """What one scale covers, for a node that `at_run_time` could have made."""
    if node.op is not simulated_quantize:
        return None
    scale = node.inputs[1]
    item = scale.inputs[0] if scale.op in (ops.reshape, ops.transpose) else scale
    if item.op is not ITEM or item.inputs[0].op is not qnn.quantize_rows:
        return None
    if scale.op is not ops.reshape:
        return Scale.ROW
    return Scale.SAMPLE if scale.rank else Scale.TENSOR


def weights_of(node: Node) -> Weights | None:
    if node.op is not simulated_quantize or node.attrs["kind"] != "weight":
        return None
    weight, scale, _ = node.inputs
    stored, step = weight, []
    if weight.op is chosen_rounding:
        chosen = weight.inputs[1]
        stored, *step = chosen.inputs if chosen.op is ops.multiply else [chosen]
        stored = stored.inputs[0] if stored.op is ops.cast else stored
    scales = scale.inputs if scale.op is int4.group_scales else [scale]
    if not all(x.is_const for x in (stored, *scales, *step)):
        return None
    groups, bounds = int4.groups_of(scale) if scales[1:] else None, node.attrs["bounds"]
    return Weights(stored.value, scales[0].value, bounds, groups, *(x.value for x in step))


def with_codes(quantizer: Node, codes: Array) -> Node:
    """A quantizer of weights that rounds them to these codes, which need not be the nearest."""
    _, scale, zero_point = quantizer.inputs
    step = scale.inputs[0] if scale.op is int4.group_scales else scale
    values = ops.cast(constant(codes, "int8"), dtype="float32") * step  # a quarter of the memory
    chosen = chosen_rounding(unrounded(quantizer), values)
    return quantizer.with_inputs([chosen, scale, zero_point])


def unrounded(node: Node) -> Node:
    """The value that a quantizer was put on."""
    node = node.inputs[0] if node.op is simulated_quantize else node
    return node.inputs[0] if node.op is chosen_rounding else node


def strip(function: Function) -> tuple[Function, dict[Node, Node]]:
    """The float graph under the quantizers, and the node in it for each node of `function`."""
    plain: dict[Node, Node] = {}

    def stripped(inner: Function) -> Function:
        plain.update({param: param for param in inner.params})
        return transform(inner, visit)

    def visit(node: Node, inputs: Sequence[Node]) -> Node:
        is_fake = node.op in SIMULATED_OPS
        plain[node] = inputs[0] if is_fake else map_functions(node.with_inputs(inputs), stripped)
        return plain[node]

    return stripped(function), plain


def correspondence(annotated: Function, plain: Function) -> dict[Node, Node]:
    """For each node of an annotated function, the node of the float one that it was made from."""
    stripped, nodes = strip(annotated)
    originals = dict(zip(stripped.nodes, plain.nodes, strict=True))
    return {node: originals[under] for node, under in nodes.items() if under in originals}
