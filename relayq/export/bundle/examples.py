"""Which example program a bundle gets, and what its templates need to know of the target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from relayq.backend import overlap
from relayq.export.bundle.platforms import MACOS, WEB, WINDOWS, Platform
from relayq.kernels.mcu.cores import Core
from relayq.runtime.program import ALIGNMENT

# QEMU has no board for most cores, but each of these two runs the code of several.
_OLDER_BOARD, _NEWER_BOARD = "mps2-an386", "mps3-an547"
_OLDER_CORES = ("cortex-m0plus", "cortex-m4")


class Example(NamedTuple):
    templates: tuple[str, ...]
    fields: Mapping[str, object]


def on_board(core: Core, float_abi: str) -> Example:
    files = ("main.c", "board.c", "board.ld", "Makefile")
    fields = {
        "platform": core.name,
        "alignment": overlap.ALIGNMENT,
        "board": _OLDER_BOARD if core.name in _OLDER_CORES else _NEWER_BOARD,
        "float_abi": float_abi,
    }
    return Example(tuple(f"board/{file}" for file in files), fields)


def on_platform(platform: Platform, threads: int) -> Example:
    fields: dict[str, object] = {"platform": platform, "alignment": ALIGNMENT}
    if platform.system == WEB:
        return Example(("wasm/main.mjs", "wasm/Makefile"), fields)
    # A part of what its compiler prints for `-dumpmachine`, and the name of a cross compiler.
    machine, flags = platform.architecture, " -pthread" * (threads > 1)
    compiler = f"{machine}-linux-gnu{'eabihf' * (machine == 'arm')}-gcc"
    if platform.system == WINDOWS:
        machine, compiler = f"{machine}-w64", f"{machine}-w64-mingw32-gcc"
    elif platform.system == MACOS:
        compiler, flags = "", f" -arch {platform.triple.partition('-')[0]}"
    suffix = ".exe" * (platform.system == WINDOWS)
    fields |= {"machine": machine, "cross_compiler": compiler, "flags": flags, "suffix": suffix}
    return Example(("main.c", "Makefile"), fields)
