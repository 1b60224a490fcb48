"""From an exported program to a module, by way of PyTorch's ONNX exporter in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass

from relayq.errors import Error
from relayq.frontend.onnx import import_model
from relayq.frontend.pytorch import internals, operators, sizes
from relayq.frontend.pytorch.arguments import named_results
from relayq.frontend.pytorch.names import module_path, name_tensors
from relayq.frontend.pytorch.tracing import explained
from relayq.frontend.pytorch.translations import KEPT_AXIS, OPSET
from relayq.frontend.unsupported import refuse_operators
from relayq.ir import Array, Function, IRModule, Node
from relayq.ir.types import FLOATS

Imported: TypeAlias = tuple[IRModule, dict[str, Array]]


def convert(
    program: Any,
    input_names: Sequence[str] | None = None,
    axes: Sequence[sizes.Axes] = (),
    root: str = "",
) -> Imported:
    """`root` is the path, in the traced module, of the one whose names the user knows."""
    _require_inference(program, root)
    output_names = _output_names(program)
    _require_real_ends(program)
    decomposed, model = _to_onnx(program, root)

    input_names = input_names or list(sizes.traced_inputs(program))
    if len(input_names) != len(model.graph.inputs):
        raise Error("the program has an input that is a dynamic number: export it as a tensor")
    shapes = sizes.input_shapes(decomposed, input_names, axes)
    for value, shape in zip(model.graph.inputs, shapes, strict=True):
        value.shape = onnx_ir.Shape(shape)
    traced = _traced_results(decomposed, model.graph, root)
    kept = [v for node in model.graph for v in node.outputs if KEPT_AXIS in v.meta]
    name_tensors(model.graph, input_names, root)

    weights = _taken_weights(model.graph)
    mod, params = import_model(onnx_ir.to_proto(model), weights=weights)
    # Outputs are named last: the tensor `logits` is also the layer `fc`, and may come twice.
    tensors = dict(zip(mod.main.output_names, mod.main.outputs, strict=True))
    named = {node.name: node for node in mod.main.nodes} | tensors
    has_codes = any(node.op_type == "QuantizeLinear" for node in model.graph)
    for value, (tensor, source) in traced.items():
        if value.name in named:
            _require_traced_type(named[value.name], tensor, source, has_codes)
    outputs = [tensors[value.name] for value in model.graph.outputs]
    reasons = {value.name: _squeeze_reason(value, root) for value in kept}
    conditions = [replace(c, reason=reasons.get(c.layer, c.reason)) for c in mod.main.conditions]
    main = Function(mod.main.params, outputs, output_names, conditions)
    return mod.with_main(main), params


def _to_onnx(program: Any, root: str) -> tuple[Any, Any]:
    """The decomposed program, and its model.

    Not optimized: that would fold batch norms and rename weights, and our passes follow.
    """
    with explained("PyTorch cannot translate the traced module"):
        program = operators.decompose(program)
        internals.prepare(program)
        _require_stateless(program, root)
        _require_known_operators(program, root)
        return program, InlinePass()(internals.to_onnx(program, operators.registry(), OPSET)).model


def _taken_weights(graph: Any) -> dict[str, Array]:
    """Left in the graph, they would be copied twice, and a protobuf holds at most 2 GB."""
    stored = graph.initializers
    names = [name for name, value in stored.items() if value.dtype == onnx_ir.DataType.FLOAT]
    return {name: stored.pop(name).const_value.numpy() for name in names}


def _squeeze_reason(kept: Any, root: str) -> str:
    return (
        f"squeeze {_where(kept.producer().meta['node'], root)} would drop the dynamic axis "
        f"{kept.meta[KEPT_AXIS]}, and a built model's ranks are fixed: squeeze only the axes that "
        "are always 1, or import the module with that size fixed"
    )


def _output_names(program: Any) -> list[str]:
    specs = program.graph_signature.output_specs
    results = [spec.arg for spec in specs if spec.kind.name == "USER_OUTPUT"]
    # Numbers stand in for the results, which are dataclasses and would be looked into.
    nested = internals.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    constant = torch.export.graph_signature.ConstantArgument
    names = [name for name, i in named_results(nested) if not isinstance(results[i], constant)]
    if not names:
        raise Error("the module returns no tensor: return one, or a tuple or dict of them")
    return names


def _operations(program: Any) -> Iterator[Any]:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from filter(_is_operation, part.graph.nodes)


def _is_operation(node: Any) -> bool:
    return internals.is_operator(node.target)


def _where(node: Any, root: str) -> str:
    scopes = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = module_path(scopes[-1], root) if scopes else ""
    return f"in {path!r}" if path else "in the module's forward"


def _require_inference(program: Any, root: str) -> None:
    for node in _operations(program):
        given = operators.arguments(node.target, node.args, node.kwargs)
        drops = given.get("train") and (given.get("p") or given.get("dropout"))
        if drops or given.get("dropout_p"):
            raise Error(
                f"{node.target} {_where(node, root)} drops values at random, as in training: "
                "export the module after .eval(), and give F.dropout training=self.training"
            )


def _require_stateless(program: Any, root: str) -> None:
    """The exporter would drop the update, and every call would be the first."""
    if any("fused_moving_avg_obs" in str(node.target) for node in _operations(program)):
        raise Error(
            "the program still observes its activations for quantization-aware training: pass "
            "from_pytorch the nn.Module itself"
        )
    for buffer in program.graph_signature.buffers_to_mutate.values():
        if buffer.endswith("num_batches_tracked"):  # only training reads a batch norm's count
            continue
        raise Error(
            f"each call changes the buffer {module_path(buffer, root)!r}, but a built model keeps "
            "no state: export the module after .eval(), or make the state an input and an output"
        )


def _require_known_operators(program: Any, root: str) -> None:
    """List all the operators that have no translation, so that one attempt shows them all."""
    places = defaultdict(list)
    for node in _operations(program):
        values = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        if not internals.has_translation(operators.registry(), node):
            random = torch.Tag.nondeterministic_seeded in node.target.tags
            places[f"{'the random ' * random}{node.target}"].append(_where(node, root))
        elif obstacle := operators.obstacle(node.target, *values):
            places[f"{node.target} {obstacle}"].append(_where(node, root))
    refuse_operators(
        (name for name, uses in places.items() for _ in uses),
        "Write them with other PyTorch operators, or import the part of the module that is without "
        "them",
        places,
    )


def _require_real_ends(program: Any) -> None:
    results = program.graph.output_node().all_input_nodes
    ends = *sizes.traced_inputs(program).values(), *(node.meta.get("val") for node in results)
    if any(torch.is_tensor(value) and value.is_complex() for value in ends):
        raise Error(
            "the module takes or returns complex numbers, and a built model has only real ones: "
            "use torch.view_as_complex and torch.view_as_real inside the module"
        )


def _traced_results(program: Any, graph: Any, root: str) -> dict[Any, tuple[Any, str]]:
    """For each value that is an operator's result: the trace's tensor, and the operator."""
    traced: dict[str, tuple[Any, str]] = {}
    for node in filter(_is_operation, program.graph.nodes):
        result, source = node.meta.get("val"), f"{node.target} {_where(node, root)}"
        several = enumerate(result) if isinstance(result, tuple | list) else ()
        traced |= {f"{node.name}__{index}": (part, source) for index, part in several}
        traced[node.name] = result, source
    values = (value for node in graph for value in node.outputs if value.name in traced)
    return {value: traced[value.name] for value in values if torch.is_tensor(traced[value.name][0])}


def _require_traced_type(node: Node, tensor: Any, source: str, has_codes: bool) -> None:
    """A translation that gives another shape or type than the trace has is a wrong one."""
    shape = [*map(internals.expression, tensor.shape), *[2] * tensor.is_complex()]
    dtype = str(tensor.dtype.to_real()).removeprefix("torch.")
    clashes = (
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(shape, node.shape, strict=False)
    )
    # In a quantized graph, a float tensor's name goes to the integers that stand for it.
    same_kind = node.dtype == dtype or ("float" in dtype and (node.dtype in FLOATS or has_codes))
    if len(shape) != node.rank or any(clashes) or not same_kind:
        raise Error(
            f"{source} is not supported with these arguments: its translation gives "
            f"{node.type}, not {dtype}{shape}. Write it with other PyTorch operators"
        )
