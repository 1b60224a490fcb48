"""How a matrix product is cut into tiles, and into tasks that stay in cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from relayq.ir import Dim
from relayq.kernels.cpu.builder import CACHE_LINE
from relayq.kernels.cpu.gemm import SHORT_TILE_ROWS, GemmCode
from relayq.kernels.cpu.grid import Grid, cycles, even_share, per_task
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.microkernel import PackingMicrokernel
from relayq.runtime.expressions import (
    Size,
    all_of,
    at_most,
    ceildiv,
    floordiv,
    less,
    maximum,
    minimum,
    number,
    product,
    rounded_up,
    where,
)

# The inputs that a task reuses for each panel, and the weights that it reuses for each tile,
# should stay in the second-level cache.
CACHE_BYTES = 384 * 1024
_PANELS_PER_PACKING = 16  # with fewer, packing the same inputs again would show
_FEW_TILES = 4  # for each thread
_FEW_COLUMNS = 128
_ONE_ROW_TASKS = 3  # for each thread


class Work(NamedTuple):
    sizes: Sequence[Size]  # they end in the rows
    panels: Size
    steps: Size
    input_bytes: Size  # that all rows read, each byte counted once

    @property
    def rows(self) -> Size:
        return self.sizes[-1] if self.sizes else 1


def tile_shape(columns: Dim, dtype: str, isa: Isa, rows: Dim | None = None) -> tuple[int, int]:
    """The height and the vectors that waste least. A narrow tile loads more for each product."""
    tile_rows = isa.tiles(dtype)
    vectors, _ = isa.usual_tile(dtype)
    if isinstance(columns, int):
        # Floats in a wider, lower tile are read too often, so it is only for a few odd columns.
        is_usual = columns % (vectors * isa.lanes) == 0 or columns > _FEW_COLUMNS
        widths = [n for n in tile_rows if n <= vectors or dtype != "float32" or not is_usual]
        vectors = min(widths, key=lambda n: -(-columns // (n * isa.lanes)) * (n + 0.25))
    height = tile_rows[vectors]
    if isinstance(rows, int) and SHORT_TILE_ROWS < rows <= 2 * height:
        height = rows if rows <= height else -(-rows // 2)
    return height, vectors


def divide(code: GemmCode, isa: Isa, work: Work, threads: int) -> tuple[Grid, Size]:
    """The tasks, and the bytes of later weights that each step of a tile prefetches."""
    row_cost = code.vectors * (
        number(work.steps) * cycles(0.5) + cycles(code.epilogue.cycles * isa.lanes)
    )
    if isinstance(code.microkernel, PackingMicrokernel):
        return _by_blocks(work, code.height, code.step_bytes(isa), row_cost, threads)
    return _by_larger_side(work, code.height, code.step_bytes(isa), row_cost)


def divide_one_row(code: GemmCode, work: Work, threads: int) -> Grid:
    """A few long runs of panels for each thread."""
    share = rounded_up(ceildiv(work.panels, _ONE_ROW_TASKS * threads), code.span)
    return Grid.of(work.sizes, work.panels, 1, share if threads > 1 else work.panels)


def _by_larger_side(work: Work, height: int, step_bytes: int, row_cost: Size) -> tuple[Grid, Size]:
    """Each core should fetch its own part of the larger side, and all of the smaller."""
    (sizes, panels, steps, input_bytes), rows = work, work.rows
    weight_bytes = product((panels, steps, step_bytes))
    by_panels = all_of(less(input_bytes, weight_bytes), at_most(input_bytes, 2 * CACHE_BYTES))
    by_rows = at_most(weight_bytes, 2 * CACHE_BYTES)
    # If both sides are large, a task takes a block of rows through one panel.
    block = floordiv(number(rows) * CACHE_BYTES, input_bytes)
    wanted = where(by_panels, per_task(row_cost), where(by_rows, per_task(row_cost, panels), block))
    task_rows = even_share(rows, wanted, height)
    some_panels = even_share(panels, per_task(row_cost, maximum(task_rows, height)))
    task_panels = where(by_panels, some_panels, where(by_rows, panels, 1))
    tiles = maximum(floordiv(where(by_panels, rows, task_rows), height), 1)
    prefetch = where(less(by_panels, by_rows), 0, ceildiv(step_bytes, tiles))
    return Grid.of(sizes, panels, task_rows, task_panels, columns_first=by_panels), prefetch


def _by_blocks(
    work: Work, height: int, step_bytes: int, row_cost: Size, threads: int
) -> tuple[Grid, Size]:
    """All rows pass a block of panels before the next. With few rows, each thread has its own."""
    (sizes, panels, steps, _), rows = work, work.rows
    tiles = maximum(ceildiv(rows, height), 1)
    cached = maximum(floordiv(CACHE_BYTES, number(steps) * step_bytes), _PANELS_PER_PACKING)
    blocks = ceildiv(panels, cached)
    blocks = where(less(tiles, _FEW_TILES * threads), rounded_up(blocks, threads), blocks)
    task_panels = maximum(ceildiv(panels, blocks), per_task(row_cost, rows))
    task_rows = even_share(rows, per_task(row_cost, minimum(task_panels, panels)), height)
    prefetch = minimum(ceildiv(step_bytes, tiles), CACHE_LINE // 4)  # a line for four steps
    return Grid.of(sizes, panels, task_rows, task_panels, columns_first=1), prefetch
