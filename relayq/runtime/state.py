"""Outputs that feed inputs of the next call: their pairs, their growth and their first values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.errors import Error, listed, suggest
from relayq.host.limits import require_memory
from relayq.ir import Array, Dim, Function, IRModule, Node, Symbolic, dims, fixed
from relayq.ir.function import STATE
from relayq.runtime.feeds import Signature
from relayq.runtime.growing import Growing


class Pair(NamedTuple):
    """One tensor of the state."""

    output: str
    input: str
    output_index: int
    input_index: int
    growing_axes: tuple[int, ...]


def find_pairs(function: Function, state: Mapping[str, str]) -> tuple[Pair, ...]:
    """The checked pairs of `{output's name: input's name}`, in the order of the inputs."""
    if not isinstance(state, Mapping):
        raise Error(
            "state must be a dict from each output's name to the name of the input that it feeds, "
            f"not a {type(state).__name__}"
        )
    outputs, inputs = function.output_names, [param.label for param in function.params]
    pairs: dict[str, Pair] = {}
    for output, input in state.items():
        if not (isinstance(output, str) and isinstance(input, str)):
            raise Error(
                f"state pairs names, but has a {type(input).__name__} for {output!r}; "
                "first values go to model.stream(state=...)"
            )
        if output not in outputs and output in inputs and input in outputs:
            raise Error(f"state maps an output to an input: write {{{input!r}: {output!r}}}")
        places = _index(output, outputs, "output"), _index(input, inputs, "input")
        if input in pairs:
            raise Error(f"state feeds {input!r} from both {pairs[input].output!r} and {output!r}")
        new, old = function.outputs[places[0]], function.params[places[1]]
        is_alike = (new.dtype, new.rank) == (old.dtype, old.rank)
        if not (is_alike and all(map(_may_feed, new.shape, old.shape))):
            raise Error(
                f"the output {output!r} is {new.type}, "
                f"so it cannot feed the input {input!r}, which is {old.type}"
            )
        axes = (n for n in range(old.rank) if _grows(old.shape[n], new.shape[n]))
        pairs[input] = Pair(output, input, *places, tuple(axes))
    return tuple(sorted(pairs.values(), key=lambda pair: pair.input_index))


def pairs_of(mod: IRModule) -> tuple[Pair, ...]:
    """Those that the module remembers."""
    return find_pairs(mod.main, dict(mod.attrs.get(STATE, ())))


def with_state(mod: IRModule, state: Mapping[str, str] | None) -> IRModule:
    """The module with these pairs in place of its own. None keeps its own."""
    if state is None:
        return mod
    rows = [(pair.output, pair.input) for pair in find_pairs(mod.main, state)]
    attrs = {key: value for key, value in mod.attrs.items() if key != STATE}
    return IRModule(mod.functions, {**attrs, STATE: rows} if rows else attrs)


class State:
    """How a function's inputs and outputs divide between a chunk and the state.

    It holds no values. `zero_points` are the codes for 0.0 of integer inputs, by name.
    """

    def __init__(
        self,
        function: Function,
        pairs: Sequence[Pair],
        zero_points: Mapping[str, int | None] | None = None,
    ) -> None:
        self.pairs = tuple(pairs)
        self.names = tuple(pair.input for pair in pairs)
        self._zeros = [(zero_points or {}).get(name) or 0 for name in self.names]
        fed, feeding = [p.input_index for p in pairs], [p.output_index for p in pairs]
        self._params = [function.params[index] for index in fed]
        self._results = [function.outputs[index] for index in feeding]
        others = [index for index in range(len(function.params)) if index not in fed]
        self.chunk = Function([function.params[index] for index in others], ())
        self._whole = Signature(function)
        # Each takes its items from a sequence in one step, however many tensors the state has.
        self._in_order = _picker(np.argsort(others + fed).tolist())
        self.without_state = _picker([n for n in range(len(function.outputs)) if n not in feeding])
        self.next_state = _picker(feeding)
        self.appended_axes = [
            _appended_axis(*both) for both in zip(self._params, self._results, strict=True)
        ]
        self._ties = self._find_ties(others)

    def checked(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """Copies of the values that a user gives for some of the state's inputs."""
        if not isinstance(values, Mapping):
            kind = type(values).__name__
            raise Error(f"a state is a dict of arrays for {listed(self.names)}, not a {kind}")
        for name in values:
            if name not in self.names:
                fed = {pair.output: f"; it feeds {pair.input!r}" for pair in self.pairs}
                hint = fed.get(name) or suggest(name, self.names)
                raise Error(f"the state has the inputs {listed(self.names)}, not {name!r}{hint}")
        given = Signature(Function([x for x in self._params if x.label in values], ()))
        return {name: x.copy() for name, x in zip(given.names, given.arrays(values), strict=True)}

    def initial(self, chunk: Sequence[Array] | None, given: Mapping[str, Array]) -> list[Array]:
        """The state for a first chunk: zeros, but for what is `given`. None is a batch of one."""
        shapes = {param: given[param.label].shape for param in self._params if param.label in given}
        shapes.update(zip(self.chunk.params, (x.shape for x in chunk or ()), strict=False))
        batch = next((x.shape[0] for x in chunk or () if x.shape), 1)
        sizes, state = self.first_sizes(shapes, batch), []
        for param, zero in zip(self._params, self._zeros, strict=True):
            if param.label in given:
                state.append(given[param.label].copy())
                continue
            shape = [at_ones(dim, sizes) for dim in param.shape]
            nbytes = np.dtype(param.dtype).itemsize * at_ones(param.tensor.size, sizes)
            require_memory(nbytes, f"the state {param.label!r}")
            state.append(np.full(shape, zero, param.dtype))
        if chunk is not None and given:
            self._require_fit(self._in_order([*chunk, *state]))
        return state

    def with_room(self, state: Sequence[Any]) -> Sequence[Any]:
        """The state, with room after each tensor that the function appends to."""
        return [
            x if axis is None or type(x) is Growing else Growing.of(x, axis, x.shape[axis])
            for x, axis in zip(state, self.appended_axes, strict=True)
        ]

    def joined(self, chunk: Sequence[Array], state: Sequence[Array]) -> Sequence[Array]:
        """All the inputs, from a checked chunk and a state that `initial` or the function gave."""
        arrays = self._in_order([*chunk, *state])
        for index, axis, other, size in self._ties:
            if arrays[index].shape[axis] != (size if other is None else arrays[other].shape[size]):
                self._require_fit(arrays)
        return arrays

    def _require_fit(self, arrays: Sequence[Array]) -> None:
        try:
            self._whole.ordered(arrays)
        except Error as problem:
            raise Error(f"the state so far does not fit this call: {problem}") from None

    def first_sizes(self, shapes: Mapping[Node, Sequence[Dim]], batch: Dim) -> dict[str, Dim]:
        """The value of each symbol in a first call, given the shapes of some inputs."""
        sizes = {
            name: size
            for param, shape in shapes.items()
            for dim, size in zip(param.shape, shape, strict=True)
            if (name := _name(dim))
        }
        axes = [
            (name, new, axis in pair.growing_axes)
            for pair, param, result in zip(self.pairs, self._params, self._results, strict=True)
            for axis, (old, new) in enumerate(zip(param.shape, result.shape, strict=True))
            if (name := _name(old)) and name not in sizes
        ]
        found: dict[str, Dim] = {name: 0 for name, _, grows in axes if grows}
        for name, new, _ in axes:
            rest = dims.substitute(new, {name: 1})  # where it broadcasts, the other size decides
            if _name(new) != name and dims.symbols(rest) <= sizes.keys():
                found.setdefault(name, dims.substitute(rest, sizes))
        return {name: batch for name, _, _ in axes} | found | sizes

    def _find_ties(self, others: Sequence[int]) -> list[tuple[int, int, int | None, int]]:
        """The few sizes that the types do not prove to fit the next call.

        Each is an input and its axis, then another input and its axis, or None and a fixed size.
        """
        first: dict[Dim, tuple[int, int]] = {}
        for index, param in zip(others, self.chunk.params, strict=True):
            first |= {dim: (index, axis) for axis, dim in enumerate(param.shape)}
        ties: list[tuple[int, int, int | None, int]] = []
        seen: set[tuple[Dim, Dim]] = set()
        for pair, param, result in zip(self.pairs, self._params, self._results, strict=True):
            for axis, (old, new) in enumerate(zip(param.shape, result.shape, strict=True)):
                place = pair.input_index, axis
                if (old, new) in seen:
                    continue
                seen.add((old, new))
                if isinstance(old, int):
                    ties += [(*place, None, old)] * (old != new)
                elif first.setdefault(old, place) != place:
                    ties.append((*place, *first[old]))
        return ties


