"""The part of a module between some of its tensors."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.ir import (
    Condition,
    Dim,
    Function,
    IRModule,
    Node,
    Symbolic,
    TensorType,
    const,
    dims,
    require_module,
    substitute,
    symbol,
    transform,
    variable,
    verify,
    walk,
)
from relayq.ir.function import FALLBACK, trim_state
from relayq.ops.formats import PRECISIONS
from relayq.passes.lowering.rescales import total_fits_int32
from relayq.passes.quantization.attributes import BORDER, BOUNDS, INNER_SUMS, RESCALED
from relayq.passes.quantization.encodings import Encoding, module_encodings
from relayq.passes.quantization.source_units import SourceUnits

_SUGGESTIONS = 3


def cut(
    mod: IRModule,
    inputs: str | Iterable[str] | None = None,
    outputs: str | Iterable[str] | None = None,
) -> IRModule:
    """A module from the tensors `inputs` to the tensors `outputs`, by their source names.

    A cut adds no rounding, so two parts give the whole model's bytes. A tensor crosses in the form
    that it has: uint8 codes; int32 sums with a scale for each channel, before a rescale; or
    float32. The built part's `inputs` and `outputs` have the scales. Give an int32 input only
    values that the part before it can produce.

    Inputs of `mod` that the part still needs stay inputs, after the new ones, and so do the pairs
    of its state whose two ends remain. A size that was computed from the old inputs becomes the
    symbol `NAME.AXIS`. A tensor that was folded away, or a sum of over 32 bits, is an error that
    names its neighbours.
    """
    mod = require_module(mod)
    entries, exits = _names(inputs, "inputs"), _names(outputs, "outputs")
    main, known = _with_exposed(mod, {*entries, *exits})
    starts = {_find(main, name): name for name in entries}
    ends = {name: _find(main, name, is_exit=True) for name in exits}
    ends = ends or dict(zip(main.output_names, main.outputs, strict=True))
    inner = walk(ends.values(), starts)
    reached = {*ends.values(), *(x for node in inner for x in node.inputs)}
    for node, name in starts.items():
        if node not in reached:
            raise Error(f"the outputs {list(ends)} do not depend on the input {name!r}")
    kept = [param for param in main.params if param in reached and param not in starts]
    new = _rebuilt(starts, kept, inner)
    part = Function([new[x] for x in (*starts, *kept)], [new[x] for x in ends.values()], ends)
    part = part.with_conditions(_conditions(main, inner, new))
    crossing = {
        **{name: node for node, name in starts.items()},
        **{p.label: p for p in kept},
        **ends,
    }
    border = [(name, *known[x]) for name, x in crossing.items() if x in known]
    attrs = {key: value for key, value in mod.attrs.items() if key not in (BOUNDS, FALLBACK)}
    if FALLBACK in mod.attrs and not starts and ends.keys() <= set(main.output_names):
        whole = cut(IRModule.from_expr(mod.attrs[FALLBACK]), outputs=list(ends)).main
        if [x.label for x in whole.params] == [x.label for x in part.params]:
            attrs = {**mod.attrs, FALLBACK: whole}
    attrs = {**trim_state(attrs, part), **({BORDER: border} if border else {})}
    try:
        return verify(IRModule({"main": part}, attrs))
    except Error as problem:
        raise Error(f"{problem}: import the model with fixed shapes, and cut that") from None


def _names(names: str | Iterable[str] | None, what: str) -> list[str]:
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    listed: list[Any] = [] if names is None else [*names] if is_several else [names]
    if not all(isinstance(name, str) for name in listed):
        raise Error(f"{what} must be the names of tensors, not {names!r}")
    return list(dict.fromkeys(listed))


def _with_exposed(mod: IRModule, names: set[str]) -> tuple[Function, dict[Node, Encoding]]:
    """The graph with a node for each of the names that lives only inside another, and encodings.

    A requantize is split into its sum and its rounding. The codes of an equalized tensor stand
    for the source tensor, with a scale by channel.
    """
    main, known = mod.main, module_encodings(mod)
    holders = {holder: name for name, holder in mod.attrs.get(INNER_SUMS, ()) if name in names}
    absent, gains = names - {node.name for node in main.nodes}, SourceUnits(mod).tensor_gains
    rescaled = {name + RESCALED: name for name in absent & gains.keys()}
    if not (holders or rescaled):
        return main, known

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node, encoding = old.with_inputs(inputs), known.get(old)
        if old.op is ops.qnn.requantize and old.name in holders and total_fits_int32(old):
            total, shift = _total(node).replace(name=holders[old.name]), old.inputs[-1]
            unit = const(int(old.attrs["method"] == "multiply"))
            attrs = {**old.attrs, "zero_points": (0,)}
            node = old.replace(inputs=(total, unit, shift), attrs=attrs)
            known[total] = Encoding(np.asarray(old.attrs["out_scale"] / np.exp2(shift.value)), 0)
        if old.name in rescaled and encoding and encoding.scale is not None:
            node = node.replace(name=rescaled[old.name])
            encoding = encoding._replace(scale=encoding.scale / gains[node.label])
        if encoding:
            known[node] = encoding
        return node

    return transform(main, visit), known


def _total(requantize: Node) -> Node:
    scale_up = ops.left_shift if requantize.attrs["method"] == "shift" else ops.multiply
    operands = (requantize.inputs[:-1:2], requantize.attrs["zero_points"], requantize.inputs[1::2])
    terms = (scale_up(ops.cast(x, dtype="int32") - z, f) for x, z, f in zip(*operands, strict=True))
    return functools.reduce(operator.add, terms)


def _find(main: Function, name: str, *, is_exit: bool = False) -> Node:
    """Of a tensor's forms, the one that all its readers depend on: its codes, where possible."""
    if is_exit and name in main.output_names:
        return main.outputs[main.output_names.index(name)]
    forms = [node for node in main.nodes if node.name == name and isinstance(node.type, TensorType)]
    if not forms and name in main.output_names:
        forms = [main.outputs[main.output_names.index(name)]]
    if not forms:
        raise _missing(main, name)
    found = forms[0]
    for later in forms[1:]:
        if (
            set(main.readers[found]) == {later}
            and later.dtype in PRECISIONS
            and found not in main.outputs
        ):
            found = later
    return found


