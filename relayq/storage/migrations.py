"""Modules from files of earlier versions, in today's form."""

from __future__ import annotations

from collections.abc import Sequence

from relayq.ir import Array, IRModule
from relayq.ir.attributes import require_kinds
from relayq.ops.formats import FLOAT32
from relayq.passes.quantization.attributes import SOURCE_SCALES
from relayq.passes.quantization.recipe import Choice, with_choices
from relayq.passes.quantization.source_units import with_source_scales

_REASONS = "float_layers"
_VERSION_1 = {
    _REASONS: Sequence[tuple[str, str]],
    SOURCE_SCALES: Sequence[tuple[str, Array, Array | float]],
}


def from_version_1(saved: IRModule) -> IRModule:
    """It has reasons for float layers and no recipe, and may have scales in place of gains."""
    require_kinds(saved.attrs, _VERSION_1)
    mod = IRModule(saved.functions, {k: v for k, v in saved.attrs.items() if k not in _VERSION_1})
    if _REASONS in saved.attrs:
        mod = with_choices(mod, {name: Choice(FLOAT32, why) for name, why in saved.attrs[_REASONS]})
    return with_source_scales(mod, saved.attrs.get(SOURCE_SCALES, ()))
