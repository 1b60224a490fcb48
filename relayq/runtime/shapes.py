"""What the shapes that a user gives say of a function's symbolic sizes."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

from relayq.errors import Error, listed, suggest
from relayq.ir import Array, Function, Symbolic, TensorType, dims

# By the names of inputs, or the shape of the only one.
Shapes: TypeAlias = Mapping[str, Sequence[int]] | Sequence[int]
KnownSizes: TypeAlias = MutableMapping[str, int]


def bind_sizes(types: Sequence[TensorType], arrays: Sequence[Array], sizes: KnownSizes) -> None:
    """Learn the symbols that the shapes reveal, and check the shapes against their types."""
    for kind, array in zip(types, arrays, strict=True):
        for dim, size in zip(kind.shape, array.shape, strict=False):
            if isinstance(dim, Symbolic) and dim.name is not None:
                sizes.setdefault(dim.name, size)
    for kind, array in zip(types, arrays, strict=True):
        expected = tuple(dims.substitute(dim, sizes) for dim in kind.shape)
        if expected != array.shape and not fits(array.shape, expected):
            raise Error(f"a tensor of type {kind} has the shape {array.shape}, not {expected}")


class ShapeBinder:
    """`bind_sizes` for one list of types, in a few steps however many they are."""

    def __init__(self, types: Sequence[TensorType]) -> None:
        self._types = types
        self._ranks = [kind.rank for kind in types]
        self._wanted = [dim for kind in types for dim in kind.shape]
        self._firsts: dict[str, int] = {}  # the place that gives each symbol its value
        # Where each size must be found again: among the given ones, or after them in the types.
        self._sources = []
        for place, dim in enumerate(self._wanted):
            name = dim.name if isinstance(dim, Symbolic) else None
            own = len(self._wanted) + place
            self._sources.append(own if name is None else self._firsts.setdefault(name, place))

    def plain_sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """None if the shapes do not fit, or if it takes arithmetic to tell."""
        given = list(itertools.chain.from_iterable(shapes))
        if list(map(len, shapes)) != self._ranks:
            return None
        if list(map((given + self._wanted).__getitem__, self._sources)) != given:
            return None
        return dict(zip(self._firsts, map(given.__getitem__, self._firsts.values()), strict=True))

    def __call__(self, arrays: Sequence[Array], sizes: KnownSizes) -> None:
        if sizes or (found := self.plain_sizes([x.shape for x in arrays])) is None:
            bind_sizes(self._types, arrays, sizes)
        else:
            sizes.update(found)


def named_sizes(types: Iterable[Any]) -> Iterator[str]:
    """The symbols that tensors of these types give values to."""
    for kind in types:
        for tensor in kind if isinstance(kind, tuple) else (kind,):
            yield from (n.name for n in tensor.shape if isinstance(n, Symbolic) and n.name)


def fits(shape: Sequence[int], wanted: Sequence[dims.Dim]) -> bool:
    pairs = zip(shape, wanted, strict=True)
    return len(shape) == len(wanted) and all(isinstance(b, Symbolic) or a == b for a, b in pairs)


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
