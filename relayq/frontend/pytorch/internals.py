"""Every use of the private parts of PyTorch and of its ONNX exporter.

They may change in any release, so `pyproject.toml` caps the versions. Before a cap is raised,
read this file against the new release, and run the whole sweep of `tests/support/opinfo.py`.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from typing import Any
from unittest import mock

import torch
from onnxscript import version_converter
from torch._decomp import global_decomposition_table
from torch._dynamo import OptimizedModule
from torch._export.serde import schema, serialize
from torch.fx.experimental import _config as symbolic_shapes
from torch.onnx._internal.exporter import _core, _decomp, _dispatching, _fx_passes, _registration
from torch.utils import _pytree as pytree

tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten
tree_map, tree_map_only = pytree.tree_map, pytree.tree_map_only
tree_is_leaf, tree_leaves_with_path = pytree.tree_is_leaf, pytree.tree_leaves_with_path
check = torch._check

# Modules and operators


def unwrapped(module: Any) -> Any:
    """These wrappers add a level to every name, and nothing to the meaning."""
    while isinstance(module, torch.nn.DataParallel | OptimizedModule):
        module = module._orig_mod if isinstance(module, OptimizedModule) else module.module
    return module


def operator_named(name: str) -> Any:
    """`aten::add.Tensor`, as PyTorch prints it; None if its package has not been imported."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    overloads = getattr(getattr(torch.ops, namespace), packet, None)
    return getattr(overloads, overload or "default", None)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def parameters(op: Any) -> Sequence[Any]:
    """Each has a `name`, a `default_value` and `kwarg_only`."""
    return list(op._schema.arguments)


def only_computes(op: Any) -> bool:
    """Beside those of tensors, ATen has operators that print, and that read or write files."""
    in_dispatcher = is_operator(op) and torch._C._dispatch_has_kernel(op.name())
    return in_dispatcher and op.name().split(".")[0] not in ("aten::from_file", "aten::_print")


def plain_tree(leaves: Sequence[Any], spec: Any) -> Any:
    """The leaves in their nesting, with a list for each tuple, and a dict for each record."""

    def plain(tree: Any) -> Any:
        if tree_is_leaf(tree) or tree is None:
            return None if tree is None else leaves[tree]
        kind = pytree.SUPPORTED_NODES[pytree._get_node_type(tree)]
        keyed = kind.flatten_with_keys_fn(tree)[0]
        children = {dataclasses.astuple(key)[0]: plain(child) for key, child in keyed}
        return list(children.values()) if type(tree) in (tuple, list) else children

    return plain(tree_unflatten(range(len(leaves)), spec))


# Tracing


@contextmanager
def one_is_a_size() -> Iterator[None]:
    """Otherwise a size of 1 in the example is fixed, and any other is taken not to be 1."""
    with symbolic_shapes.patch(backed_size_oblivious=True):
        yield


@contextmanager
def shapes_from(function: Callable[..., Any], operators: Sequence[Any]) -> Iterator[None]:
    """Find these operators' shapes with a function, in place of their decompositions."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    with ExitStack() as stack:
        for op in operators:
            decompositions = global_decomposition_table["post_autograd"]
            stack.enter_context(mock.patch.dict(decompositions, {op: function}))
            if op.has_kernel_for_dispatch_key(composite):
                stack.enter_context(mock.patch.dict(op.py_kernels, {composite: function}))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield


def expression(size: Any) -> Any:
    """A number, or SymPy's expression, after all that tracing has learnt of the size."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def guards(size: Any) -> list[tuple[Any, FrameSummary]]:
    """What the trace that made a symbolic size found true of its sizes, and where it asked."""
    environment = size.node.shape_env
    return [(environment.replace(g.expr), g.sloc.framework_loc) for g in environment.guards]


@contextmanager
def answering(answer: Callable[[Any], bool | None]) -> Iterator[None]:
    """Give comparisons of sizes these results, with no guard. None leaves one to PyTorch."""

    def replacement(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def ask(a: Any, b: Any) -> Any:
            question = compare(a, b)
            given = answer(question.node.expr) if isinstance(question, torch.SymBool) else None
            return question if given is None else given

        return ask

    names = (f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge"))
    comparisons: dict[str, Any] = {name: replacement(getattr(torch.SymInt, name)) for name in names}
    with mock.patch.multiple(torch.SymInt, **comparisons):
        yield


def mend_derived_sizes(size: Any) -> None:
    """A program from a file takes a size such as `2*d` for a symbol, and has no example of `d`."""
    environment = size.node.shape_env
    for derived in [key for key in environment.var_to_range if not key.is_Symbol]:
        del environment.var_to_range[derived]
    examples = environment.backed_var_to_val
    for derived, example in list(examples.items()):
        unknown = derived.free_symbols - examples.keys()
        if len(unknown) == 1 and (line := derived.as_poly(*unknown)) and line.degree() == 1:
            factor, offset = line.all_coeffs()
            if factor.is_Integer and offset.is_Integer:
                environment.add_backed_var_to_val(unknown.pop(), int((example - offset) / factor))


def guard_texts(program: Any) -> list[str]:
    """The guards that an exported program keeps, as Python."""
    return list(program._guards_code)


def derivation(dim: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`d` and the function that doubles, for the `Dim` that is written `2 * d`."""
    return getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)


# The exporter


def new_registry(opset: int) -> Any:
    return _registration.ONNXRegistry.from_torchlib(opset_version=opset)


def keep_translations(registry: Any, wanted: Callable[[Any, bool], bool]) -> None:
    """Those for which `wanted(operator, takes_complex_numbers)`."""
    for name, translations in list(registry.functions.items()):
        translations[:] = [t for t in translations if wanted(t.fx_target, t.is_complex)]
        if not translations:
            del registry.functions[name]


def translation(registry: Any, op: Any) -> Callable[..., Any] | None:
    """The Python function that translates an operator on real numbers."""
    found = (t.onnx_function for t in registry.get_decomps(op) if not t.is_complex)
    function = next(found, None)
    return getattr(function, "func", None) or getattr(function, "function", function)


def translated_operators(registry: Any) -> list[Any]:
    return list(filter(is_operator, _decomp.get_onnx_implemented_overloads(registry)))


def has_translation(registry: Any, node: Any) -> bool:
    return _dispatching.dispatch(node, registry)[0] is not None or _core._is_onnx_op(node.target)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's definitions of its operators in terms of simpler ones."""
    return dict(_decomp.create_onnx_friendly_decomposition_table(set()))


def prepare(program: Any) -> None:
    """Spell out the promotions of types, and drop the assertions."""
    _fx_passes.insert_type_promotion_nodes(program.graph_module)
    _fx_passes.remove_assertion_nodes(program.graph_module)


def to_onnx(program: Any, registry: Any, opset: int) -> Any:
    model = _core._exported_program_to_onnx_program(program, registry=registry).model
    version_converter.convert_version(model, opset, fallback=True)
    return model


# Files


def deserialize(
    program: Mapping[str, Any], weights: Mapping[str, Any], constants: Mapping[str, Any]
) -> Any:
    """The program that an archive's JSON describes. Parts of that text are run as Python."""
    fields = serialize._bytes_to_dataclass(schema.ExportedProgram, json.dumps(program).encode())
    return serialize.ExportedProgramDeserializer().deserialize(fields, weights, constants)


def serialized_dtype(code: int) -> Any:
    return serialize.deserialize_scalar_type(code)
