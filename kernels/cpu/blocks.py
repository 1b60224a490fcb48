"""The microkernel of float inputs and 4-bit weights with float scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import DOT_BYTES, Variable
from relayq.kernels.cpu.indirection import Run
from relayq.kernels.cpu.int4 import RUNS, in_panels
from relayq.kernels.cpu.microkernel import StagingMicrokernel, Tile
from relayq.ops import int4
from relayq.ops.blocks import Blocks

# Where each of a word's weights lies.
_SHIFTS = [8 * byte + half for half in (0, 4) for byte in range(int4.WORD_BYTES)]


@dataclass(frozen=True)
class FloatBlocks(StagingMicrokernel):
    """A panel has each run's scales, its zero points and its words."""

    run: int = RUNS[0]
    has_zero_points: bool = False  # else all are 8, and take no room

    def panels(self, blocks: Blocks, columns: slice, width: int) -> Array:
        """(panels, rows, width) words."""
        owners = np.arange(0, blocks.depth, self.run) // blocks.size
        tables = [blocks.scales, *[blocks.zero_points] * self.has_zero_points]
        floats = (np.broadcast_to(x, blocks.scales.shape)[columns, owners, None] for x in tables)
        words = np.ascontiguousarray(blocks.packed[columns]).view(np.int32)
        parts = [x.astype(np.float32).view(np.int32) for x in floats]
        runs = np.concatenate([*parts, words.reshape(len(words), len(owners), -1)], 2)
        return in_panels(runs.reshape(len(words), -1), width)

    def staged_bytes(self, panel_bytes: int) -> int:
        return int4.WORD_WEIGHTS * panel_bytes

    def stage(self, tile: Tile, depth_bytes: Value) -> Iterator[Sequence[Value]]:
        for scales, zero_points in self._runs(tile, depth_bytes):
            for codes in self._codes(tile):
                yield [(x - z) * s for x, z, s in zip(codes, zero_points, scales, strict=True)]

    def accumulate(self, tile: Tile, run: Run) -> None:
        """A run's scales multiply its sums, once."""
        v, (totals,), source = tile.v, tile.totals, Variable(run.sources[0])
        for scales, zero_points in self._runs(tile, run.nbytes):
            sums = [Variable(v.constant(0, "float32", v.isa.lanes)) for _ in range(len(totals) + 1)]
            *products, inputs = sums
            for codes in self._codes(tile):
                x = v.load(source.value, "float32").splat(v.isa.lanes)
                source.value += DOT_BYTES
                inputs.value += x
                for product, code in zip(products, codes, strict=True):
                    product.value = v.isa.dot(product.value, x, code)
            for total, product, s, z in zip(totals, products, scales, zero_points, strict=True):
                total.value = v.isa.dot(total.value, product.value - inputs.value * z, s)

    def _runs(self, tile: Tile, depth_bytes: Value) -> Iterator[tuple[list[Value], list[Value]]]:
        """Runs its `for` body once, in a loop. It gives the scales and the zero points."""
        with tile.v.loop(0, depth_bytes, self.run * DOT_BYTES):
            scales = self.next_weights(tile)
            eights = [tile.v.constant(int4.OFFSET, "float32", tile.v.isa.lanes)] * len(scales)
            yield scales, self.next_weights(tile) if self.has_zero_points else eights

    def _codes(self, tile: Tile) -> Iterator[list[Value]]:
        """The same for each step of a run."""
        with tile.v.loop(0, self.run, int4.WORD_WEIGHTS):
            words = [x.view("int32") for x in self.next_weights(tile)]
            for shift in _SHIFTS:
                yield [(word >> shift & 15).cast("float32") for word in words]
