"""The statuses of one bundle, with a number for each thing that can go wrong in its programs."""

from __future__ import annotations

from relayq.export.bundle.native import Status
from relayq.export.bundle.planning import Full
from relayq.runtime.program import Step
from relayq.runtime.table import Fault, Shortage


class Statuses:
    def __init__(self) -> None:
        self.texts: dict[Status, dict[str, int]] = {Status.BAD_VALUE: {}, Status.BAD_SIZE: {}}

    def of(self, fault: Fault) -> int:
        if isinstance(fault, Shortage):
            return Status.SMALL_WORKSPACE
        if isinstance(fault, Full):
            return Status.STATE_FULL
        first = Status.BAD_VALUE if isinstance(fault, Step) else Status.BAD_SIZE
        return self.numbered(first, fault.problem)

    def numbered(self, first: Status, text: str) -> int:
        texts = self.texts[first]
        return first + texts.setdefault(text, len(texts))
