"""The most that one core can do: int8 dot products on registers, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass

from relayq.backend.objects import load_kernel
from relayq.backend.targets import instruction_set
from relayq.kernels.cpu.avx2_residuals import dot_small_bytes
from relayq.kernels.cpu.builder import DOT_BYTES, Builder, Variable
from relayq.kernels.cpu.isa import Avx2, NeonDot, NeonI8mm
from relayq.kernels.cpu.neon_bytes import block_product
from relayq.runtime import loader
from relayq.runtime.threads import NativeFunction

_CHAINS = 12  # independent sums: more than a dot product's latency times its ports


@dataclass(frozen=True)
class DotProducts:
    """`run(steps, 0, 0, 0)`. It gives a part of its sums, so that they must be computed."""

    def emit(self, v: Builder) -> None:
        steps = v.parameters[0]
        operand = steps.cast("int32").splat(v.isa.lanes)
        totals = [Variable(operand + chain) for chain in range(_CHAINS)]
        with v.loop(0, steps):
            for total in totals:
                if type(v.isa) is Avx2:  # a product of constants would be moved out of the loop
                    total.value = dot_small_bytes(total.value, [total.value], [operand])
                elif isinstance(v.isa, NeonI8mm):
                    total.value = block_product(total.value, operand, operand)
                else:
                    total.value = v.isa.dot(total.value, operand, operand)
        for total in totals:
            v.status.value |= total.value.lane(0).cast("int64")


def bare_products(macs: int, target: str) -> Callable[..., object] | None:
    """Does that many multiply-adds, on a processor with an instruction for byte products."""
    isa = instruction_set(target)
    if not isinstance(isa, Avx2 | NeonDot):
        return None
    run = NativeFunction(loader.address_of(load_kernel(DotProducts(), isa)))
    depth = 2 * DOT_BYTES if isinstance(isa, NeonI8mm) else DOT_BYTES
    steps = macs // (_CHAINS * isa.lanes * depth)
    return lambda *_: run(steps, 0, 0, 0)
