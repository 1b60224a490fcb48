"""Where a bundle that is not for a microcontroller runs: its instructions and its system."""

from __future__ import annotations

from typing import NamedTuple

from relayq.backend.targets import instruction_set
from relayq.errors import Error, suggest
from relayq.host import system as host
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.targets import BUNDLE_TARGETS, KINDS

LINUX, MACOS, WINDOWS, WEB = "linux", "macos", "windows", ""
_TRIPLES = {
    ("x86_64", LINUX): "x86_64-unknown-linux-gnu",
    ("x86_64", MACOS): "x86_64-apple-macosx11",
    ("x86_64", WINDOWS): "x86_64-pc-windows-msvc",
    ("aarch64", LINUX): "aarch64-unknown-linux-gnu",
    ("aarch64", MACOS): "arm64-apple-macosx11",
    ("aarch64", WINDOWS): "aarch64-pc-windows-msvc",
    ("arm", LINUX): "armv7-unknown-linux-gnueabihf",
    ("wasm32", WEB): "wasm32-unknown-unknown",
}
# What every processor of an architecture has.
_BASELINES = {"x86_64": ("sse2",), "aarch64": ("neon",), "arm": ("vfp3d16",), "wasm32": ()}
_SYSTEM_NAMES = {LINUX: "Linux", MACOS: "macOS", WINDOWS: "Windows"}


class Platform(NamedTuple):
    isa: Isa
    architecture: str
    system: str

    @property
    def triple(self) -> str:
        return _TRIPLES[self.architecture, self.system]

    @property
    def baseline(self) -> tuple[str, ...]:
        """WebAssembly has one set of features for a whole module."""
        return _BASELINES[self.architecture] or self.isa.features

    @property
    def pointer_bytes(self) -> int:
        return 8 if self.architecture.endswith("64") else 4

    def __str__(self) -> str:
        return " on ".join(filter(None, (_SYSTEM_NAMES.get(self.system), self.architecture)))


def platform_for(target: str, system: str | None = None) -> Platform:
    """A named target uses only what every processor of its kind has."""
    if target not in BUNDLE_TARGETS:
        known = list(BUNDLE_TARGETS)
        raise Error(f"a bundle's target is one of {known}, not {target!r}{suggest(target, known)}")
    kind = KINDS.get(target, Isa)
    architecture = kind.architecture or host.architecture()
    systems = [each for known, each in _TRIPLES if known == architecture]
    if not systems:
        raise Error(f"there are no bundles for this machine's {architecture}; name a target")
    if system is None:
        own = WINDOWS if host.IS_WINDOWS else MACOS if host.IS_MACOS else LINUX
        system = own if own in systems else systems[0]
    elif system not in systems:
        choices = " or ".join(map(repr, systems)) if any(systems) else "left out"
        raise Error(f"system for {target!r} must be {choices}, not {system!r}")
    features = tuple(sorted({*kind.required, *_BASELINES[architecture]}))
    isa = instruction_set(target) if target == "cpu" else kind(features)
    return Platform(isa, architecture, system)
