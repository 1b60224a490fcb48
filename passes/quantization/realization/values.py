"""The integer forms that a float tensor takes while a graph is being realized."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, const
from relayq.passes.quantization.scales import QParams, Range
from relayq.passes.quantization.weights import Weights

UNLIMITED: Range = (-math.inf, math.inf)


class Codes(NamedTuple):
    """A uint8 tensor with a static scale."""

    node: Node
    qparams: QParams

    @property
    def grid(self) -> QParams:
        """A public name for the same, which users' realize rules rely on."""
        return self.qparams


class Wide(NamedTuple):
    """An int16 tensor with a static scale. Only layers read one."""

    node: Node
    qparams: QParams


class Rows(NamedTuple):
    """A uint8 tensor whose rows, pixels or samples have scales and zero points of their own."""

    codes: Node
    scale: Node
    zero_point: Node


class Term(NamedTuple):
    """`(node - zero_point) * scale`, where the difference is between `low` and `high`."""

    node: Node
    zero_point: int
    scale: Array  # float64; it broadcasts against the node
    low: int
    high: int

    @staticmethod
    def of(codes: Codes) -> Term:
        zero_point, scale = codes.qparams.zero_point, np.asarray(codes.qparams.scale, np.float64)
        return Term(codes.node, zero_point, scale, -zero_point, 255 - zero_point)

    @property
    def reach(self) -> int:
        return max(-self.low, self.high)

    def centred(self) -> Node:
        wide = self.node if self.node.dtype == "int32" else ops.cast(self.node, dtype="int32")
        return ops.subtract(wide, const(self.zero_point, "int32")) if self.zero_point else wide


class Accumulator(NamedTuple):
    """A layer whose weights are not rounded yet: their final scales depend on what reads it."""

    layer: Node  # the annotated float node
    data: Codes | Wide | Rows
    weights: Weights


@dataclass(frozen=True, eq=False)
class Sum:
    """`clip(accumulator + terms + offset, *limits) * gain`: what one `qnn.requantize` computes."""

    accumulator: Accumulator | None = None
    terms: tuple[Term, ...] = ()
    offset: Array = field(default_factory=lambda: np.zeros(()))
    limits: Range = UNLIMITED
    # Positive, for each channel. Only a sum that is rounded next has one, and its limits are
    # then zero or infinite, so that they hold before the gain or after it.
    gain: Array | None = None


# A node stands for itself: a float tensor, or one that quantization leaves alone.
Value: TypeAlias = Node | Codes | Wide | Rows | Sum
