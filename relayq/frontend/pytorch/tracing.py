"""The settings under which PyTorch traces and exports, and its failures in a few lines."""

import inspect
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from relayq.errors import Error
from relayq.frontend.pytorch import internals

# The settings below are global, as are those of `torch.export` itself.
_LOCK = threading.RLock()
_LINES_SHOWN = 3
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_FAKE_QUANTIZE = (
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "fake_quantize_per_tensor_affine.tensor_qparams",
    "_fake_quantize_learnable_per_channel_affine",
    "_fake_quantize_learnable_per_tensor_affine",
)
_INTERNAL = (Path(torch.__file__).parent, Path(__file__).parent, Path(inspect.getfile(ExitStack)))


@contextmanager
def tracing() -> Iterator[None]:
    recurrent = [getattr(torch.ops.aten, name).input for name in _RECURRENT]
    layers_whole = internals.shapes_from(_recurrent_shapes, recurrent)
    # PyTorch finds these shapes by running the operator, which fixes every size.
    roundings = [internals.operator_named(f"aten::{name}") for name in _FAKE_QUANTIZE]
    alike = internals.shapes_from(lambda x, *_: torch.empty_like(x), roundings)
    with _LOCK, _quiet(), layers_whole, alike, torch.no_grad(), internals.one_is_a_size():
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log their progress, warn of their own internals and print failed graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _recurrent_shapes(data: Any, state: Any, *options: Any) -> tuple[Any, ...]:
    """PyTorch finds an LSTM's shapes by unrolling it, which fixes the sequence length.

    The exporter keeps these operators whole, so their shapes are all that it needs.
    """
    *_, bidirectional, _batch_first = options
    states = list(state) if isinstance(state, Sequence) else [state]
    if states[0].shape[2] != states[-1].shape[2]:
        raise Error("an LSTM with proj_size is not supported; use a Linear after the LSTM")
    width = states[0].shape[2] * (2 if bidirectional else 1)
    return data.new_empty((*data.shape[:2], width)), *(s.new_empty(s.shape) for s in states)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Raise an `Error` with the first cause, and the line of the module that met it."""
    try:
        yield
    except Exception as problem:  # the module's own code runs here, and may raise anything
        cause: BaseException = problem
        while cause.__cause__ is not None and not isinstance(cause, Error):
            cause = cause.__cause__
        if isinstance(cause, Error):
            raise Error(str(cause)) from problem
        raise Error(f"{what}: {_summary(cause)}{_place(cause)}") from problem


def _summary(cause: BaseException) -> str:
    if "DataDependent" in type(cause).__name__:
        return (
            "Python code depends on a tensor's values; write that with torch.where or torch.cond, "
            "or move it out of the module"
        )
    if "specialized it to be a constant" in str(cause):
        return (
            "the module fixes a size that dynamic_shapes makes dynamic; `len(x)`, `int(size)` and "
            "Python loops do that, and `x.shape[0]` does not"
        )
    if re.search(r"quantized nyi|classes\.quantized\.", str(cause)):
        return (
            "it has been converted to PyTorch's quantized tensors; pass it as it was before "
            "convert, convert_fx or quantize_dynamic"
        )
    frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
    if any(type(value) is PackedSequence for frame in frames for value in frame.f_locals.values()):
        return "packed sequences are not supported; give the recurrent layer the padded batch"
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    return f"{type(cause).__name__}: {' '.join(lines[:_LINES_SHOWN])}"


def _place(cause: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(cause.__traceback__)):
        if frame.line and not is_internal(frame.filename):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


def is_internal(filename: str) -> bool:
    """Whether code is part of the tracing machinery, and not of the module that is traced."""
    return any(map(Path(filename).is_relative_to, _INTERNAL))
