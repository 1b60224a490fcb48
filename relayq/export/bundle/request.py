"""What a user asks of a bundle for any target, and what its maker gives back."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from relayq.errors import Error
from relayq.export.bundle import tensors
from relayq.export.bundle.sizes import Sizing, fixed_sizes
from relayq.export.bundle.sources import Bundle
from relayq.export.bundle.state import require_fit
from relayq.ir import IRModule
from relayq.passes.quantization.bounds import Bounds, bounds_of
from relayq.runtime.state import Pair, pairs_of, with_state


class Request(NamedTuple):
    folder: Path
    name: str
    prefix: str
    shape: Sizing | None
    max_shape: Sizing | None
    state: Mapping[str, str] | None
    integer_io: bool

    def prepared(
        self, mod: IRModule
    ) -> tuple[IRModule, tensors.Interface, Sequence[Bounds], tuple[Pair, ...]]:
        """With its interface, the ranges that its inputs are held to, and its state."""
        mod = _with_usable_state(mod, self.shape, self.state)
        interface = (tensors.without_conversions if self.integer_io else tensors.as_it_is)(mod)
        pairs = tensors.state_of(mod, interface)
        if self.state and not pairs:
            raise Error(
                "integer inputs and outputs leave out conversions that the state passes through; "
                "give only one of state and integer_io"
            )
        return mod, interface, () if self.integer_io else bounds_of(mod), pairs


def _with_usable_state(
    mod: IRModule, shape: Sizing | None, state: Mapping[str, str] | None
) -> IRModule:
    """A module's own state that does not fit these shapes can still be passed by hand."""
    mod, sizes = with_state(mod, state), fixed_sizes(mod.main, shape)
    try:
        require_fit(mod.main, pairs_of(mod), sizes)
    except Error:
        if state is not None:
            raise
        return with_state(mod, {})
    return mod


class Made(NamedTuple):
    bundle: Bundle
    files: dict[str, bytes]
    peak: str  # the layer that needs most of the workspace


class Limits(NamedTuple):
    ram: int | None
    flash: int | None

    @staticmethod
    def of(ram: int | None, flash: int | None) -> Limits:
        for name, limit in ("ram", ram), ("flash", flash):
            is_count = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
            if limit is not None and not (is_count and limit > 0):
                raise Error(f"{name} must be a positive number of bytes, not {limit!r}")
        return Limits(ram, flash)

    def require(self, made: Made) -> None:
        bundle = made.bundle
        if self.ram is not None and bundle.ram_size > self.ram:
            peak = f", with its peak at {made.peak!r}" * bool(made.peak)
            raise Error(
                f"the model needs {bundle.ram_size:,} bytes of RAM, and ram is {self.ram:,}: "
                f"{bundle.workspace_size:,} for its workspace{peak}, and the rest for its inputs "
                "and outputs"
            )
        if self.flash is not None and bundle.flash_size > self.flash:
            raise Error(
                f"the model needs {bundle.flash_size:,} bytes of flash, and flash is "
                f"{self.flash:,}: {bundle.code_size:,} for its code, and the rest for its weights"
            )
