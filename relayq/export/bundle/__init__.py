"""Ahead-of-time bundles: a model as an object file, a header and weights, to run from C."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from relayq.backend import thread_count
from relayq.errors import Error
from relayq.export.bundle.folder import write_bundle
from relayq.export.bundle.hosted import for_system
from relayq.export.bundle.microcontroller import for_microcontroller
from relayq.export.bundle.platforms import platform_for
from relayq.export.bundle.request import Limits, Request
from relayq.export.bundle.sizes import Sizing
from relayq.export.bundle.sources import Bundle, prefix_for
from relayq.host.files import PathLike, as_path
from relayq.ir import IRModule, verify
from relayq.kernels.mcu.cores import CORES
from relayq.passes.bind import BindParams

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
    """Write `NAME.o`, `NAME.h`, `NAME.weights.bin`, an example `main.c` and a `Makefile`.

    A new bundle replaces the old one of its name, but for a `main.c` or a `Makefile` that the user
    wrote or changed. Any other file in the way is an error. So are a size with neither a value nor
    a bound, and an operator with no compiled kernel.

    Args:
        name: Of the files, and the prefix of the C names: `mnist-8` gives `mnist_8_run`.
        shape: Fixes sizes: the only input's shape, or a dict of shapes by input and of values by
            the name of a size. Inputs that share a size need it given once.
        max_shape: Bounds the sizes that each call gives, in the same forms. A bound of 1 in an
            input's shape fixes that size.
        state: Maps outputs to the inputs that they feed, in place of the module's own pairs.
        target: `"cpu"` is all that relayq uses of this processor. Any machine can write for any
            other: the CPU targets of `build`, `"cpu:armv7"` (32-bit Linux with NEON and hard
            floats), `"wasm32"` (with SIMD), `"cortex-m0plus"`, `"cortex-m4"`, `"cortex-m7"`,
            `"cortex-m33"` and `"cortex-m55"`. `"cpu:generic"` is of the writer's architecture.
        system: `"linux"`, `"macos"` or `"windows"`; by default, this one.
        threads: The most that a call can use. More than 1 needs Linux.
        embed_weights: Puts them in the object, up to 1 GiB, and writes no file of them.
        integer_io: Leaves quantizing the inputs and dequantizing the outputs to the caller.
        float_abi: `"soft"` for a Cortex-M that lacks its FPU.
        ram: Refuses a model whose `ram_size` is more bytes than this, and writes nothing.
        flash: The same for `flash_size`.
        params: The weights of a float module.
    """
    path, limits = as_path(folder), Limits.of(ram, flash)
    request = Request(path, name, prefix_for(name), shape, max_shape, state, integer_io)
    threads, mod = thread_count(threads), verify(BindParams(params)(qmod))
    if isinstance(target, str) and target in CORES:
        if system is not None:
            raise Error(f"system for {target!r} must be left out, not {system!r}")
        made = for_microcontroller(mod, request, CORES[target], threads, float_abi)
    elif float_abi is None:
        made = for_system(mod, request, platform_for(target, system), threads, embed_weights)
    else:
        raise Error(f"float_abi is for the Cortex-M targets, not for {target!r}")
    limits.require(made)
    return dataclasses.replace(made.bundle, kept=write_bundle(path, name, made.files))
