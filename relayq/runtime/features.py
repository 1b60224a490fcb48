"""The instructions that this processor has, in LLVM's names."""

import ctypes
import functools
from typing import NamedTuple

from relayq.host import system, windows

EAX, EBX, ECX, EDX = range(4)
# Where `cpuid` reports a feature: the leaf, the subleaf, the register and the bit.
CPUID_BITS = {
    "sse2": (1, 0, EDX, 26),
    "fma": (1, 0, ECX, 12),
    "sse4.1": (1, 0, ECX, 19),
    "osxsave": (1, 0, ECX, 27),
    "f16c": (1, 0, ECX, 29),
    "avx2": (7, 0, EBX, 5),
    "bmi2": (7, 0, EBX, 8),
    "avx512f": (7, 0, EBX, 16),
    "avx512dq": (7, 0, EBX, 17),
    "avx512bw": (7, 0, EBX, 30),
    "avx512vl": (7, 0, EBX, 31),
    "avx512vbmi": (7, 0, ECX, 1),
    "avx512vnni": (7, 0, ECX, 11),
    "avxvnni": (7, 1, EAX, 4),
}
# The registers that the operating system must save for a feature, as bits of XCR0.
SAVED_REGISTERS = {"fma": 0x06, "f16c": 0x06, "avx2": 0x06, "avx512f": 0xE6}

# LLVM offers `cpuid` only as inline assembly, which llvmlite cannot parse for another machine.
X86_ROUTINES = {
    "relayq.cpuid": (  # (leaf, subleaf, address of four registers)
        "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
        "0fa2"  # cpuid
        "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
        "5b c3"  # pop rbx; ret
    ),
    "relayq.xcr0": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
}

AT_HWCAP, AT_HWCAP2 = 16, 26


class ArmFeature(NamedTuple):
    """Where each system reports it. Only the system may read the registers that tell."""

    entry: int  # of Linux's auxiliary vector
    bit: int
    sysctl: bytes  # on macOS
    windows: int  # for `IsProcessorFeaturePresent`


# Beyond "neon", which every processor of the architecture has.
ARM_FEATURES = {
    "dotprod": ArmFeature(AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ArmFeature(AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM", 66),
}
DETECTABLE = frozenset({*CPUID_BITS, *ARM_FEATURES, "neon"})


@functools.cache
def host_features() -> frozenset[str]:
    if system.architecture() == "aarch64":  # LLVM does not report these
        return frozenset({"neon", *(name for name, x in ARM_FEATURES.items() if _arm_has(x))})
    return _ask_x86() if system.IS_LINUX_ON_X86 else _ask_llvm()


def _arm_has(feature: ArmFeature) -> bool:
    if system.IS_WINDOWS:
        return windows.has_processor_feature(feature.windows)
    if system.IS_MACOS:
        answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
        places = ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(feature.sysctl, *places)
        return bool(answer.value)
    if not (address := system.c_function("getauxval")):
        return False
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(address)
    return bool(getauxval(feature.entry) >> feature.bit & 1)


def _ask_x86() -> frozenset[str]:
    """Of the processor itself: an emulator's or a debugger's may have less than the system's."""
    routine = ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_void_p] * 3)
    cpuid, xcr0 = (routine(system.executable_copy(bytes.fromhex(c))) for c in X86_ROUTINES.values())

    def registers(leaf: int, subleaf: int) -> list[int]:
        answer = (ctypes.c_uint32 * 4)()
        cpuid(leaf, subleaf, answer)
        return list(answer)

    last_leaf = registers(0, 0)[EAX]
    offered = {
        feature
        for feature, (leaf, subleaf, register, bit) in CPUID_BITS.items()
        if leaf <= last_leaf and registers(leaf, subleaf)[register] >> bit & 1
    }
    saved = xcr0(0, 0, 0) if "osxsave" in offered else 0
    return frozenset(feature for feature in offered if not SAVED_REGISTERS.get(feature, 0) & ~saved)


def _ask_llvm() -> frozenset[str]:
    import llvmlite.binding as llvm  # noqa: PLC0415 - large, and seldom needed

    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot tell on every system; the portable path needs none
        return frozenset()
