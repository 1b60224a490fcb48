"""The TensorFlow Lite front end. Its schema is loaded by the first call, not by this import."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from relayq.errors import require_extra
from relayq.host import file_kinds
from relayq.ir import Array, IRModule


def from_tflite(
    model: str | os.PathLike[str] | bytes,
    shape: Mapping[str, Sequence[int | str | None]] | None = None,
) -> tuple[IRModule, dict[str, Array]]:
    """Import a `.tflite` file as a module and its weights. An int8 file keeps its own scales.

    `shape` maps input names to shapes, in place of the file's. A string is a symbolic size.
    """
    with file_kinds.expecting(file_kinds.TFLITE, model):
        require_extra("from_tflite", "tflite", "tflite")
        from relayq.frontend.tflite.importer import import_model  # noqa: PLC0415 - it needs the extra

        return import_model(model, shape or {})
