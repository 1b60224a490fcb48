"""What a search is for: an SQNR at every output, or a user's own score."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from relayq.errors import Error
from relayq.ir import IRModule
from relayq.tuning.constants import MARGIN_DB
from relayq.tuning.noise import Noise, ratio_at


class Verdict(NamedTuple):
    is_met: bool
    score: float  # higher is better
    text: str  # the score, for a user


class Goal(Protocol):
    text: str  # for a user
    allowed: float | None  # the ratio of noise that meets it, where that is known

    def __call__(self, calibrated: IRModule, noise: Noise) -> Verdict: ...


class SqnrGoal:
    def __init__(self, sqnr_db: float, text: str, labels: Sequence[str]) -> None:
        self.text, self._labels = text, labels
        self._wanted_db = sqnr_db + MARGIN_DB
        self.allowed: float | None = ratio_at(self._wanted_db)

    def __call__(self, calibrated: IRModule, noise: Noise) -> Verdict:
        reached = noise.sqnr_db
        where = f" at {self._labels[noise.worst_tensor]!r}" if noise.ratios.size else ""
        return Verdict(reached >= self._wanted_db, reached, f"{reached:.1f} dB{where}")


class MetricGoal:
    """A user's score falls by at most `max_drop` from that of the float module."""

    allowed: float | None = None

    def __init__(
        self, score: Callable[[IRModule], object], max_drop: float, float_score: object
    ) -> None:
        self._score, baseline = score, _number(float_score)
        if not math.isfinite(baseline):
            raise Error(f"metric gives {baseline} for the float model; it must be a finite number")
        self.text = f"max_drop={max_drop:g} from the float model's score of {baseline:.6g}"
        # 0.95 - 0.01 is not 0.94 in floating point, but a score of 0.94 keeps that budget.
        self._least = baseline - max_drop * (1 + 1e-9)

    def __call__(self, calibrated: IRModule, noise: Noise) -> Verdict:
        score = _number(self._score(calibrated))
        rank = -math.inf if math.isnan(score) else score
        return Verdict(score >= self._least, rank, f"a score of {score:.6g}")


def _number(score: object) -> float:
    if getattr(score, "ndim", None) == 0 and hasattr(score, "item"):
        score = score.item()
    if not isinstance(score, numbers.Real):
        raise Error(f"metric must return one number, not {type(score).__name__}")
    return float(score)
