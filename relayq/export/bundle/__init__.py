"""Ahead-of-time bundles: a model as an object file, a header and weights, to run from C."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from relayq.errors import Error
from relayq.export.bundle.folder import write_bundle
from relayq.export.bundle.hosted import for_system
from relayq.export.bundle.microcontroller import for_core
from relayq.export.bundle.platforms import platform_for
from relayq.export.bundle.request import Limits, Request
from relayq.export.bundle.sizes import Sizing
from relayq.export.bundle.sources import Bundle, prefix_for
from relayq.ir import IRModule, verify
from relayq.kernels.mcu.cores import CORES
from relayq.passes.bind import BindParams
from relayq.runtime.files import PathLike, as_path
from relayq.runtime.limits import thread_count

__all__ = ["Bundle", "to_bundle"]


def to_bundle(
    qmod: IRModule,
    folder: PathLike,
    *,
    name: str = "model",
    shape: Sizing | None = None,
    max_shape: Sizing | None = None,
    state: Mapping[str, str] | None = None,
    target: str = "cpu",
    system: str | None = None,
    threads: int = 1,
    embed_weights: bool = False,
    integer_io: bool = False,
    float_abi: str | None = None,
    ram: int | None = None,
    flash: int | None = None,
    params: Mapping[str, Any] | None = None,
) -> Bundle:
    """Write `NAME.o`, `NAME.h`, `NAME.weights.bin`, `main.c` and a `Makefile`.

    The last two stay as they are if the user wrote or changed them.

    `shape` fixes the inputs' symbolic sizes, and `max_shape` bounds those that each call gives.
    `state` maps outputs to the inputs that they feed, in place of the module's own pairs.
    `system` is "linux", "macos" or "windows"; by default it is this one.
    `threads` is the most that a call can use.
    `integer_io` leaves quantizing the inputs and dequantizing the outputs to the caller.
    `float_abi` is "soft" for a Cortex-M that lacks its FPU.
    `ram` and `flash` are limits in bytes.
    `params` are the weights of a float module.
    """
    path, limits = as_path(folder), Limits.of(ram, flash)
    request = Request(path, name, prefix_for(name), shape, max_shape, state, integer_io)
    threads, mod = thread_count(threads), verify(BindParams(params)(qmod))
    if isinstance(target, str) and target in CORES:
        if system is not None:
            raise Error(f"system for {target!r} must be left out, not {system!r}")
        made = for_core(mod, request, CORES[target], threads, float_abi)
    elif float_abi is None:
        made = for_system(mod, request, platform_for(target, system), threads, embed_weights)
    else:
        raise Error(f"float_abi is for the Cortex-M targets, not for {target!r}")
    limits.require(made)
    return dataclasses.replace(made.bundle, kept=write_bundle(path, name, made.files))
