"""All that lowering and scheduling need to know about the machine that will run a program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from relayq.ir import Array, Node
from relayq.kernels.common.kernel import Kernel, Launch
from relayq.passes.base import Pass
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import Size
from relayq.runtime.program import Program
from relayq.runtime.shapes import KnownSizes
from relayq.runtime.views import View

# A program that is ready to run. It takes the sizes known around it, if any, and adds those that
# it reveals. Given a list, it also records the time of each step.
Plan: TypeAlias = Callable[[Sequence[Array], KnownSizes | None, list[StepTime] | None], list[Array]]


class Abilities(Protocol):
    """What lowering asks."""

    layout_passes: Sequence[Pass]  # its own, to run once layers are channels-last

    def kernel_for(self, node: Node) -> object | None: ...

    def has_formula(self, node: Node) -> bool:
        """Whether an elementwise node can be part of an epilogue."""


class Device(Abilities, Protocol):
    """One belongs to each model, and owns the model's working memory."""

    threads: int
    has_control: bool  # whether its programs can branch, loop, and extend their inputs

    def kernel_for(self, node: Node) -> Callable[..., Kernel] | None:
        """What makes the node's kernel, from the node and `constants`, if it has one."""

    def copy_launches(self, source: View, target: View) -> Iterable[Launch]: ...

    def count_launch(self, first: Size, target: View) -> Launch:
        """Fills a dense tensor of int64 with `first` and the numbers after it."""

    def link(self, program: Program) -> Plan: ...

    def to_host(self, array: Array) -> Array:
        """An input, in memory that the interpreter can read."""
