"""What a model file may hold: a description of arithmetic, and nothing else.

Operators are looked up by name in relayq's own table, and each attribute must be of the kind that
its type rule declares. The fallback operator needs more care, because it hands a serialized ONNX
node to the `onnx` package: such a node could name a file, or an operator outside the standard.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import GenericAlias
from typing import Any, get_type_hints

from relayq.errors import Error
from relayq.ir import Array, Function, IRModule, Node, verify
from relayq.ir.attributes import declared, require_kinds
from relayq.ir.function import FALLBACK, STATE
from relayq.ir.language import LANGUAGE, VOCABULARY, Language, Vocabulary
from relayq.ir.types import require
from relayq.ops.fallback import reference
from relayq.ops.formats import FORMATS
from relayq.passes.quantization.attributes import (
    ACCURACY,
    BORDER,
    BOUNDS,
    GAINS,
    INNER_SUMS,
    OPTIONS,
    PICTURES,
    RECIPE,
    SIZES,
)
from relayq.passes.quantization.bounds import Bounds, bounds_of
from relayq.passes.quantization.preparations import LAYOUTS, Preparation, preparations_of
from relayq.runtime.state import pairs_of


def _record(kind: type, end: int | None = None) -> Any:
    """With an `end`, as it was stored before it had its last fields."""
    return GenericAlias(tuple, tuple(get_type_hints(kind).values())[:end])


_MODULE_ATTRS = {
    RECIPE: Sequence[tuple[str, str, str, Sequence[str]]],
    ACCURACY: Sequence[tuple[str, float]],
    OPTIONS: Sequence[tuple[str, Any]],
    SIZES: Sequence[tuple[str, int]],
    INNER_SUMS: Sequence[tuple[str, str]],
    BORDER: Sequence[tuple[str, Array | None, int | None]],
    BOUNDS: Sequence[_record(Bounds) | _record(Bounds, -1)],  # type: ignore[misc]
    FALLBACK: Function,
    STATE: Sequence[tuple[str, str]],
    GAINS: Sequence[tuple[str, Sequence[str], Array]],
    PICTURES: Sequence[_record(Preparation)],  # type: ignore[misc]
    LANGUAGE: _record(Language),
    VOCABULARY: _record(Vocabulary),
}


def require_storable(mod: IRModule) -> IRModule:
    require_kinds(mod.attrs, _MODULE_ATTRS)
    for _, name, *_ in mod.attrs.get(RECIPE, ()):
        require(name in FORMATS, f"its recipe has the unknown format {name!r}")
    if FALLBACK in mod.attrs:
        _check_fallback(mod)
    if STATE in mod.attrs:
        require(len(pairs_of(mod)) == len(mod.attrs[STATE]), "its state has an output twice")
    for param in mod.main.params:
        if each := preparations_of(mod).get(param.label):
            fits = each.layout in LAYOUTS and each.gain.ndim == each.offset.ndim == 1
            require(fits, f"the pictures of its input {param.label!r} are impossible")
    for node in _all_nodes(mod):
        try:
            require_kinds(node.attrs, declared(node.op))
            if node.op is reference:
                _check_onnx_node(node.attrs["node"].tobytes(), node.attrs["kind"])
        except Error as problem:
            raise Error(f"{node.op.name} at {node.label!r} is refused: {problem}") from None
    return mod


def _check_fallback(mod: IRModule) -> None:
    ours, theirs = (
        ([x.type for x in f.params], [(y.dtype, y.rank) for y in f.outputs])
        for f in (mod.main, verify(IRModule.from_expr(mod.attrs[FALLBACK])).main)
    )
    require(ours == theirs, "its fallback has other inputs or outputs than its main function")
    for each in bounds_of(mod):
        is_sound = each.step > 0 and each.rms > 0 and (each.gain > 0).all()
        require(bool(is_sound), f"the bounds of its input {each.input!r} are impossible")


def _all_nodes(mod: IRModule) -> Iterator[Node]:
    values: list[Any] = [*mod.functions.values(), *mod.attrs.values()]
    while values:
        value = values.pop()
        if isinstance(value, tuple):
            values += value
        elif isinstance(value, Function):
            yield from value.nodes
            values += (attr for node in value.nodes for attr in node.attrs.values())


def _check_onnx_node(serialized: bytes, kind: str) -> None:
    import onnx  # noqa: PLC0415 - slow to load, and few models need it
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]  # noqa: PLC0415

    try:
        node = onnx.NodeProto.FromString(serialized)
    except DecodeError:
        raise Error("it is damaged") from None
    standard = node.op_type == kind and not node.domain and onnx.defs.has(kind)
    require(standard, f"it is not a standard {kind!r}")
    require(kind != "ImageDecoder", "it would run picture decoders")
    plain = {"name", "type", "doc_string", "f", "i", "s", "t", "floats", "ints", "strings"}
    for attr in node.attribute:
        fields = {field.name for field, _ in attr.ListFields()}
        require(fields <= plain, f"its attribute {attr.name!r} is not numbers or text")
        external = attr.t.external_data or attr.t.data_location
        require(not external, f"its attribute {attr.name!r} names a file")
