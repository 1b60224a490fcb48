"""Which sizes are dynamic, and what they are called."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import Dim

from relayq.errors import Error, suggest
from relayq.frontend.pytorch import internals
from relayq.frontend.pytorch.arguments import Arguments

BATCH = "batch"


class Axis(NamedTuple):
    hint: Any  # what `torch.export` is told
    name: str | None
    formula: Any = None  # SymPy's, such as `2*d`, in the names of the caller's `Dim`s


Axes = Mapping[int, Axis]


def batch_axes(tensors: Sequence[Any]) -> list[Axes]:
    """The first axis of the first input, and of every other input where it has that size."""
    batch = next((tensor.shape[:1] for tensor in tensors if tensor.ndim), None)
    return [{0: Axis(Dim.AUTO, BATCH)} if t.shape[:1] == batch else {} for t in tensors]


def ragged_axes(module: Any, arguments: Arguments) -> list[Axes] | None:
    """Bags come as indices and offsets, whose lengths differ in each call. None without them."""
    vectors = [t for t in arguments.tensors if t.ndim == 1 and not t.is_floating_point()]
    if len(vectors) < 2 or not any(isinstance(m, torch.nn.EmbeddingBag) for m in module.modules()):
        return None
    named = zip(arguments.names, arguments.tensors, strict=True)
    return [{0: Axis(Dim.AUTO, f"{name}_0")} if t.ndim else {} for name, t in named]


def requested(arguments: Arguments, dynamic_shapes: Any) -> list[Axes]:
    """Each input's dynamic axes, from a `dynamic_shapes` that mirrors the example's nesting."""
    known = list(arguments.by_name)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(known):
        dynamic_shapes = dict(zip(known, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping):
        raise Error(
            f"dynamic_shapes has an entry for each of the arguments {known}, by name or in "
            f"order, such as {{{known[0]!r}: {{0: 'batch'}}}}; it is {dynamic_shapes!r}"
        )
    for name in dynamic_shapes:
        if name not in known and name not in arguments.names:
            hint = suggest(name, known)
            raise Error(f"dynamic_shapes names {name!r}, but the example has {known}{hint}")
    found = []
    for name, path, tensor in zip(arguments.names, arguments.paths, arguments.tensors, strict=True):
        try:
            nested = name not in dynamic_shapes or name == path[0]
            entry = _follow(dynamic_shapes, path) if nested else dynamic_shapes[name]
            found.append(_axes(entry, tensor.ndim))
        except (TypeError, IndexError) as problem:
            where = f"input {name!r}, of shape {tuple(tensor.shape)}"
            raise Error(f"dynamic_shapes does not fit {where}: {problem}") from None
    for (a, a_axis), (b, b_axis) in with_one_name(found):
        if arguments.tensors[a].shape[a_axis] != arguments.tensors[b].shape[b_axis]:
            raise Error(
                f"axis {a_axis} of {arguments.names[a]!r} and axis {b_axis} of "
                f"{arguments.names[b]!r} are both {found[a][a_axis].name!r}, but differ in size"
            )
    return found


def _follow(entry: Any, path: Sequence[str | int]) -> Any:
    for key in path:
        if isinstance(entry, Mapping):
            entry = entry.get(key)
        elif entry is not None:
            entry = entry[key] if isinstance(key, int) else getattr(entry, key, None)
    return entry


def _axes(entry: Any, rank: int) -> Axes:
    if not isinstance(entry, Mapping | tuple | list | None):
        raise TypeError(f"expected a dict from axes to names, not {entry!r}")
    axes = {}
    for index, size in entry.items() if isinstance(entry, Mapping) else enumerate(entry or ()):
        if index not in range(-rank, rank):
            raise IndexError(f"it has no axis {index!r}")
        if size is not None and not isinstance(size, int):
            axes[index % rank] = _axis(size)
    return axes


def _axis(size: Any) -> Axis:
    """`DYNAMIC` lets the module bound a size, where a bare `Dim` would demand the exact bound."""
    if isinstance(size, str):
        return Axis(Dim.DYNAMIC, size, sympy.Symbol(size))
    if isinstance(size, Dim):
        upper = size.max if isinstance(size.max, int) else None
        name = size.__name__
        root, derive = internals.derivation(size)
        hint, formula = Dim.DYNAMIC(min=size.min, max=upper), derive(sympy.Symbol(root.__name__))
        return Axis(hint, name if name.isidentifier() else None, formula)
    if isinstance(size, type(Dim.AUTO)):
        return Axis(size, None)
    raise TypeError(f"a size is a name, a torch.export.Dim or None, not {size!r}")


def with_one_name(axes: Sequence[Axes]) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Pairs of (input, axis) that must be equal."""
    first: dict[str, tuple[int, int]] = {}
    return [
        (first[axis.name], (position, index))
        for position, entry in enumerate(axes)
        for index, axis in entry.items()
        if axis.name and first.setdefault(axis.name, (position, index)) != (position, index)
    ]


def traced_inputs(program: Any) -> dict[str, Any]:
    """The program's input tensors, which have symbolic sizes and no values."""
    names = set(program.graph_signature.user_inputs)
    values = {n.name: n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")}
    return {name: v for name, v in values.items() if name in names and torch.is_tensor(v)}


def dynamic_size(program: Any) -> Any:
    """Any one of the inputs' dynamic sizes, which all belong to one trace, or None."""
    found = (size for tensor in traced_inputs(program).values() for size in tensor.shape)
    return next((size for size in found if not isinstance(size, int)), None)


def input_shapes(program: Any, names: Sequence[str], axes: Sequence[Axes]) -> list[list[int | str]]:
    """Each input's shape, with a readable name for every size that is still dynamic."""
    shapes = [
        list(map(internals.expression, value.shape)) for value in traced_inputs(program).values()
    ]
    symbols = symbol_names(program, axes)
    for name, shape in zip(names, shapes, strict=True):
        for index, size in enumerate(shape):
            if not isinstance(size, int):
                is_batch = index == 0 and BATCH not in symbols.values()
                symbols.setdefault(size, BATCH if is_batch else f"{name}_{index}")
    return [[symbols.get(size, size) for size in shape] for shape in shapes]


def declared_axes(program: Any, axes: Sequence[Axes]) -> dict[Any, Axis]:
    """What the caller said of each size that is still dynamic."""
    return {
        size: axis
        for value, entry in zip(traced_inputs(program).values(), axes, strict=False)
        for index, axis in entry.items()
        if not isinstance(size := internals.expression(value.shape[index]), int)
    }


def symbol_names(program: Any, axes: Sequence[Axes]) -> dict[Any, str]:
    return {size: axis.name for size, axis in declared_axes(program, axes).items() if axis.name}
