"""The sizes that a user fixes or bounds, and the guards that hold a program to the bounds."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from relayq.backend.schedule import control_bodies
from relayq.errors import Error
from relayq.export.bundle.state import StateSizes
from relayq.ir import Function, Node, Symbolic, dims
from relayq.runtime.expressions import Size, Variable, at_most, less
from relayq.runtime.program import Assign, Block, Branch, Guard, Loop, instructions
from relayq.runtime.shapes import given_sizes, named_sizes

# Shapes by the names of inputs and numbers by the names of sizes, or the shape of the only input.
Sizing: TypeAlias = Mapping[str, Sequence[int] | int] | Sequence[int]
_LARGEST = 1 << 40


class Sizes(NamedTuple):
    fixed: dict[str, int]
    bounds: dict[str, int]


def choose_sizes(
    function: Function,
    shape: Sizing | None,
    max_shape: Sizing | None = None,
    state: StateSizes | None = None,
) -> Sizes:
    """A value or a bound for each symbolic size of the inputs."""
    own = dict.fromkeys(named_sizes(param.type for param in function.params))
    fixed = fixed_sizes(function, shape)
    bounds = _by_symbol(function, max_shape, "max_shape", [*own, *sources_of(function)])
    for name in fixed.keys() & bounds.keys():
        if fixed[name] > bounds.pop(name):
            raise Error(f"shape makes the size {name!r} {fixed[name]}, which is over max_shape's")
    growing = state.growing if state else ()
    fixed |= {name: 1 for name in own if bounds.get(name) == 1 and name not in growing}
    for name, first in state.first.items() if state else ():
        if name not in (*fixed, *bounds, *growing):  # it follows the chunk's sizes
            if isinstance(value := dims.substitute(first, fixed), int):
                fixed[name] = value
            elif isinstance(value := dims.substitute(value, bounds), int):
                bounds[name] = value
    if unbound := [
        f"{dim} (axis {axis} of {param.label!r})"
        for param in function.params
        for axis, dim in enumerate(param.shape)
        if isinstance(dims.substitute(dim, bounds | fixed), Symbolic)
    ]:
        raise Error(
            f"a bundle needs a value or a bound for each size, but these have no value: "
            f"{', '.join(unbound)}; give shape={{input: sizes}} or max_shape={{input: sizes}}, "
            "or --shape or --max-shape on the command line"
        )
    return Sizes(fixed, {name: most for name, most in bounds.items() if name not in fixed})


def fixed_sizes(function: Function, shape: Sizing | None) -> dict[str, int]:
    return _by_symbol(function, shape, "shape", [*named_sizes(x.type for x in function.params)])


def _by_symbol(
    function: Function, given: Sizing | None, option: str, symbols: Sequence[str]
) -> dict[str, int]:
    shapes: Any = given
    numbers: dict[str, int] = {}
    if isinstance(given, Mapping):
        names = set(symbols) - {param.label for param in function.params}
        numbers = {name: _number(x, name, option) for name, x in given.items() if name in names}
        shapes = {name: shape for name, shape in given.items() if name not in names}
    sizes = given_sizes(function, shapes, option)
    for name, size in numbers.items():
        if sizes.setdefault(name, size) != size:
            raise Error(f"{option} gives both {sizes[name]} and {size} for the size {name!r}")
    for name in (name for name, size in sizes.items() if size > _LARGEST):
        raise Error(f"{option} gives {sizes[name]:,} for {name!r}; the limit is {_LARGEST:,}")
    return sizes


def _number(value: Any, name: str, option: str) -> int:
    """The command line gives a shape of one axis."""
    only = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    if not hasattr(only, "__index__") or only < 0:
        raise Error(f"{option} needs one whole number for the size {name!r}, not {value!r}")
    return operator.index(only)


def sources_of(function: Function) -> dict[str, Node]:
    """The node that reveals each size that is not an input's."""
    sources: dict[str, Node] = {}
    for node in function.nodes[len(function.params) :]:
        for name in named_sizes([node.type]):
            sources.setdefault(name, node)
        for body in control_bodies(node):
            inner = dict.fromkeys(named_sizes(param.type for param in body.params), node)
            sources = sources_of(body) | inner | sources
    own = set(named_sizes(param.type for param in function.params))
    return {name: node for name, node in sources.items() if name not in own}


def loop_results(block: Block) -> dict[str, str]:
    """For a loop's counter, or a size that it carries, the symbol that has its last value."""
    results: dict[str, str] = {}
    for each in (block, *_inner_blocks(block)):
        for index, loop in enumerate(each):
            if not isinstance(loop, Loop):
                continue
            inside = {n for x in instructions(loop.body) if isinstance(x, Assign) for n in x.values}
            origins = {name: name for name in (loop.counter, *inside)}
            after = itertools.takewhile(lambda x: isinstance(x, Assign | Guard), each[index + 1 :])
            for assign in (x for x in after if isinstance(x, Assign)):
                for name, size in assign.values.items():
                    if isinstance(size, Symbolic) and size.name in origins:
                        origins[name] = origins[size.name]
                        results[origins[name]] = name
    return results


def _inner_blocks(block: Block) -> Iterator[Block]:
    for each in instructions(block):
        if isinstance(each, Branch):
            yield from (each.then, each.otherwise)
        elif isinstance(each, Loop):
            yield each.body


def with_bounds(block: Block, bounds: Mapping[str, int], sources: Mapping[str, Node]) -> Block:
    """With a guard wherever the data gives a bounded size its value."""
    results = loop_results(block)

    def guards(name: str, compare: Callable[[Size, Size], Size]) -> Iterator[Guard]:
        for symbol in dict.fromkeys((name, results.get(name, name))):
            if symbol in bounds and (node := sources.get(symbol)):
                problem = (
                    f"{node.op.name} at {node.label!r} makes the size {symbol!r} larger than "
                    f"{bounds[symbol]}, its bound"
                )
                yield Guard(compare(Variable(name), bounds[symbol]), problem)

    def guarded(plain: Block) -> Block:
        written: Block = []
        for each in plain:
            if isinstance(each, Branch):
                written.append(Branch(each.condition, guarded(each.then), guarded(each.otherwise)))
            elif isinstance(each, Loop):
                body = [*guards(each.counter, less), *guarded(each.body)]
                written.append(dataclasses.replace(each, body=body))
            else:
                names = each.values if isinstance(each, Assign) else ()
                written += [each, *(guard for name in names for guard in guards(name, at_most))]
        return written

    return guarded(block)