def _index(name: str, names: Sequence[str], kind: str) -> int:
    if name not in names:
        hint = suggest(name, names)
        raise Error(f"state names the {kind} {name!r}, but the model has {listed(names)}{hint}")
    return names.index(name)


def _appended_axis(old: Node, new: Node) -> int | None:
    """That which gets longer by something else's size, as a concatenation's does."""
    axes = enumerate(zip(old.shape, new.shape, strict=True))
    found = (n for n, (a, b) in axes if _grows(a, b) and _name(a) not in dims.symbols(b - a))
    return next(found, None)


def _may_feed(new: Dim, old: Dim) -> bool:
    return new == old or isinstance(new, Symbolic) or isinstance(old, Symbolic)


def _grows(old: Dim, new: Dim) -> bool:
    """True of a concatenation and of a sliding window, and not of a batch that passes through."""
    name = _name(old)
    try:
        return name is not None and name in dims.symbols(new) and at_ones(new, {name: 0}) > 0
    except Error:  # it divides by the size, which then cannot start empty
        return False


def _name(dim: Dim) -> str | None:
    return dim.name if isinstance(dim, Symbolic) else None


def at_ones(dim: Dim, sizes: Mapping[str, Dim]) -> int:
    """Its value if each symbol that `sizes` lacks is 1."""
    return fixed([dims.substitute(dim, {**dict.fromkeys(dims.symbols(dim), 1), **sizes})])[0]


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
