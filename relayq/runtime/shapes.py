"""What the shapes that a user gives say of a function's symbolic sizes."""

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from relayq.errors import Error, listed, suggest
from relayq.ir import Function, Symbolic, dims

# By the names of inputs, or the shape of the only one.
Shapes: TypeAlias = Mapping[str, Sequence[int]] | Sequence[int]


def given_sizes(function: Function, shape: Shapes | None, option: str = "shape") -> dict[str, int]:
    """A value for each symbol that the shapes cover. `option` is their name in messages."""
    inputs = {param.label: param for param in function.params}
    given = _by_name({} if shape is None else shape, list(inputs), option)
    sizes: dict[str, int] = {}
    for name, wanted in given.items():
        for dim, size in zip(inputs[name].shape, wanted, strict=False):
            if isinstance(dim, Symbolic) and dim.name is not None:
                sizes.setdefault(dim.name, size)
    for name, wanted in given.items():
        if (bound := tuple(dims.substitute(dim, sizes) for dim in inputs[name].shape)) != wanted:
            raise Error(f"{option} gives {wanted} for the input {name!r}, which takes {bound}")
    return sizes


def _by_name(shape: Shapes, inputs: list[str], option: str) -> dict[str, tuple[int, ...]]:
    if not isinstance(shape, Mapping):
        if len(inputs) != 1:
            raise Error(f"{option} must name its input; the inputs are {listed(inputs)}")
        shape = {inputs[0]: shape}
    found = {}
    for name, sizes in shape.items():
        if name not in inputs:
            raise Error(f"there is no input {name!r}, only {listed(inputs)}{suggest(name, inputs)}")
        try:
            found[name] = tuple(map(operator.index, sizes))
        except TypeError:
            raise Error(f"the shape of {name!r} must be whole numbers, not {sizes!r}") from None
        if any(size < 0 for size in found[name]):
            raise Error(f"the shape of {name!r} has a negative size: {sizes!r}")
    return found
