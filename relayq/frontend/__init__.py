"""Models in."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from relayq.frontend.mxnet import from_mxnet
from relayq.frontend.pytorch import from_pytorch
from relayq.frontend.tflite import from_tflite
from relayq.frontend.transformers import from_transformers
from relayq.host import file_kinds
from relayq.ir import Array, IRModule

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["from_mxnet", "from_onnx", "from_pytorch", "from_tflite", "from_transformers"]


def from_onnx(
    model: str | os.PathLike[str] | bytes | ModelProto,
    shape: Mapping[str, Sequence[int | str | None]] | None = None,
    *,
    expose_state: bool = False,
) -> tuple[IRModule, dict[str, Array]]:
    """Import an ONNX model as a module and its weights.

    `shape` maps input names to shapes; without it, symbolic dimensions stay symbolic.
    `expose_state` makes the state of each RNN, GRU and LSTM an input and an output.
    """
    from relayq.frontend.onnx import import_model  # noqa: PLC0415 - `onnx` is slow to load

    with file_kinds.expecting(file_kinds.ONNX, model):
        return import_model(model, shape, expose_state=expose_state)
