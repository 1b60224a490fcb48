"""Passes from a simplified module to one whose every node is a kernel or a view."""

from relayq.passes.lowering.assignments import LowerAssignments
from relayq.passes.lowering.fuse import FuseOps
from relayq.passes.lowering.heads import GroupQueries
from relayq.passes.lowering.int4 import UnpackWeights
from relayq.passes.lowering.layout import ConvertLayout, PadNarrowInputs
from relayq.passes.lowering.masks import NarrowMasks
from relayq.passes.lowering.pools import SeparateMaxPools
from relayq.passes.lowering.rescales import LowerRescales
from relayq.passes.lowering.rotary import FuseRotary
from relayq.passes.lowering.rotations import LowerRotations
from relayq.passes.lowering.rows import ComputeUsedRows

__all__ = [
    "ComputeUsedRows",
    "ConvertLayout",
    "FuseOps",
    "FuseRotary",
    "GroupQueries",
    "LowerAssignments",
    "LowerRescales",
    "LowerRotations",
    "NarrowMasks",
    "PadNarrowInputs",
    "SeparateMaxPools",
    "UnpackWeights",
]
