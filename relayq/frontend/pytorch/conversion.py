"""From an exported program to a module, by way of PyTorch's ONNX exporter in memory."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass
from torch.onnx._internal.exporter import _dispatching, _fx_passes, _registration
from torch.utils import _pytree as pytree

from relayq.errors import Error
from relayq.frontend.onnx import import_model
from relayq.frontend.pytorch import sizes
from relayq.frontend.pytorch.arguments import named_results
from relayq.frontend.pytorch.names import module_path, name_tensors
from relayq.frontend.pytorch.tracing import explained
from relayq.frontend.pytorch.translations import OPSET, TRANSLATIONS
from relayq.ir import Array, Function, IRModule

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
    exported = _to_onnx(program, root)
    _require_stateless(exported.exported_program, root)
    model = InlinePass()(exported.model).model

    input_names = input_names or list(sizes.traced_inputs(program))
    if len(input_names) != len(model.graph.inputs):
        raise Error("the program has an input that is a dynamic number: export it as a tensor")
    shapes = sizes.input_shapes(exported.exported_program, input_names, axes)
    for value, shape in zip(model.graph.inputs, shapes, strict=True):
        value.shape = onnx_ir.Shape(shape)
    name_tensors(model.graph, input_names, root)

    mod, params = import_model(onnx_ir.to_proto(model))
    # Outputs are named last: the tensor `logits` is also the layer `fc`, and may come twice.
    tensors = dict(zip(mod.main.output_names, mod.main.outputs, strict=True))
    outputs = [tensors[value.name] for value in model.graph.outputs]
    main = Function(mod.main.params, outputs, output_names, mod.main.conditions)
    return mod.with_main(main), params


def _to_onnx(program: Any, root: str) -> Any:
    """Not optimized: that would fold batch norms and rename weights, and our passes follow."""
    with explained("PyTorch cannot translate the traced module"):
        try:
            return torch.onnx.export(
                program,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError:
            _require_known_operators(program, root)
            raise


def _output_names(program: Any) -> list[str]:
    specs = program.graph_signature.output_specs
    results = [spec.arg for spec in specs if spec.kind.name == "USER_OUTPUT"]
    # Numbers stand in for the results, which are dataclasses and would be looked into.
    nested = pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    constant = torch.export.graph_signature.ConstantArgument
    names = [name for name, i in named_results(nested) if not isinstance(results[i], constant)]
    if not names:
        raise Error("the module returns no tensor: return one, or a tuple or dict of them")
    return names


def _operations(program: Any) -> Iterator[Any]:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from (node for node in part.graph.nodes if hasattr(node.target, "_schema"))


def _where(node: Any, root: str) -> str:
    scopes = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = module_path(scopes[-1], root) if scopes else ""
    return f"in {path!r}" if path else "in the module's forward"


def _require_inference(program: Any, root: str) -> None:
    for node in _operations(program):
        names = (argument.name for argument in node.target._schema.arguments)
        given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        drops = given.get("train") and (given.get("p") or given.get("dropout"))
        if drops or given.get("dropout_p"):
            raise Error(
                f"{node.target} {_where(node, root)} drops values at random, as in training: "
                "export the module after .eval(), and give F.dropout training=self.training"
            )


def _require_stateless(program: Any, root: str) -> None:
    """The exporter would drop the update, and every call would be the first."""
    for buffer in program.graph_signature.buffers_to_mutate.values():
        raise Error(
            f"each call changes the buffer {module_path(buffer, root)!r}, but a built model keeps "
            "no state: export the module after .eval(), or make the state an input and an output"
        )


def _require_known_operators(program: Any, root: str) -> None:
    """List all the operators that have no translation, so that one attempt shows them all."""
    registry = _registration.ONNXRegistry.from_torchlib()
    for op, translation in TRANSLATIONS.items():
        registry.register_op(op, translation)
    decomposed = _fx_passes.decompose_with_registry(program, registry)
    _fx_passes.remove_assertion_nodes(decomposed.graph_module)
    unknown = dict.fromkeys(
        f"{node.target} {_where(node, root)}"
        for node in _operations(decomposed)
        if _dispatching.dispatch(node, registry)[0] is None
    )
    if unknown:
        raise Error(
            f"the module has unsupported operators: {', '.join(unknown)}. Write them with other "
            "PyTorch operators, or import the part of the module that is without them"
        )
