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
    """A row of `relayq.layers`, with its errors. None is a figure that cannot be measured.

    Attributes:
        own_sqnr_db: Of its result, given the float model's input.
        accumulated_sqnr_db: Of the same result, as the quantized model computes it.
        clipped: The share of the float model's values that the input's codes cannot hold.
        input_range: What those codes can hold, where one fixed range covers them all.
        input_tensor: The input's name, for `cut`.
        tensor: Where the errors were measured.
        measured_with: Other layers whose error is part of `own_sqnr_db`.
        histogram: `low`, `high`, and 64 `counts` of the input's values that are not zero.
    """

    input_tensor: str | None = None
    input_range: tuple[float, float] | None = None
    clipped: float | None = None
    own_sqnr_db: float | None = None
    accumulated_sqnr_db: float | None = None
    tensor: str | None = None
    measured_with: tuple[str, ...] = ()
    histogram: Histogram | None = field(default=None, repr=False)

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
    """An output's errors.

    Attributes:
        name: As in the quantized model.
        dtype: The same.
        sqnr_db: For real values, and for codes that stand for them.
        max_error: The same.
        agreement: For classes and indices: the share that equals the float model's.
        top1_agreement: For scores: the share of samples whose best is the float model's.
        resized: The calls left out because the results differ in shape, as a detector's can.
    """

    name: str
    dtype: str
    sqnr_db: float | None
    max_error: float | None
    agreement: float | None
    resized: int
    top1_agreement: float | None = None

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
