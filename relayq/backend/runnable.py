"""What every target makes of a function, and the names of the targets that are no CPU."""

from collections.abc import Sequence
from typing import Protocol

from relayq.ir import Array
from relayq.runtime.executor import StepTime

CUDA, REFERENCE = "cuda", "reference"


class Runnable(Protocol):
    """Gives fresh output arrays for input arrays. `times` collects the time of each step."""

    def __call__(
        self, arrays: Sequence[Array], *, times: list[StepTime] | None = None
    ) -> list[Array]: ...
