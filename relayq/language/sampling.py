"""Choosing a token from its logits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.ir.language import Language


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise Error(f"{name} must be a whole number from {least} up, not {value!r}")


@dataclass
class Sampler:
    """At a temperature of 0 it takes the likeliest token."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise Error(f"temperature must be a number from 0 up, not {self.temperature!r}")
        top_p = 1 if self.top_p is None else self.top_p
        if not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        for name, value, least in ("top_k", self.top_k, 1), ("seed", self.seed, 0):
            if value is not None:
                require_count(name, value, least)
        self._random: np.random.Generator = np.random.default_rng(self.seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # which is a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise Error(f"no token can be chosen: the model gives a logit of {logits[best]}")
        if not self.temperature:
            return best
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits[best]).astype(float) / self.temperature)
        if self.top_p is not None:
            kept = _nucleus(weights / weights.sum(), self.top_p)
            tokens, weights = tokens[kept], weights[kept]
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _nucleus(probabilities: Array, share: float) -> Array:
    """The indices of the fewest tokens that have this share between them."""
    # Those below this level cannot add up to the rest, and sorting them would take a millisecond.
    likely = np.flatnonzero(probabilities >= (1 - share) / len(probabilities))
    order = likely[np.argsort(-probabilities[likely], kind="stable")]
    return order[: np.searchsorted(np.cumsum(probabilities[order]), share) + 1]


def apply_rules(logits: Array, language: Language, seen: Sequence[int], is_first: bool) -> None:
    """Change the logits as the model's own settings ask. `seen` includes the prompt."""
    if (penalty := language.repetition_penalty) != 1:
        old = logits[seen]
        logits[seen] = np.where(old < 0, old * penalty, old / penalty)
    if banned := [*language.suppressed, *(language.suppressed_first if is_first else ())]:
        logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
