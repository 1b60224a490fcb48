"""The types of a model's inputs, from the file and from the caller's `shape`."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from relayq.errors import Error, suggest
from relayq.frontend.builder import Builder
from relayq.frontend.onnx.loading import dtype_name
from relayq.ir import TensorType
from relayq.ir.types import require

# What exporters write for a size that they do not know, and that equals no other.
_ANONYMOUS = ("", "?", "*", "-1", "None")

Size = int | str | None


def input_types(
    inputs: Sequence[ValueInfoProto], shape: Mapping[str, Any] | None, builder: Builder
) -> dict[str, TensorType]:
    shapes = {value.name: _declared_shape(value) for value in inputs}
    require(len(shapes) == len(inputs), "two inputs of the model have the same name")
    named: dict[str, Size] = {}
    for name, wanted in _checked(shape, list(shapes)).items():
        shapes[name] = _merged(name, shapes[name], wanted, named)
    final = {}
    for name, sizes in shapes.items():
        if sizes is None:
            raise Error(f"the file gives input {name!r} no shape: pass shape={{{name!r}: (...)}}")
        final[name] = [named.get(size, size) if isinstance(size, str) else size for size in sizes]
    symbolic = builder.input_shapes(final)
    return {value.name: TensorType(symbolic[value.name], _dtype(value)) for value in inputs}


def _dtype(value: ValueInfoProto) -> str:
    try:
        return dtype_name(value.type.tensor_type.elem_type)
    except Error as problem:
        raise Error(f"input {value.name!r}: {problem}") from None


def _declared_shape(value: ValueInfoProto) -> list[Size] | None:
    require(value.type.HasField("tensor_type"), f"input {value.name!r} is not a tensor")
    if not value.type.tensor_type.HasField("shape"):
        return None
    sizes: list[Size] = []
    for dim in value.type.tensor_type.shape.dim:
        if dim.HasField("dim_value"):
            sizes.append(dim.dim_value if dim.dim_value >= 0 else None)
        else:  # a name that one input repeats, like "dynamic", need not mean equal sizes
            anonymous = dim.dim_param in _ANONYMOUS or dim.dim_param in sizes
            sizes.append(None if anonymous else dim.dim_param)
    return sizes


def _checked(shape: Mapping[str, Any] | None, names: list[str]) -> dict[str, list[Size]]:
    if shape is not None and not isinstance(shape, Mapping):
        raise Error(f"`shape` is a dict from the input names {names} to shapes, not {shape!r}")
    checked = {}
    for name, sizes in (shape or {}).items():
        if name not in names:
            hint = suggest(name, names)
            raise Error(f"`shape` names {name!r}, but the model's inputs are {names}{hint}")
        try:
            checked[name] = [_size(size) for size in sizes]
        except (TypeError, ValueError):
            expected = "a sequence of sizes, names of symbolic sizes, or None"
            raise Error(f"the shape of {name!r} must be {expected}, not {sizes!r}") from None
    return checked


def _size(size: Any) -> Size:
    if size is None or isinstance(size, str):
        return size
    if operator.index(size) < -1:
        raise ValueError(size)
    return None if size == -1 else operator.index(size)


def _merged(
    name: str, declared: list[Size] | None, wanted: list[Size], named: dict[str, Size]
) -> list[Size]:
    """The caller's shape, checked. What it says of the file's symbols is added to `named`."""
    if declared is None:
        return wanted
    problem = f"`shape` gives input {name!r} the shape {tuple(wanted)}"
    mismatch = f"{problem}, but the model takes {tuple(declared)}"
    require(len(declared) == len(wanted), mismatch)
    for old, new in zip(declared, wanted, strict=True):
        require(not isinstance(old, int) or new in (None, old), mismatch)
        if isinstance(old, str) and new is not None:
            other = named.setdefault(old, new)
            require(other == new, f"{problem}, but another input makes {old!r} {other}")
    return [old if new is None else new for old, new in zip(declared, wanted, strict=True)]
