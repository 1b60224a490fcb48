"""What a trace assumed about its dynamic sizes, as conditions that the built model checks."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch

from relayq.frontend.pytorch import internals
from relayq.frontend.pytorch.branches import binding_guards
from relayq.frontend.pytorch.guard_text import read_guard
from relayq.frontend.pytorch.predicates import relations
from relayq.frontend.pytorch.sizes import Axes, traced_inputs
from relayq.ir import Condition, Dim, Node

# SymPy's statement, and why it must hold.
_Statement = tuple[Any, str]
_BOUNDED = "is outside the bounds that it was exported with"
_TRACED = "is not one that the trace holds for"


def find_conditions(
    program: Any,
    inputs: Sequence[Node],
    axes: Sequence[Axes],
    guard_texts: Sequence[str] = (),
    idle: Collection[Any] = (),
) -> list[Condition]:
    """`inputs` are the imported function's, in the order of the program's tensors.

    `idle` are guards that are known to change nothing.
    """
    tensors = list(traced_inputs(program).values())
    # Each dynamic axis gets a symbol of its own, in terms of which the trace's are found.
    symbols: dict[Any, Dim] = {}
    places: dict[str | None, str] = {}
    traced, own = {}, {}
    for position, (tensor, node) in enumerate(zip(tensors, inputs, strict=True)):
        for axis, size in enumerate(node.shape):
            own[position, axis] = sympy.Integer(size) if isinstance(size, int) else sympy.Dummy()
            if not isinstance(size, int):
                symbols[own[position, axis]] = size
                traced[own[position, axis]] = internals.expression(tensor.shape[axis])
                places.setdefault(size.name, f"axis {axis} of the input {node.label!r}")
    if not symbols:
        return []
    read = [read_guard(text, _arguments(program)) for text in guard_texts]
    solved, derived = _solve(traced)
    statements = [
        *_declared(axes, own),
        *derived,
        *_ranges(program, traced, read),
        *_guards(program, idle),
        *_assertions(program),
        *((guard, _TRACED) for guard in read),
    ]
    conditions: dict[tuple[Dim, str, Dim], Condition] = {}
    for statement, why in statements:
        statement = statement.xreplace(solved)
        # What is left is a size that depends on data; the module's `torch._check` vouches for it.
        if statement.free_symbols <= symbols.keys():
            for relation in relations(statement, symbols):
                names = Condition(*relation, why).symbols
                where = " or ".join(place for name, place in places.items() if name in names)
                conditions.setdefault(relation, Condition(*relation, f"the size of {where} {why}"))
    # The first to fail is the one that is reported, so the plainest go first.
    return sorted(conditions.values(), key=lambda condition: len(str(condition.size)))


def _solve(sizes: Mapping[Any, Any]) -> tuple[dict[Any, Any], list[_Statement]]:
    """The symbols of sizes such as `d` and `2*d + 1`, and what makes those sizes agree."""
    solved: dict[Any, Any] = {}
    statements = []
    for axis, size in sorted(sizes.items(), key=lambda entry: sympy.count_ops(entry[1])):
        unknown = size.free_symbols - solved.keys()
        line = size.as_poly(*unknown) if len(unknown) == 1 else None
        if line is None or line.degree() != 1:
            statements.append((sympy.Eq(axis, size.xreplace(solved)), _BOUNDED))
            continue
        factor, offset = (term.xreplace(solved) for term in line.all_coeffs())
        solved[unknown.pop()] = (axis - offset) / factor
        if factor != 1:
            remainder = sympy.Mod(axis - offset, factor, evaluate=False)
            statements.append((sympy.Eq(remainder, 0, evaluate=False), _BOUNDED))
    return solved, statements


def _declared(axes: Sequence[Axes], own: Mapping[tuple[int, int], Any]) -> Iterator[_Statement]:
    """What the caller's `dynamic_shapes` says."""
    sizes = {}
    for position, entry in enumerate(axes):
        for index, axis in entry.items():
            size = own[position, index]
            if axis.hint.min:
                yield size >= axis.hint.min, _BOUNDED
            if axis.hint.max is not None:
                yield size <= axis.hint.max, _BOUNDED
            if axis.formula is not None:
                sizes[size] = axis.formula
    yield from _solve(sizes)[1]


def _ranges(program: Any, traced: Mapping[Any, Any], read: Sequence[Any]) -> Iterator[_Statement]:
    """PyTorch gives a size with no stated least value a least value of 2, and does not check it.

    So that bound counts only beside a greatest value that no guard explains.
    """
    guards = *read, *(guard for guard, _ in binding_guards(program))
    guarded = set().union(*(guard.free_symbols for guard in guards))
    for axis, size in traced.items():
        if (bounds := program.range_constraints.get(size)) is None:
            continue
        if bounds.upper.is_Integer:
            yield axis <= bounds.upper, _BOUNDED
        stated = bounds.upper.is_Integer and guarded.isdisjoint(size.free_symbols)
        if bounds.lower.is_Integer and (bounds.lower != 2 or stated):
            yield axis >= bounds.lower, _BOUNDED


def _guards(program: Any, idle: Collection[Any]) -> Iterator[_Statement]:
    for statement, frame in binding_guards(program):
        if statement not in idle:
            yield statement, f"{_TRACED}, at {Path(frame.filename).name}:{frame.lineno}"


def _assertions(program: Any) -> Iterator[_Statement]:
    """Guards that an exported program has in its graph."""
    target = internals.operator_named("aten::_assert_scalar")
    for node in program.graph.find_nodes(op="call_function", target=target):
        if isinstance(node.args[0], torch.fx.Node):
            yield sympy.sympify(internals.expression(node.args[0].meta["val"])), _TRACED


def _arguments(program: Any) -> dict[str, Any]:
    """The program's inputs as its guards name them, in nested lists and dicts."""
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    specs = program.graph_signature.input_specs
    flat = [values.get(spec.arg.name) for spec in specs if spec.kind.name == "USER_INPUT"]
    args, kwargs = internals.plain_tree(flat, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    arguments = {"flat_args": flat, "args": args, "kwargs": kwargs}
    for name, value in zip(names, args, strict=False):
        arguments[name] = value
        # Those that `*more` collects are called more_0, more_1 and so on.
        if (stem := re.sub(r"_\d+$", "", name)) not in (*names, "args"):
            arguments.setdefault(stem, []).append(value)
    return {**arguments, **kwargs}
