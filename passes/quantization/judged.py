"""The tensors at which a model's accuracy is measured."""

from relayq.ir import Function, Node, TensorType, walk
from relayq.passes.quantization.layers import is_layer
from relayq.passes.quantization.traits import is_elementwise


def judged_tensors(function: Function) -> list[Node]:
    """The tensors by which accuracy is measured: the float outputs.

    Past a final choice such as top-k, two near-ties that swap would look like ruin, so what
    the choice reads is judged in place of what follows from it.
    """
    before_layers = set(walk(filter(is_layer, function.nodes)))
    after_layer: set[Node] = set()
    chosen: set[Node] = set()
    judged = list(function.outputs)
    for node in function.nodes:
        if is_layer(node) or not after_layer.isdisjoint(node.inputs):
            after_layer.add(node)
        results = [node.type] if isinstance(node.type, TensorType) else node.type
        picks = any("int" in result.dtype for result in results) and not is_elementwise(node)
        picks = picks and node not in before_layers and not after_layer.isdisjoint(node.inputs)
        if picks or not chosen.isdisjoint(node.inputs):
            chosen.add(node)
            judged += [operand for operand in node.inputs if operand in after_layer]
    floats = (n for n in judged if isinstance(n.type, TensorType) and n.dtype.startswith("float"))
    return [node for node in dict.fromkeys(floats) if node not in chosen]


def with_judged_outputs(function: Function) -> Function:
    return Function(function.params, judged_tensors(function))
