"""A bundle's check that the processor has its instructions."""

from __future__ import annotations

from collections import defaultdict

from relayq.export.bundle.native import Body, Library, as_int
from relayq.export.bundle.platforms import MACOS, WINDOWS, Platform
from relayq.kernels.common.values import Value
from relayq.runtime.abi import WORD
from relayq.runtime.features import (
    ARM_FEATURES,
    AT_HWCAP,
    CPUID_BITS,
    EAX,
    SAVED_REGISTERS,
    X86_ROUTINES,
)

_ARMV7_NEON_BIT = 12


def add_processor_check(library: Library, platform: Platform) -> None:
    """Define `relayq.processor_fits()`. WebAssembly is checked as it is loaded."""
    features = platform.isa.features
    with library.function("relayq.ask_processor", 0) as v:
        if platform.architecture == "x86_64":
            for name, code in X86_ROUTINES.items():
                library.define_code(name, bytes.fromhex(code), 3)
            _ask_x86(v, set(features))
        elif platform.architecture == "aarch64":
            for feature in (x for x in features if x not in platform.baseline):
                v.leave_if(_arm_lacks(v, library, feature, platform.system), False)
        elif platform.architecture == "arm":
            v.leave_if(_lacks(v.invoke("getauxval", AT_HWCAP), 1 << _ARMV7_NEON_BIT), False)
        v.leave(True)
    # In a virtual machine, `cpuid` takes longer than a small model does.
    library.define("relayq.known_to_fit", bytes(WORD), is_variable=True)
    with library.function("relayq.processor_fits", 0) as v:
        known = v.address_of("relayq.known_to_fit")
        with v.when(v.get(known).equals(0)):
            v.leave_if(as_int(v.invoke("relayq.ask_processor")).equals(0), False)
            v.set(known, 0, True)
        v.leave(True)


def _arm_lacks(v: Body, library: Library, name: str, system: str) -> Value:
    feature = ARM_FEATURES[name]
    if system == WINDOWS:
        return as_int(v.invoke("IsProcessorFeaturePresent", feature.windows)).equals(0)
    if system != MACOS:
        return _lacks(v.invoke("getauxval", feature.entry), 1 << feature.bit)
    library.define(f"relayq.{name}", feature.sysctl + b"\0")
    v.store_words(answer := v.scratch(2 * WORD), [0, WORD])
    v.invoke("sysctlbyname", v.address_of(f"relayq.{name}"), answer, answer + WORD, 0, 0)
    return v.load(answer).equals(0)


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
        v.leave_if(_lacks(v.invoke("relayq.xcr0", 0, 0, 0), saved), False)


def _lacks(bits: Value, wanted: int) -> Value:
    return ~(bits & wanted).equals(wanted)
