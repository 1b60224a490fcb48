"""The tensors at which a model's accuracy is measured."""

from relayq import ops
from relayq.ir import Function, Node, Symbolic, TensorType, walk
from relayq.ir.language import LOGITS
from relayq.ops.simulation import simulated_quantize
from relayq.passes.decoding import DISTRIBUTION
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.layers import bodies, is_layer, nested_nodes
from relayq.passes.quantization.traits import is_elementwise

_STEPS = (ops.rint, ops.floor, ops.ceil)


def compared_tensors(function: Function) -> list[Node]:
    """The float outputs or, for one that is a choice, a bool or an integer, the scores behind it.

    Past a final choice such as top-k, two near-ties that swap would look like ruin.
    """
    if DISTRIBUTION in function.output_names:
        return [function.outputs[function.output_names.index(DISTRIBUTION)]]
    layers = [x for x in function.nodes if is_layer(x) or any(map(_has_layer, bodies(x)))]
    before_layers, after_layer = set(walk(layers)), set(layers)
    chosen: set[Node] = set()
    scores: dict[Node, list[Node]] = {}  # behind each tensor that takes only some values
    compared: list[Node] = []
    for node in function.nodes:
        reached = [x for x in node.inputs if x in after_layer]
        if not reached:
            continue
        after_layer.add(node)
        results = [node.type] if isinstance(node.type, TensorType) else node.type
        picks = any("int" in result.dtype for result in results) and not is_elementwise(node)
        behind = [score for x in reached for score in scores.get(x, [x])]
        is_stepped = isinstance(node.type, TensorType) and (
            not _is_float(node) or node.op in _STEPS
        )
        if (picks and node not in before_layers) or not chosen.isdisjoint(node.inputs):
            chosen.add(node)
            compared += behind
        elif node not in before_layers and (is_stepped or all(x in scores for x in reached)):
            scores[node] = list(dict.fromkeys(behind))
    news = (new for output in function.outputs for new in _new_parts(output, function))
    ends = [score for new in news for score in scores.get(new, [new])]
    return [x for x in dict.fromkeys([*ends, *compared]) if _is_float(x) and x not in chosen]


def compared_in_annotated(annotated: Function) -> list[Node]:
    """The same tensors in an annotated graph, as they are before any rounding of their own."""
    function, plain = fake_quant.strip(annotated)
    # A corrected layer comes after the bare one, and so takes its place.
    nodes = {under: node for node, under in plain.items() if node.op is not simulated_quantize}
    return [nodes[tensor] for tensor in compared_tensors(function)]


def behind_outputs(function: Function, compared: list[Node]) -> dict[str, list[int]]:
    """For each output's name, the indices of the tensors that stand for it."""
    if DISTRIBUTION in function.output_names:
        return {LOGITS: [0]}
    found = {}
    for name, output in zip(function.output_names, function.outputs, strict=True):
        news = _new_parts(output, function)
        sources = set(news if set(news) <= set(compared) else walk(news))
        found[name] = [index for index, tensor in enumerate(compared) if tensor in sources]
    return found


def compared_labels(function: Function, compared: list[Node]) -> list[str]:
    """For messages. A tensor that the source model does not name goes by its output's name."""
    owners = {i: name for name, found in behind_outputs(function, compared).items() for i in found}
    return [
        owners.get(index, x.label) if "~" in x.label else x.label
        for index, x in enumerate(compared)
    ]


def _new_parts(output: Node, function: Function) -> list[Node]:
    """Of a cache, what this call appends. The rest is exact, and would hide any noise."""
    if output.op is not ops.concatenate:
        return [output]
    axis = output.attrs["axis"]
    caches = {x for x in output.inputs if isinstance(x.shape[axis], Symbolic)} & {*function.params}
    return [x for x in output.inputs if caches and x not in caches] or [output]


def _is_float(node: Node) -> bool:
    return isinstance(node.type, TensorType) and node.dtype.startswith("float")


def _has_layer(body: Function) -> bool:
    return any(is_layer(node) for node, _ in nested_nodes(body))
