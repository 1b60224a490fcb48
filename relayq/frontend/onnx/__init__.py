"""The ONNX front end."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto

from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.builder import Builder
from relayq.frontend.narrowing import with_float32_layers
from relayq.frontend.onnx import converters, fallback, functions  # noqa: F401 - fills CONVERTERS
from relayq.frontend.onnx.call import CONVERTERS, Value
from relayq.frontend.onnx.inputs import input_types
from relayq.frontend.onnx.labels import warn_of_indices, with_label_indices
from relayq.frontend.onnx.limits import require_modest_nesting
from relayq.frontend.onnx.loading import all_nodes, dtype_name, load, schedule
from relayq.frontend.onnx.precision import computed_dtype
from relayq.frontend.onnx.scope import Model, Scope, default_opset
from relayq.frontend.onnx.state import ExposedState
from relayq.frontend.unsupported import refuse_operators
from relayq.ir import Array, IRModule, Node, Origin, verify
from relayq.ir.types import FLOATS, require
from relayq.passes.quantization.attributes import SOURCE_SCALES
from relayq.passes.quantization.imported import realize_given_scales
from relayq.passes.quantization.source_units import with_source_scales
from relayq.runtime.state import with_state

_ADVICE = "Export it with standard ONNX operators only"
# By a part of an operator's name.
_SPECIAL_ADVICE = {
    "TreeEnsemble": "Trees have no layers to quantize: run them in the library that trained them",
    ".nchwc.": "ONNX Runtime laid out these weights in blocks for one processor, and the file does "
    "not say which: use the original, or save it at the level ORT_ENABLE_EXTENDED",
}


def import_model(
    proto: object,
    shape: Mapping[str, Any] | None = None,
    *,
    expose_state: bool = False,
    constants: Mapping[str, Array] | None = None,
    weights: Mapping[str, Array] | None = None,
) -> tuple[IRModule, dict[str, Array]]:
    """`from_onnx`. The inputs named in `constants` take those values and are inputs no more.

    A caller that passes `constants`, even empty, is asked for more of them by `NeedsValues`.
    `weights` are initializers that the graph is without.
    """
    (source, labels), builder = with_label_indices(load(proto)), Builder()
    graph = source.model.graph
    local = {functions.key(function): function for function in source.model.functions}
    state = ExposedState() if expose_state else None
    model = Model(source, builder, local, state)
    scope = Scope(model, default_opset(source.model.opset_import, 1))
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {tensor.values.name for tensor in graph.sparse_initializer}
    for name, value in (weights or {}).items():
        scope.constant(name, value, weight=True)
        stored.add(name)
    given = stored | {value.name for value in graph.input}
    needed = schedule(graph.node, (output.name for output in graph.output), given)
    _require_known_operators(scope, needed)
    require_modest_nesting(needed, local)

    for name, value in (constants or {}).items():
        scope.constant(name, value)
        stored.add(name)
    free = [value for value in graph.input if value.name not in stored]
    inputs = [builder.variable(*entry) for entry in input_types(free, shape, builder).items()]
    if constants is not None:
        model.bindable.update(inputs)
    for node in inputs:
        inside = compose.cast(node, computed_dtype(node.dtype))
        scope.values[node.label] = builder.accept([inside], (), Origin(node.label, "Cast"))[0]
        scope.declared[node.label] = node.dtype

    results = zip(graph.output, scope.run_graph(graph), strict=True)
    outputs = {info.name: _as_declared(info, value, scope) for info, value in results}
    if state is not None:
        inputs += state.inputs
        present = set(outputs.values())
        outputs |= {name: node for name, node in state.outputs.items() if node not in present}
    function, params = builder.finish(inputs, list(outputs.values()), outputs)
    # In a model whose ends are of other types, float64 is deliberate.
    if any(node.dtype == "float64" for node in (*inputs, *function.outputs)):
        function = with_float32_layers(function, params)
    mod, params = realize_given_scales(verify(IRModule.from_expr(function)), params)
    mod = with_state(mod, state.pairs(outputs) if state else None)
    warn_of_indices(labels)
    return with_source_scales(mod, _source_scales(source.model)), params


def _source_scales(model: onnx.ModelProto) -> list[tuple[str, Array, Array | float]]:
    """What our exporter notes of equalized layers. It changes what is shown, and no result."""
    key = f"relayq.{SOURCE_SCALES}"
    text = next((entry.value for entry in model.metadata_props if entry.key == key), "{}")
    try:
        return [
            (name, np.array(w, np.float32), x if isinstance(x, float) else np.array(x, np.float32))
            for name, (w, x) in json.loads(text).items()
        ]
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as problem:
        raise Error(f"the model's metadata {key!r} is damaged: {problem}") from None


def _as_declared(info: ValueInfoProto, value: Value, scope: Scope) -> Node:
    if not isinstance(value, Node):
        raise Error(f"output {info.name!r} is a sequence; only tensors can be outputs")
    element_type = info.type.tensor_type.elem_type
    inferred = scope.declared.get(info.name, value.dtype)
    declared = dtype_name(element_type) if element_type else inferred
    if declared == value.dtype or declared not in FLOATS or value.dtype not in FLOATS:
        return value
    return compose.cast(value, declared).replace(origin=Origin(info.name, "Cast"))


def _require_known_operators(scope: Scope, needed: list[NodeProto]) -> None:
    """List all the operators that nothing can run, so that one attempt shows them all."""
    newest = onnx.defs.onnx_opset_version()
    hint = "upgrade the onnx package, or export with an older opset"
    require(scope.opset <= newest, f"the model has opset {scope.opset}, beyond {newest}: {hint}")
    uncalled, pending = dict(scope.model.functions), [(needed, scope.opset)]
    unknown = []
    for nodes, opset in pending:
        for node in all_nodes(nodes):
            if function := uncalled.pop(functions.key(node), None):
                pending.append((list(function.node), default_opset(function.opset_import, opset)))
            elif functions.key(node) not in scope.model.functions:
                name = functions.qualified_name(node)
                if name not in CONVERTERS and not fallback.can_run(name, opset):
                    unknown.append(name)
    special = (text for part, text in _SPECIAL_ADVICE.items() if part in " ".join(unknown))
    refuse_operators(unknown, next(special, _ADVICE))
