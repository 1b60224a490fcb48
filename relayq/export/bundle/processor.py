"""The instructions that a bundle uses, and its check that the processor has them."""

from __future__ import annotations

import platform
from collections import defaultdict

from relayq.backend.targets import instruction_set
from relayq.errors import Error, suggest
from relayq.export.bundle.elf import ObjectFile, Section
from relayq.export.bundle.native import Body, Library, as_int
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.isa import INSTRUCTION_SETS, Isa
from relayq.runtime.abi import WORD
from relayq.runtime.features import ARM_FEATURES, CPUID_BITS, EAX, SAVED_REGISTERS, X86_ROUTINES

# What every processor of an architecture has.
_BASELINES = {"x86_64": "sse2", "aarch64": "neon"}


def isa_for(target: str) -> Isa:
    """A named target uses only what every processor of its kind has."""
    kinds = {f"cpu:{kind.name}": kind for kind in INSTRUCTION_SETS}
    known = ["cpu", *kinds]
    if target not in known:
        raise Error(f"a bundle's target is one of {known}, not {target!r}{suggest(target, known)}")
    if target == "cpu":
        return instruction_set(target)
    kind = kinds[target]
    return kind(tuple(sorted({*kind.required, _BASELINES[architecture_of(kind)]})))


def architecture_of(isa: Isa | type[Isa]) -> str:
    architecture = isa.architecture or platform.machine()
    if architecture not in _BASELINES or platform.system() != "Linux":
        raise Error(
            f"bundles are made on and for Linux on {' and '.join(_BASELINES)}; "
            f"this is {platform.system()} on {platform.machine()}"
        )
    return architecture


def add_processor_check(library: Library, file: ObjectFile, isa: Isa) -> None:
    """Define `relayq.processor_fits()`."""
    with library.function("relayq.ask_processor", 0) as v:
        if architecture_of(isa) == "aarch64":
            for feature in sorted(set(isa.features) - {_BASELINES["aarch64"]}):
                entry, bit, *_ = ARM_FEATURES[feature]
                v.leave_if(_lacks(v.invoke("getauxval", entry), 1 << bit), False)
        else:
            for name, code in X86_ROUTINES.items():
                file.define(name, Section.CODE, bytes.fromhex(code))
            _ask_x86(v, set(isa.features))
        v.leave(True)
    # In a virtual machine, `cpuid` takes longer than a small model does.
    file.define("relayq.known_to_fit", Section.VARIABLES, bytes(WORD))
    with library.function("relayq.processor_fits", 0) as v:
        known = v.address_of("relayq.known_to_fit")
        with v.when(v.get(known).equals(0)):
            v.leave_if(as_int(v.invoke("relayq.ask_processor")).equals(0), False)
            v.set(known, 0, True)
        v.leave(True)


def _ask_x86(v: Body, features: set[str]) -> None:
    saved = max((SAVED_REGISTERS.get(feature, 0) for feature in features), default=0)
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for feature in (features | {"osxsave"}) if saved else features:
        leaf, subleaf, register, bit = CPUID_BITS[feature]
        masks[leaf, subleaf, register] |= 1 << bit
    registers = v.scratch(16)

    def cpuid(leaf: int, subleaf: int, register: int) -> Value:
        v.invoke("relayq.cpuid", leaf, subleaf, registers)
        return v.load(registers + 4 * register, "uint32").cast("int64")

    # A leaf beyond the last answers with another's bits; a subleaf answers with zeros.
    last_leaf = cpuid(0, 0, EAX)
    for (leaf, subleaf, register), mask in sorted(masks.items()):
        v.leave_if((last_leaf < leaf) | _lacks(cpuid(leaf, subleaf, register), mask), False)
    if saved:
        v.leave_if(_lacks(v.invoke("relayq.xcr0"), saved), False)


def _lacks(bits: Value, wanted: int) -> Value:
    return ~(bits & wanted).equals(wanted)
