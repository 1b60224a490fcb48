"""The names of the processors that there are kernels for."""

from relayq.kernels.cpu.isa import INSTRUCTION_SETS, Isa
from relayq.kernels.cpu.isa32 import Armv7, Wasm
from relayq.kernels.mcu.cores import CORES

KINDS: dict[str, type[Isa]] = {f"cpu:{kind.name}": kind for kind in INSTRUCTION_SETS}
KINDS |= {"cpu:armv7": Armv7, "wasm32": Wasm}
BUNDLE_TARGETS = ("cpu", *KINDS, *CORES)
