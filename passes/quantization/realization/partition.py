"""Relay's `partition_conversions`: the integer core, apart from the conversions around it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, Role, TensorType, substitute, variable, walk
from relayq.ops import qnn
from relayq.passes.quantization.realization.integer_steps import with_integer_steps


def partition_conversions(mod: IRModule, fully_integral: bool) -> IRModule:
    """Add the three functions that, chained, compute what `main` does."""
    if fully_integral and any(x.op is qnn.quantize and x.dtype == "int16" for x in mod.main.nodes):
        mod = mod.with_main(with_integer_steps(mod.main))
    main = mod.main
    params = set(main.params)
    quantized = [n for n in main.nodes if n.op is qnn.quantize and n.inputs[0] in params]
    suffix = _suffix(main)
    results = [x for node in main.nodes if node in suffix for x in node.inputs]
    results = _distinct(x for x in (*results, *main.outputs) if x not in suffix and not x.is_const)
    entries = _distinct([*quantized, *(n for n in walk(results, set(quantized)) if n in params)])
    entries.sort(key=lambda node: main.params.index(node if node in params else node.inputs[0]))

    entry_names, result_names = _names(entries, "input"), _names(results, "output")
    core = _between(entries, entry_names, results, result_names).with_conditions(main.conditions)
    if fully_integral:
        _require_integer(core)
    parts = {
        "quantize_inputs": Function(main.params, entries, entry_names),
        "quantized_main": core,
        "dequantize_outputs": _between(results, result_names, main.outputs, main.output_names),
    }
    return IRModule({**mod.functions, **parts}, mod.attrs)


def _suffix(function: Function) -> set[Node]:
    """The last dequantizes, and the sums, clamps and moves that only they feed."""
    roles = (Role.SUM, Role.CLAMP, Role.SAME_SCALE, Role.JOIN)
    converted: set[Node] = set()
    for node in function.nodes:
        follows = node.op.quantization in roles and not converted.isdisjoint(node.inputs)
        if node.op is qnn.dequantize or follows:
            converted.add(node)
    suffix: set[Node] = set()
    for node in reversed(function.nodes):
        if node in converted and suffix.issuperset(function.readers[node]):
            suffix.add(node)
    return suffix


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))


def _names(nodes: Sequence[Node], stem: str) -> list[str]:
    names = [node.name or f"{stem}{index}" for index, node in enumerate(nodes)]
    return names if len(set(names)) == len(names) else [f"{stem}{i}" for i in range(len(names))]


def _between(
    inputs: Sequence[Node],
    names: Sequence[str],
    outputs: Sequence[Node],
    output_names: Sequence[str],
) -> Function:
    params = {node: variable(name, node.tensor) for node, name in zip(inputs, names, strict=True)}
    return Function(params.values(), substitute(outputs, params), output_names)


def _require_integer(core: Function) -> None:
    floats = [n for n in core.nodes if isinstance(n.type, TensorType) and "float" in n.dtype]
    computed = [node for node in floats if node.inputs and node.op is not qnn.dequantize]
    if floats:
        node = (computed or floats)[0]
        raise Error(
            f"partition_conversions='fully_integral', but {node.op.name} at {node.label!r} is "
            f"{node.dtype}: skip nothing and cut float operators off, or use 'enabled'"
        )
