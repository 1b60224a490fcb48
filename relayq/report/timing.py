"""Where the time of one inference goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.report.text import printable
from relayq.runtime.executor import StepTime

_NAME_WIDTH = 60


class StepRow(NamedTuple):
    name: str  # the tensor that the step computes
    kernel: str
    seconds: float
    macs: int

    @property
    def gops(self) -> float:
        """Billions of operations a second; a multiply-add is two."""
        return 2 * self.macs / self.seconds / 1e9 if self.seconds > 0 else 0.0


@dataclass(frozen=True, repr=False)
class Timing:
    """The steps of a model in order. It prints as a table, with a total for each kernel."""

    steps: tuple[StepRow, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def by_kernel(self) -> list[StepRow]:
        counts = Counter(step.kernel for step in self.steps)
        rows = (self._sum(f"{count} steps", kernel) for kernel, count in counts.items())
        return sorted(rows, key=lambda row: -row.seconds)

    def _sum(self, name: str, kernel: str) -> StepRow:
        steps = [step for step in self.steps if step.kernel == kernel]
        return StepRow(name, kernel, sum(s.seconds for s in steps), sum(s.macs for s in steps))

    def __repr__(self) -> str:
        total = StepRow("total", "", self.seconds, sum(step.macs for step in self.steps))
        head = f"{'ms':>9} {'share':>6} {'GOP/s':>6}  {'kernel':22} step"
        blocks = (self.steps, self.by_kernel(), [total])
        tables = ("\n".join(_line(row, total.seconds) for row in rows) for rows in blocks)
        return head + "\n" + "\n\n".join(tables)


def _line(row: StepRow, total: float) -> str:
    rate = f"{row.gops:.0f}" if row.macs else ""
    name = row.name if len(row.name) <= _NAME_WIDTH else "..." + row.name[3 - _NAME_WIDTH :]
    share = row.seconds / total if total > 0 else 0
    return f"{row.seconds * 1e3:9.3f} {share:6.1%} {rate:>6}  {row.kernel:22} {printable(name)}"


def median_timing(call: Callable[[list[StepTime]], object], repeats: int) -> Timing:
    """Medians over `repeats` calls, after a first. Each call adds its steps to the list it gets."""
    if not isinstance(repeats, int) or repeats < 1:
        raise Error(f"repeats must be a positive whole number, not {repeats!r}")
    runs: list[list[StepTime]] = [[] for _ in range(1 + repeats)]
    for times in runs:
        call(times)
    rows = (
        StepRow(name, kernel, float(np.median([step.seconds for step in same])), macs)
        for same in zip(*runs[1:], strict=False)
        for name, kernel, _, macs in same[:1]
    )
    return Timing(tuple(rows))
