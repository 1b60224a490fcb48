"""relayq turns a trained float model into a fast, accurate int8 one.

mod, params = relayq.frontend.from_onnx("model.onnx")
model = relayq.build(relayq.quantize(mod, params, dataset))
"""

import importlib as _importlib
import types as _types

from relayq import analysis, construct, data, export, extend, frontend, nn, transform
from relayq.comparing import compare
from relayq.construct import *  # noqa: F403 - Relay's constructors: var, add, reshape, ...
from relayq.cutting import cut
from relayq.errors import AccuracyWarning, Error, PerformanceWarning
from relayq.ir import (
    Function,
    IRModule,
    TensorType,
    assert_structural_equal,
    const,
    parse,
    structural_equal,
)
from relayq.model import Model, build, create_executor
from relayq.passes.quantization.config import current_qconfig, qconfig
from relayq.passes.quantization.profiling.profile import Profile, load_profile
from relayq.quantization import profile, quantize
from relayq.report.layers import layers
from relayq.storage import load, save

__all__ = [
    "AccuracyWarning",
    "Error",
    "Function",
    "IRModule",
    "Model",
    "PerformanceWarning",
    "Profile",
    "TensorType",
    "analysis",
    "assert_structural_equal",
    "build",
    "compare",
    "const",
    "create_executor",
    "current_qconfig",
    "cut",
    "data",
    "export",
    "extend",
    "frontend",
    "layers",
    "load",
    "load_profile",
    "nn",
    "parse",
    "profile",
    "qconfig",
    "quantize",
    "save",
    "structural_equal",
    "transform",
]
__all__ += construct.__all__


def __getattr__(name: str) -> _types.ModuleType:
    if name == "onnx_backend":  # it needs `onnx`, which is slow to load
        return _importlib.import_module("relayq.onnx_backend")
    raise AttributeError(f"module 'relayq' has no attribute {name!r}")
