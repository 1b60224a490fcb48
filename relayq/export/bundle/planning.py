"""The program that `relayq.build` would run for one set of shapes, made without loading it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from relayq.backend.compiled import lower
from relayq.backend.cpu import CpuKernels
from relayq.backend.schedule import Scheduler, runs_natively
from relayq.errors import Error, listed
from relayq.ir import ITEM, Dim, Function, Node, Symbolic, TensorType, dims, fixed, specialize
from relayq.kernels.cpu.isa import Isa
from relayq.passes.lowering.fuse import varying_nodes
from relayq.passes.quantization.bounds import Bounds, with_range_check
from relayq.passes.simplification import Simplify
from relayq.runtime.expressions import fixed_number
from relayq.runtime.program import Guard, Program, round_up
from relayq.runtime.shapes import Shapes, given_sizes

_REMEDY = (
    "take the part that has kernels with relayq.cut, or --cut-inputs and --cut-outputs, and do the "
    "rest in C"
)


class Planned(NamedTuple):
    program: Program
    checks_range: bool = False  # the first output is a range check's, and ends the workspace

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        """Those that the caller gets."""
        return self.all_outputs[self.checks_range :]

    @property
    def all_outputs(self) -> tuple[TensorType, ...]:
        return tuple(TensorType(map(fixed_number, x.shape), x.dtype) for x in self.program.outputs)

    @property
    def check_bytes(self) -> int:
        return fixed([self.all_outputs[0].size])[0] * 4 if self.checks_range else 0

    @property
    def workspace_bytes(self) -> int:
        return round_up(fixed_number(self.program.arena_bytes)) + round_up(self.check_bytes)


def plan(
    function: Function, sizes: dict[str, int], isa: Isa, threads: int, bounds: Sequence[Bounds] = ()
) -> Planned:
    function = with_range_check(function, bounds) if bounds else function
    device = CpuKernels(isa, threads)
    device.has_control = False
    # Sizes stay symbolic as long as they do in process, or float layers might fuse differently.
    lowered = lower(function, device)
    if _interpreted(lowered, device):
        sized = Simplify().run(specialize(function, sizes))
        _require_fixed_sizes(sized)
        lowered = lower(sized, device)
    if nodes := _interpreted(lowered, device):
        names = dict.fromkeys(f"{node.op.name} at {node.label!r}" for node in nodes)
        raise Error(
            f"a bundle has no interpreter, and there is no compiled kernel for "
            f"{listed(names, 10, str)}; {_REMEDY}"
        )
    _require_fixed_sizes(specialize(lowered, sizes))
    program = Scheduler(lowered, device, given=sizes).program()
    for guard in (each for each in program.body if isinstance(each, Guard)):
        raise guard.error({})
    return Planned(program, bool(bounds))


def _require_fixed_sizes(function: Function) -> None:
    """The inputs' sizes are fixed, so any symbol that is left comes from the data."""
    sources: dict[Dim, str] = {}
    for node in function.nodes:
        for kind in node.type if isinstance(node.type, tuple) else (node.type,):
            for dim in kind.shape:
                if isinstance(dim, Symbolic) and dim.name is not None:
                    sources.setdefault(dim, f"{node.op.name} at {node.label!r}")
    if sources:
        raise Error(
            f"a bundle is for one set of shapes, but the data decides a size in "
            f"{listed(dict.fromkeys(sources.values()), 3, str)}; {_REMEDY}"
        )


def _interpreted(function: Function, device: CpuKernels) -> list[Node]:
    varying = varying_nodes(function)
    computed = (n for n in function.nodes[len(function.params) :] if n in varying)
    return [node for node in computed if node.op is not ITEM and not runs_natively(node, device)]


def bind_shapes(function: Function, shape: Shapes | None) -> dict[str, int]:
    """A value for each symbolic size of the inputs."""
    sizes = given_sizes(function, shape)
    bound = {x.label: [dims.substitute(dim, sizes) for dim in x.shape] for x in function.params}
    if unbound := [
        f"{dim} (axis {axis} of {name!r})"
        for name, dimensions in bound.items()
        for axis, dim in enumerate(dimensions)
        if isinstance(dim, Symbolic)
    ]:
        raise Error(
            f"a bundle is for one set of shapes, but these sizes have no value: "
            f"{', '.join(unbound)}; give shape={{input: sizes}}, or --shape on the command line"
        )
    return sizes