def _missing(main: Function, name: str) -> Error:
    named = [node for node in main.nodes if node.name and not node.is_const]
    parts = [node for node in main.nodes if node.origin and node.origin.layer == name]
    if not parts:
        near = difflib.get_close_matches(
            name, dict.fromkeys(n.label for n in named), _SUGGESTIONS, 0
        )
        return Error(f"there is no tensor {name!r}, or it was folded away; the nearest are {near}")
    between = [*parts, *walk([x for part in parts for x in part.inputs], set(named))]
    before = [x for node in between for x in node.inputs if x in named]
    after = (
        node for node in named if not set(parts).isdisjoint([node, *walk(node.inputs, set(named))])
    )
    near = list(dict.fromkeys(node.label for node in (*before, *after)))
    return Error(f"the tensor {name!r} was folded away; the nearest are {near}")


def _rebuilt(starts: Mapping[Node, str], kept: list[Node], inner: list[Node]) -> dict[Node, Node]:
    """A size of a new input that was computed from the old inputs becomes a symbol of its own."""
    renamed: dict[Dim, Dim] = {}
    new = {param: param for param in kept}
    for node, name in starts.items():
        for axis, dim in enumerate(node.shape):
            if isinstance(dim, Symbolic) and dim.name is None and not kept:
                renamed.setdefault(dim, symbol(f"{name}.{axis}"))
        new[node] = variable(name, node.tensor.with_shape(renamed.get(d, d) for d in node.shape))
    if not renamed:
        return dict(zip([*new, *inner], substitute([*new, *inner], new), strict=True))

    def rename(attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(rename, attr))
        return renamed.get(attr, attr) if isinstance(attr, Symbolic) else attr

    for node in inner:
        if node.op is ops.reshape:  # its sizes may be products of the renamed ones
            _rename_product(node, new[node.inputs[0]], renamed)
        attrs = {key: rename(attr) for key, attr in node.attrs.items()}
        new[node] = node.replace(inputs=[new[x] for x in node.inputs], attrs=attrs)
        if isinstance(node.type, TensorType):
            renamed.update(
                pair for pair in zip(node.shape, new[node].shape, strict=True) if pair[0] != pair[1]
            )
    return new


def _conditions(main: Function, inner: list[Node], new: Mapping[Node, Node]) -> Iterator[Condition]:
    """Those of `main`, in the part's sizes, but for the ones whose layer was cut off."""
    whole, part = ({x.origin.layer for x in nodes if x.origin} for nodes in (main.nodes, inner))
    tensors = [(old, x) for old, x in new.items() if isinstance(old.type, TensorType)]
    renamed = {a: b for old, x in tensors for a, b in zip(old.shape, x.shape, strict=True)}
    present = {name for size in renamed.values() for name in dims.symbols(size)}
    for condition in main.conditions:
        size, other = (renamed.get(dim, dim) for dim in (condition.size, condition.other))
        kept = dataclasses.replace(condition, size=size, other=other)
        if kept.layer not in whole - part and kept.symbols <= present:
            yield kept


def _rename_product(reshape: Node, source: Node, renamed: dict[Dim, Dim]) -> None:
    unknown = [
        d for d in reshape.shape if isinstance(d, Symbolic) and not d.name and d not in renamed
    ]
    if len(unknown) == 1:
        others = (renamed.get(dim, dim) for dim in reshape.shape if dim != unknown[0])
        renamed[unknown[0]] = source.tensor.size // functools.reduce(operator.mul, others, 1)
