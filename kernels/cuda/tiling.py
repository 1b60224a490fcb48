"""The shapes that a block of the tiled product can have, and which suits a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from relayq.kernels.cuda.kernel import WARP
from relayq.runtime.expressions import Size, ceildiv

# Weights are packed in panels of this many columns, and slices of this many bytes of depth.
PANEL, SLICE = 32, 64


class Tiling(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    buffers: int  # one is multiplied while the others fill
    resident: int  # blocks that a multiprocessor should have the registers for
    slices: int = 1  # in a step
    splits: int = 1  # warps that share the same sums, each taking its own slices

    @property
    def threads(self) -> int:
        warps = self.rows // self.warp_rows * (self.columns // self.warp_columns)
        return warps * self.splits * WARP

    @property
    def step_bytes(self) -> int:
        return self.slices * SLICE

    def tiles(self, rows: Size, columns: int) -> Any:
        return ceildiv(rows, self.rows) * ceildiv(columns, self.columns)


LARGE = Tiling(128, 128, 64, 32, buffers=4, resident=2)
MEDIUM = Tiling(128, 64, 64, 32, buffers=3, resident=3)
SMALL = Tiling(32, 32, 32, 32, buffers=3, resident=3, slices=4, splits=4)


TILINGS = [LARGE, MEDIUM, SMALL]


def tilings_for(columns: int, tensor_cores: bool) -> list[Tiling]:
    """Those worth compiling for a layer, largest first."""
    return TILINGS if tensor_cores and columns > 64 else [MEDIUM, SMALL]


def choose(tilings: Sequence[Tiling], rows: int, columns: int, processors: int) -> Tiling:
    """That with which the busiest multiprocessor reads least."""
    return min(
        tilings, key=lambda t: -(-t.tiles(rows, columns) // processors) * (t.rows + t.columns)
    )
