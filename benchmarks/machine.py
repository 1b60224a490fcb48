"""What a benchmark ran on."""

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

_INT8_EXTENSIONS = ("avx2", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


@dataclass(frozen=True)
class Machine:
    processor: str
    extensions: list[str]
    cores: int | None
    versions: dict[str, str]

    def __str__(self) -> str:
        hardware = ", ".join([f"{self.cores} cores", *self.extensions])
        versions = ", ".join(map(" ".join, self.versions.items()))
        return f"{self.processor} ({hardware}); {versions}."


def this_machine(packages: Iterable[str]) -> Machine:
    """With the versions of those packages that are installed."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    processor = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:  # a virtual machine often hides all but the brand in the name
        processor += f", family {facts['cpu family']} model {facts['model']}"
    offered = facts.get("flags", facts.get("Features", "")).split()
    extensions = [flag for flag in _INT8_EXTENSIONS if flag in offered]
    versions = {"Python": platform.python_version()}
    for package in packages:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return Machine(processor, extensions, os.cpu_count(), versions)
