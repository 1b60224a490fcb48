"""Finding the layers for which a method helps the outputs, in few measurements."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Outputs move by this much when a layer's rounding merely falls another way.
_CHANCE_DB = 0.5


def helpful(
    candidates: Sequence[T],
    sqnr_db: Callable[[list[T]], float],
    start_db: float,
    least_gain_db: float,
    most_checks: int,
) -> list[T]:
    """The candidates to keep. `sqnr_db` measures the model with some of them applied.

    All are tried together, which is enough where they help. A group that fails is tried in halves,
    so that one layer cannot cost the others their gain; one that makes no difference is left out.
    """
    kept: list[T] = []
    best_db = start_db
    measured: dict[frozenset[T], float] = {}
    groups = collections.deque([list(candidates)] if candidates else [])
    while groups and len(measured) < most_checks:
        group = groups.popleft()
        if (key := frozenset([*kept, *group])) not in measured:
            measured[key] = sqnr_db([*kept, *group])
        gain_db = measured[key] - best_db
        if gain_db > least_gain_db:
            kept, best_db = [*kept, *group], max(best_db, measured[key])
        elif len(group) > 1 and (gain_db < -_CHANCE_DB or len(group) == len(candidates)):
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return kept
