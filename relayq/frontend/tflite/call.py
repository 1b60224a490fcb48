"""What a converter is given, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from relayq import ops
from relayq.errors import Error
from relayq.frontend.builder import Builder
from relayq.frontend.tflite.graph import Operator
from relayq.ir import Array, Dim, Node
from relayq.ir.types import require

Convert: TypeAlias = Callable[..., Node | Sequence[Node]]


class Converter(NamedTuple):
    convert: Convert
    # It is given a quantized tensor's codes, and not the floats that they stand for, if this holds.
    takes_codes: Callable[[Operator], bool]


CONVERTERS: dict[str, Converter] = {}

# In the order of the schema's ActivationFunctionType.
_ACTIVATIONS: tuple[Callable[[Node], Node], ...] = (
    lambda x: x,
    ops.relu,
    lambda x: ops.clip(x, a_min=-1, a_max=1),
    lambda x: ops.clip(x, a_min=0, a_max=6),
    ops.tanh,
)


def converts(
    *kinds: str, takes_codes: Callable[[Operator], bool] = lambda operator: False
) -> Callable[[Convert], Convert]:
    """A converter takes the call, and then the operator's inputs. One that is absent is None."""

    def register(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(kinds, Converter(convert, takes_codes)))
        return convert

    return register


def shares_qparams(operator: Operator) -> bool:
    """Whether all its quantized tensors have the same single scale and zero point."""
    found = (x.scales for x in (*operator.inputs, *operator.outputs) if x and x.scales)
    return len({(x.scale.tobytes(), x.zero_point.tobytes(), x.scale.ndim) for x in found}) == 1


@dataclass
class Call:
    operator: Operator
    builder: Builder

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def activated(self, x: Node) -> Node:
        kind: int = self.option("FusedActivationFunction")
        require(0 <= kind < len(_ACTIVATIONS), f"its fused activation {kind} is not supported")
        return _ACTIVATIONS[kind](x)

    def numbers(self, x: Node) -> Array:
        if (value := self.builder.number(x)) is None:
            raise Error(f"{x.label!r} must be a constant")
        return value

    def ints(self, x: Node) -> list[int]:
        return list(map(int, self.numbers(x).ravel()))

    def sizes(self, x: Node) -> list[Dim]:
        """Constants, or what follows from the inputs' shapes."""
        elements = self.builder.elements(x)
        require(None not in elements, f"{x.label!r} must not depend on the data")
        return [size for size in elements if size is not None]
