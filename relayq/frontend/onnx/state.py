"""The state of recurrent layers, as inputs and outputs of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from relayq.ir import Node

NEXT = "_next"  # ends the name of a state's output


@dataclass
class ExposedState:
    """The inputs and outputs that `expose_state` adds."""

    inputs: list[Node] = field(default_factory=list)
    outputs: dict[str, Node] = field(default_factory=dict)

    def pairs(self, outputs: Mapping[str, Node]) -> dict[str, str]:
        """For each new input, the one of the model's `outputs` that holds its next value."""
        names = {node: name for name, node in outputs.items()}
        finals = {x.label: self.outputs.get(x.label + NEXT) for x in self.inputs}
        return {names[final]: name for name, final in finals.items() if final}
