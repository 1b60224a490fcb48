"""What a target's name means on this machine."""

from relayq.backend.runnable import CUDA, REFERENCE
from relayq.errors import Error, suggest
from relayq.kernels.cpu.isa import INSTRUCTION_SETS, Isa
from relayq.runtime.features import DETECTABLE, host_features

TARGETS = ("cpu", *(f"cpu:{isa.name}" for isa in INSTRUCTION_SETS), CUDA, REFERENCE)


def instruction_set(target: str) -> Isa:
    if target not in TARGETS:
        raise Error(
            f"the target {target!r} is not one of {list(TARGETS)}{suggest(target, TARGETS)}"
        )
    features = host_features()
    for kind in INSTRUCTION_SETS:
        if target in ("cpu", f"cpu:{kind.name}") and kind.required <= features:
            return kind(tuple(sorted(kind.required | kind.optional & features)))
    missing = next(k.required - features for k in INSTRUCTION_SETS if target == f"cpu:{k.name}")
    if unknown := missing - DETECTABLE:
        raise Error(
            f"the target {target!r} needs {', '.join(sorted(unknown))}, which relayq cannot "
            "detect; add it to CPUID_BITS or ARM_FEATURES in relayq/runtime/features.py"
        )
    raise Error(
        f"the target {target!r} needs {', '.join(sorted(missing))}, which this processor lacks; "
        "use target='cpu'"
    )
