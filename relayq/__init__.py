"""relayq turns a trained float model into a fast, accurate int8 one.

mod, params = relayq.frontend.from_onnx("model.onnx")
model = relayq.build(relayq.quantize(mod, params, dataset))
"""

import importlib as _importlib
import typing as _typing

from relayq import errors, frontend
from relayq.api.model import Model, build, create_executor
from relayq.api.stream import Stream
from relayq.errors import AccuracyWarning, Error, PerformanceWarning
from relayq.frontend.relay import tensors as _tensors
from relayq.frontend.relay.tensors import *  # noqa: F403 - var, add, reshape, ...
from relayq.host.system import IMPORTING as _IMPORTING
from relayq.ir import (
    Function,
    IRModule,
    TensorType,
    assert_structural_equal,
    const,
    parse,
    structural_equal,
)
from relayq.storage import load, save

__version__ = "0.1.0"

# A process that only loads and runs a model does not wait for the rest.
_LATE_MODULES = ("analysis", "data", "export", "extend", "nn", "onnx_backend", "transform")
_LATE_NAMES = {
    "compare": "api.comparing",
    "cut": "api.cutting",
    "current_qconfig": "passes.quantization.config",
    "qconfig": "passes.quantization.config",
    "Profile": "passes.quantization.profiling.profile",
    "load_profile": "passes.quantization.profiling.profile",
    "accuracy": "api.quantization",
    "profile": "api.quantization",
    "quantize": "api.quantization",
    "layers": "report.layers",
    "generate": "language",
    "Tokenizer": "language",
}
if _typing.TYPE_CHECKING:
    from relayq import analysis, data, export, extend, nn, onnx_backend, transform
    from relayq.api.comparing import compare
    from relayq.api.cutting import cut
    from relayq.api.quantization import accuracy, profile, quantize
    from relayq.language import Tokenizer, generate
    from relayq.passes.quantization.config import current_qconfig, qconfig
    from relayq.passes.quantization.profiling.profile import Profile, load_profile
    from relayq.report.layers import layers

__all__ = [
    "AccuracyWarning",
    "Error",
    "Function",
    "IRModule",
    "Model",
    "PerformanceWarning",
    "Profile",
    "Stream",
    "TensorType",
    "Tokenizer",
    "accuracy",
    "analysis",
    "assert_structural_equal",
    "build",
    "compare",
    "const",
    "create_executor",
    "current_qconfig",
    "cut",
    "data",
    "errors",
    "export",
    "extend",
    "frontend",
    "generate",
    "layers",
    "load",
    "load_profile",
    "nn",
    "onnx_backend",
    "parse",
    "profile",
    "qconfig",
    "quantize",
    "save",
    "structural_equal",
    "transform",
]
__all__ += _tensors.__all__


def __getattr__(name: str) -> object:
    if name not in (*_LATE_MODULES, *_LATE_NAMES):
        raise AttributeError(f"module 'relayq' has no attribute {name!r}")
    with _IMPORTING:
        module = _importlib.import_module(f"relayq.{_LATE_NAMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _LATE_NAMES else module)


def __dir__() -> list[str]:
    """Without the private packages, which importing has made attributes of this one."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
