"""How pictures become a module's inputs. Saved modules and profiles keep it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from relayq.ir import Array, IRModule
from relayq.passes.quantization.attributes import PICTURES

CAMERA = "NHWC"
LAYOUTS = (CAMERA, "NCHW", "HWC", "CHW", "NHW", "NF")  # F is a grey picture, flattened


class Preparation(NamedTuple):
    """The model's input is `pixels[..., channels] * gain + offset`, with the axes of `layout`."""

    input: str
    layout: str
    channels: Sequence[int]
    gain: Array
    offset: Array
    options: Sequence[tuple[str, Any]]  # with which `relayq.data` does that, after any resizing
    description: str
    is_folded: bool = False  # the module does it, and its input is the pixels


def preparations_of(mod: IRModule) -> dict[str, Preparation]:
    """A cut may have taken an input away."""
    inputs = {param.label for param in mod.main.params}
    return {row[0]: Preparation(*row) for row in mod.attrs.get(PICTURES, ()) if row[0] in inputs}


def with_preparations(mod: IRModule, preparations: Iterable[Preparation]) -> IRModule:
    rows = {**preparations_of(mod), **{each.input: each for each in preparations}}
    return mod.with_attrs(**{PICTURES: tuple(map(tuple, rows.values()))}) if rows else mod
