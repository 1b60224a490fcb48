"""The rows of a comparison, and their cells as text."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from relayq.ir import Array
from relayq.report.layers import LayerRow
from relayq.report.text import scale_text

OUTPUT_HEADING = ("output", "type", "SQNR dB", "largest error", "equal", "calls of another size")
LAYER_HEADING = (
    "layer",
    "operator",
    "precision",
    "input scale",
    "zero point",
    "weight scale",
    "clipped",
    "own dB",
    "so far dB",
)


class Histogram(NamedTuple):
    """The values that are not zero, in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: Array


@dataclass(frozen=True, eq=False)
class LayerError(LayerRow):
    """A row of `relayq.layers`, with its errors. None is a figure that cannot be measured."""

    input_tensor: str | None = None  # its name, for `cut`
    input_range: tuple[float, float] | None = None  # what the input's codes can hold
    clipped: float | None = None  # the share of the float model's values that do not fit
    own_sqnr_db: float | None = None  # given exact inputs
    accumulated_sqnr_db: float | None = None
    tensor: str | None = None  # where both were measured
    measured_with: tuple[str, ...] = ()  # other layers whose error is part of `own_sqnr_db`
    histogram: Histogram | None = field(default=None, repr=False)  # of its float input

    def cells(self) -> tuple[str | None, ...]:
        return (
            self.name,
            self.op,
            self.precision,
            self.input_scale_text,
            None if self.input_zero_point is None else str(self.input_zero_point),
            None if self.weight_scale is None else scale_text(self.weight_scale),
            share_text(self.clipped),
            decibel_text(self.own_sqnr_db),
            decibel_text(self.accumulated_sqnr_db),
        )

    @property
    def remarks(self) -> tuple[str, ...]:
        """The reason for its precision, and what a reader must know of its figures."""
        if self.tensor is None:
            return self.reason, "No tensor after it has a match in the float model."
        if not self.measured_with:
            return (self.reason,)
        others = listing(self.measured_with)
        return self.reason, f"Its own error is measured together with that of {others}."

    @property
    def remark(self) -> str:
        return " ".join(self.remarks)


@dataclass(frozen=True)
class OutputError:
    """Real values have an SQNR and a largest error; classes and indices, a share that is equal."""

    name: str
    dtype: str
    sqnr_db: float | None
    max_error: float | None
    agreement: float | None
    resized: int  # calls that are left out, because the two results differ in shape
    top1_agreement: float | None = None  # where each sample has one vector of scores

    def cells(self) -> tuple[str | None, ...]:
        largest = None if self.max_error is None else f"{self.max_error:.3g}"
        figures = (decibel_text(self.sqnr_db), largest, share_text(self.agreement))
        return self.name, self.dtype, *figures, str(self.resized) if self.resized else None


def decibel_text(sqnr_db: float | None) -> str | None:
    if sqnr_db is None:
        return None
    return "exact" if sqnr_db == math.inf else f"{sqnr_db:.1f}"


def share_text(share: float | None) -> str | None:
    """A share is shown as none or as all only if it is."""
    if share is None:
        return None
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.01%" if share < 1e-4 else f"{min(share, 0.9999):.2%}"


def listing(names: tuple[str, ...] | list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
