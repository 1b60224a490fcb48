"""Classifiers whose labels are strings. A module has only numbers, so it gives their indices."""

from dataclasses import replace

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from relayq.errors import Error, listed, warn
from relayq.frontend.onnx.loading import Source, reads, schedule

Labels = tuple[bytes, ...]

_CLASSIFIERS = ("LinearClassifier", "SVMClassifier")
# These pass on elements of their first input, or of all, and never look at them.
_MOVES = (
    "ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice",
    "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip


def with_label_indices(source: Source) -> tuple[Source, dict[str, Labels]]:
    """The model with indices for its labels, and the labels of each output that this changes."""
    if not any(map(_is_text, source.model.graph.output)):
        return source, {}
    model = ModelProto()
    model.CopyFrom(source.model)
    graph = model.graph
    labels = _numbered_tables(graph)
    given = {value.name for value in (*graph.input, *graph.initializer)}
    given |= {tensor.values.name for tensor in graph.sparse_initializer}
    for node in schedule(graph.node, (output.name for output in graph.output), given):
        if found := _passed_on(node, labels) or _numbered_classes(node):
            labels[node.output[0]] = found
    changed = [output for output in graph.output if output.name in labels]
    for output in changed:
        output.type.tensor_type.elem_type = TensorProto.INT64
    return replace(source, model=model), {output.name: labels[output.name] for output in changed}


def warn_of_indices(outputs: dict[str, Labels]) -> None:
    for name, labels in outputs.items():
        shown = listed((label.decode(errors="replace") for label in labels), most=20)
        message = f"the output {name!r} gives indices, in place of the model's strings: {shown}"
        warn(message, UserWarning)


def _is_text(value: ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.STRING)


def _numbered_tables(graph: GraphProto) -> dict[str, Labels]:
    labels = {}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.STRING and tensor.dims == [len(tensor.string_data)]:
            labels[tensor.name] = tuple(tensor.string_data)
            indices = np.arange(tensor.dims[0], dtype=np.int64)
            tensor.CopyFrom(numpy_helper.from_array(indices, tensor.name))
    return labels


def _numbered_classes(node: NodeProto) -> Labels:
    for attr in node.attribute if node.op_type in _CLASSIFIERS else ():
        if attr.name == "classlabels_strings" and (labels := tuple(attr.strings)):
            attr.CopyFrom(helper.make_attribute("classlabels_ints", range(len(labels))))
            return labels
    return ()


def _passed_on(node: NodeProto, labels: dict[str, Labels]) -> Labels:
    """The labels among a node's inputs, whose indices it must treat as it would the strings."""
    if not reads(node) & labels.keys():
        return ()
    if node.op_type == "Cast" and any(attr.i == TensorProto.STRING for attr in node.attribute):
        node.op_type = "Identity"
        del node.attribute[:]
    moved = {labels.get(name, ()) for name in node.input[: None if node.op_type == "Concat" else 1]}
    if node.op_type not in _MOVES or len(moved) != 1:
        raise Error(
            f"the {node.op_type} node {node.name or node.output[0]!r} computes with strings, "
            "which are not supported; train the model on labels that are integers"
        )
    return moved.pop()
