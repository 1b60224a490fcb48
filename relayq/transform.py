"""Every pass, as a callable from a module to a module."""

from relayq.api.quantization import Annotate, Calibrate
from relayq.passes.base import Sequential
from relayq.passes.bind import BindParams
from relayq.passes.lowering import (
    ComputeUsedRows,
    ConvertLayout,
    FuseOps,
    LowerAssignments,
    LowerRescales,
    PadNarrowInputs,
)
from relayq.passes.quantization.realization.realize import Realize
from relayq.passes.simplification import (
    DeadCodeElimination,
    EliminateCommonSubexpr,
    FoldConstant,
    FoldScaleAxis,
    Simplify,
    SimplifyExpr,
    SimplifyInference,
)
from relayq.tuning.methods.standalone import CorrectBias, Equalize, RoundWeights, Smooth

__all__ = [
    "Annotate",
    "BindParams",
    "Calibrate",
    "ComputeUsedRows",
    "ConvertLayout",
    "CorrectBias",
    "DeadCodeElimination",
    "EliminateCommonSubexpr",
    "Equalize",
    "FoldConstant",
    "FoldScaleAxis",
    "FuseOps",
    "LowerAssignments",
    "LowerRescales",
    "PadNarrowInputs",
    "Realize",
    "RoundWeights",
    "Sequential",
    "Simplify",
    "SimplifyExpr",
    "SimplifyInference",
    "Smooth",
]
