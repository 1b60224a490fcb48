"""Writing one function, node by node, and what an operator's emitter may ask for."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from relayq.errors import Error
from relayq.export.onnx.conditions import checked
from relayq.export.onnx.graph import Claim, Graph, Step, Tensor, element_type
from relayq.export.onnx.sizes import Sizes
from relayq.ir import ITEM, Array, Function, Node, Op, TensorType
from relayq.passes.quantization.encodings import encodings
from relayq.passes.quantization.layers import is_layer

OPSET = 19
WIDE_OPSET = 21  # the first whose conversions take int16 or int4

# An array becomes an initializer, and None is an input that is left out.
Operand: TypeAlias = Tensor | Node | Array | np.generic | None
Emitter: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
Pattern: TypeAlias = Callable[..., Tensor | None]
E = TypeVar("E", bound=Emitter)

EMITTERS: dict[Op, Emitter] = {}
PATTERNS: dict[Op, list[Pattern]] = defaultdict(list)


def emits(*ops: Op) -> Callable[[E], E]:
    """Register `emitter(writer, node)`, which gives the node's result, or each of its results.

    An operator that moves or picks codes takes `movement.emits_on_floats` instead.
    """

    def register(emitter: E) -> E:
        EMITTERS.update(dict.fromkeys(ops, emitter))
        return emitter

    return register


def fuses(*ops: Op) -> Callable[[Pattern], Pattern]:
    """Register `pattern(writer, node)`, for several nodes that end in one of these operators.

    It gives None where they are not its own. What was written for the others is left unread.
    """

    def register(pattern: Pattern) -> Pattern:
        for op in ops:
            PATTERNS[op].append(pattern)
        return pattern

    return register


@dataclass
class Model:
    """What all the graphs of one model share."""

    signed_weights: bool
    opset: int
    claims: list[tuple[Claim, Tensor, str]] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


class Writer:
    """Fills one graph. `arguments` are the tensors that the function's parameters stand for."""

    def __init__(
        self,
        model: Model,
        function: Function,
        arguments: Sequence[Tensor],
        outer: Writer | None = None,
    ) -> None:
        self.model, self.function, self.graph = model, function, Graph()
        self.encodings, self.uses = encodings(function), function.uses()
        self.sizes: Sizes = Sizes(self, ChainMap(outer.sizes.sources if outer else {}).new_child())
        self._tensors = dict(zip(function.params, arguments, strict=True))
        self._results: dict[Node, Sequence[Tensor]] = {}
        self._memo: dict[Hashable, Any] = {}
        self._current: Node | None = None
        for param, tensor in self._tensors.items():
            self.sizes.reveal(tensor, param.shape)

    def write(self) -> Graph:
        for node in self.function.nodes[len(self.function.params) :]:
            self._current = node
            self._visit(node)
        self._current = None
        # Only a step's result can be an output, and only once.
        free = {tensor for step in self.graph.steps for tensor in step.outputs}
        for node in self.function.outputs:
            tensor = self._tensors[node]
            if self.function.conditions and not self.graph.outputs:
                tensor = checked(self, tensor, self.function.conditions)
                free.add(tensor)
            self.graph.outputs.append(
                (tensor if tensor in free else self.op("Identity", tensor), node.tensor)
            )
            free.discard(tensor)
        return self.graph

    def _visit(self, node: Node) -> None:
        result = self._emitted(node)
        if isinstance(node.type, TensorType):
            assert isinstance(result, Tensor)
            self._tensors[node] = result
            self.sizes.reveal(result, node.shape)
            stands_for_floats = node in self.encodings and not node.is_const
            self.claim(Claim.EXACT, result, None if stands_for_floats else node.name)
            if is_layer(node):
                self.as_result_of(node, result)
        else:
            assert not isinstance(result, Tensor)
            self._results[node] = result
            for tensor, type in zip(result, node.type, strict=True):
                self.sizes.reveal(tensor, type.shape)

    def _emitted(self, node: Node) -> Tensor | Sequence[Tensor]:
        if node.is_const:
            return self.constant(node.value)
        if node.op is ITEM:
            result: Tensor = self._results[node.inputs[0]][node.attrs["index"]]
            return result
        try:
            if node.op not in EMITTERS:
                raise Error("ONNX has no such operator")
            fused = filter(None, (pattern(self, node) for pattern in PATTERNS[node.op]))
            return next(fused, None) or EMITTERS[node.op](self, node)
        except Error as problem:  # go on, so that one attempt names every such node
            self.model.refusals.append(f"{node.op.name} at {node.label!r} ({problem})")
            refused = Tensor("refused")
            return refused if isinstance(node.type, TensorType) else [refused] * len(node.type)

    def claim(self, reason: Claim, tensor: Tensor, name: str | None) -> None:
        if name:
            self.model.claims.append((reason, tensor, name))

    def as_result_of(self, layer: Node, tensor: Tensor) -> Tensor:
        """The tensor, which is to have the layer's name."""
        self.claim(Claim.LAYER, tensor, layer.origin and layer.origin.layer)
        return tensor

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def constant(self, value: Any, dtype: str | None = None, hint: str = "constant") -> Tensor:
        return Tensor(self._hint(hint), np.asarray(value, dtype))

    def tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Node):
            return self._tensors[operand]
        return operand if isinstance(operand, Tensor) else self.constant(operand)

    def op(self, op_type: str, *operands: Operand, **attrs: Any) -> Tensor:
        return self.op_with_results(op_type, 1, *operands, **attrs)[0]

    def op_with_results(
        self, op_type: str, count: int, /, *operands: Operand, **attrs: Any
    ) -> list[Tensor]:
        inputs = [None if operand is None else self.tensor(operand) for operand in operands]
        outputs = [Tensor(self._hint(op_type)) for _ in range(count)]
        origin = self._current.origin if self._current else None
        self.graph.steps.append(Step(op_type, inputs, outputs, attrs, origin))
        return outputs

    def cast(self, x: Operand, dtype: str) -> Tensor:
        return self.op("Cast", x, to=element_type(dtype))

    def _hint(self, what: str) -> str:
        return f"{self._current.label}/{what}" if self._current else what


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def like(node: Node, value: Any) -> Array:
    """A number in a node's element type."""
    return np.array(value, node.dtype)
