"""Running a large graph over some samples a part at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from relayq.ir import Array, Function, Node, TensorType, dims, substitute, variable, walk
from relayq.passes.quantization.layers import count
from relayq.tuning.running import input_sizes, showing

# A compiled part holds a packed copy of its weights.
_PART_BYTES = 192 << 20
# What passes from one part to the next is kept up to this size, or that of the weights before it.
_KEPT_BYTES = 96 << 20


class IncrementalRunner:
    """Each request runs only what earlier ones have not, from the tensors that those left."""

    def __init__(self, function: Function, samples: Sequence[Sequence[Array]]) -> None:
        self._function = function
        self._sizes = [input_sizes(function.params, inputs) for inputs in samples]
        self._kept = [dict(zip(function.params, inputs, strict=True)) for inputs in samples]
        self._done = set(function.params)
        self._varying = set(function.params)
        for node in function.nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)
        # A size that depends on data is known only inside the run that reveals it.
        self._can_resume = _symbols(function.nodes) <= set().union(*self._sizes)

    def show(self, tensors: Sequence[Node]) -> Iterator[dict[Node, Array]]:
        """The values that the tensors take for each sample."""
        if not (self._kept and tensors):
            return
        part: list[Node] = []
        weights = 0
        for node in walk(tensors, self._kept[0]):
            weights += weight_bytes([node])
            if node in self._varying and isinstance(node.type, TensorType):
                part.append(node)
                if weights > _PART_BYTES and self._left_by(part, tensors):
                    for _ in self._run(part, [], tensors):
                        pass
                    part, weights = [], 0
        yield from self._run(part, tensors, [])

    def _run(
        self, part: Sequence[Node], shown: Sequence[Node], wanted_later: Sequence[Node]
    ) -> Iterator[dict[Node, Array]]:
        given, left = list(self._kept[0]), self._left_by(part, wanted_later)
        computed = [x for x in dict.fromkeys([*shown, *left]) if x not in self._kept[0]]
        params = {x: variable(f"kept {index}", x.tensor) for index, x in enumerate(given)}
        rest = Function(params.values(), substitute(computed, params))
        run = showing(rest, rest.outputs)
        kept = []
        for values in self._kept:
            values = values | dict(zip(computed, run(list(values.values())), strict=True))
            kept.append({x: values[x] for x in left})
            yield values
        if left:
            self._kept = kept
            self._done.update(part)

    def _left_by(self, part: Sequence[Node], wanted: Sequence[Node]) -> list[Node]:
        """All that the rest of the graph reads once a part has run; nothing if that is too much."""
        if not self._can_resume:
            return []
        function, done = self._function, self._done.union(part)
        ends = [*wanted, *function.outputs]
        read = (x for node in walk(ends, done) for x in node.inputs)
        inner = [x for x in dict.fromkeys([*read, *ends]) if x in done and x.inputs]
        size = sum(4 * count(x.tensor.size, sizes) for x in inner for sizes in self._sizes)
        fits = size <= max(_KEPT_BYTES, weight_bytes(walk(part)))
        return [*function.params, *inner] if fits else []


def weight_bytes(nodes: Iterable[Node]) -> int:
    return sum(node.value.nbytes for node in nodes if node.is_const)


def _symbols(nodes: Iterable[Node]) -> set[str]:
    types = (
        t for node in nodes for t in (node.type if isinstance(node.type, tuple) else [node.type])
    )
    return {name for kind in types for dim in kind.shape for name in dims.symbols(dim)}
