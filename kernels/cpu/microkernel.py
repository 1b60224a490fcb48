"""What an instruction set supplies to a matrix product, and the portable form of it.

A microkernel is a packing of the weights and a register tile over that packing, for one format of
the inputs. The loops over tiles, the edges, the threads and the epilogue are in `gemm`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import CACHE_LINE, DOT_BYTES, Builder, Index, Variable
from relayq.kernels.cpu.indirection import Run
from relayq.runtime.views import ConstantPool, View

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa


class LayerWeights(NamedTuple):
    """The weights that a microkernel is to pack."""

    panels: Array  # as `pack_panels` gives them
    tap_bytes: int  # of the inputs; a run starts at a tap, and takes whole taps
    columns: int  # of each group
    zero_point: int
    is_dynamic: bool  # then rows have zero points of their own, which the epilogue takes off
    groups: int = 1
    is_windowed: bool = False
    has_one_row: bool = False  # to a sample, at least often


class Packed(NamedTuple):
    weights: View  # (panels, steps, words): a step meets one word of each row
    arguments: tuple[Any, ...] = ()  # the launch's last: one record for each of `records`


class Room(NamedTuple):
    """Where a thread packs a tile's inputs."""

    v: Builder
    address: Value
    arguments: list[Any]


@dataclass
class Tile:
    """The sums in registers, and their place in a panel."""

    v: Builder
    vectors: int  # of each panel
    panel: Value  # its number
    weights: Variable  # the address of the next step
    stride: Index  # from step to step
    columns: Value | None  # how many may be read, where that is not all
    # The next address to prefetch; or how far ahead of itself each panel's step is to fetch.
    ahead: Variable | Value
    prefetch_step: Value
    arguments: list[Any]
    panel_offsets: Sequence[Index] = (0,)  # a tile of one row spans several panels
    totals: list[list[Variable]] = field(default_factory=list)  # by row and vector

    def next_step(self) -> Value:
        address = self.weights.value
        self.weights.value += self.stride
        if not isinstance(self.ahead, Variable):
            assert isinstance(self.stride, int)
            for offset, line in itertools.product(
                self.panel_offsets, range(0, self.stride, CACHE_LINE)
            ):
                self.v.prefetch(address + self.ahead + offset + line)
        return address

    def places(self, first: Value, vector_bytes: int) -> list[Value]:
        """The address of each vector, from that of the first panel's first."""
        skips = range(0, self.vectors * vector_bytes, vector_bytes)
        return [first + offset + skip for offset in self.panel_offsets for skip in skips]

    def pairs_of_steps(self, run: Run) -> Iterator[Value]:
        """Runs its `for` body once, in a loop over the offsets of a run's whole pairs of words."""
        with self.v.loop(0, run.nbytes & -2 * DOT_BYTES, 2 * DOT_BYTES) as offset:
            yield offset
            self.prefetch(2)

    def prefetch(self, steps: int) -> None:
        """Fetch the share of later weights that falls to so many steps."""
        if not isinstance(self.ahead, Variable):
            return
        self.v.prefetch(self.ahead.value)
        self.ahead.value += steps * self.prefetch_step


@dataclass(frozen=True)
class Microkernel:
    """Each word of a row is repeated in every lane, and meets a word of each column."""

    dtype: str  # of the inputs
    tile_rows: tuple[int, ...]  # that the registers hold, for 1, 2, ... vectors of columns
    # The vector instructions of one step, for each vector of sums. Only Winograd reads it: a 3x3
    # convolution takes that method where the cost for int16 is low enough beside that for bytes.
    cost: float = 1

    records: ClassVar[tuple[type[Any], ...]] = ()  # the types of its own launch arguments
    spans_panels: ClassVar[bool] = True  # whether it finds all its weights by `Tile.places`

    @property
    def sums(self) -> str:
        return "float32" if self.dtype == "float32" else "int32"

    def fitted(self, layer: LayerWeights) -> Microkernel:
        """This one takes any layer. Another may be quicker for the given one."""
        if self.dtype == "int16" and layer.has_one_row:
            return NarrowWeights(self.dtype, self.tile_rows, self.cost)
        return self

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        return Packed(constants.add(layer.panels))

    def step_bytes(self, columns: int) -> int:
        return columns * DOT_BYTES

    def may_skip(self, zero_point: int, isa: Isa) -> bool:
        """Whether inputs at the zero point, such as padding, add nothing to the sums."""
        return self.dtype != "uint8" or zero_point == isa.code_offset

    def next_weights(self, tile: Tile) -> list[Value]:
        v, lanes, count = tile.v, tile.v.isa.lanes, tile.columns
        return [
            v.load(address, self.sums, lanes, None if count is None else count - n * lanes)
            for n, address in enumerate(tile.places(tile.next_step(), lanes * DOT_BYTES))
        ]

    def accumulate(self, tile: Tile, run: Run) -> None:
        """Add a run of whole words to the tile's sums."""

        def step_at(offset: Value) -> None:
            self.step(tile, (tile.v.load(source + offset, self.sums) for source in run.sources))

        for offset in tile.pairs_of_steps(run):
            step_at(offset)
            step_at(offset + DOT_BYTES)
        last = run.nbytes & -2 * DOT_BYTES
        with tile.v.when(last < run.nbytes):
            step_at(last)

    def step(self, tile: Tile, words: Iterable[Value]) -> None:
        """Add the products of one word of each row."""
        isa, weights = tile.v.isa, self.next_weights(tile)
        for row, word in zip(tile.totals, words, strict=True):
            inputs = word.splat(isa.lanes)
            for total, vector in zip(row, weights, strict=True):
                total.value = self.dot(isa, total.value, inputs, vector)

    def dot(self, isa: Isa, total: Value, inputs: Value, weights: Value) -> Value:
        return (isa.dot_int16 if self.dtype == "int16" else isa.dot)(total, inputs, weights)


@dataclass(frozen=True)
class PackingMicrokernel(Microkernel):
    """It packs the inputs of a tile too, which then meet every panel of a task in turn."""

    def input_bytes(self, steps: int) -> int:
        """The room that one tile's inputs take, for panels of so many steps."""
        raise NotImplementedError

    def pack_inputs(self, room: Room, height: int, vectors: int, runs: Iterator[Run]) -> Any:
        """Gives what `multiply` needs to find them."""
        raise NotImplementedError

    def multiply(self, tile: Tile, inputs: Any) -> None:
        """Takes the place of `accumulate`."""
        raise NotImplementedError


@dataclass(frozen=True)
class StagingMicrokernel(Microkernel):
    """It unpacks each panel in the thread's own memory, for all the rows of a task to read.

    Its own `accumulate` reads the packed panels, and serves one row.
    """

    @property
    def reader(self) -> Microkernel:
        """Of a staged panel."""
        return Microkernel(self.dtype, self.tile_rows)

    def staged_bytes(self, panel_bytes: int) -> int:
        raise NotImplementedError

    def stage(self, tile: Tile, depth_bytes: Value) -> Iterator[Sequence[Value]]:
        """Runs its `for` body for each step of the staged panel after the sums, and gives that."""
        raise NotImplementedError


@dataclass(frozen=True)
class NarrowWeights(Microkernel):
    """The weights of int16 inputs lie as int8, and are widened when read.

    With one row to a sample, fetching the weights takes longer than multiplying by them.
    """

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        shorts = np.ascontiguousarray(layer.panels).view(np.int16)  # whose sums start at 0
        return Packed(constants.add(shorts.astype(np.int8).view(np.int32)))

    def step_bytes(self, columns: int) -> int:
        return 2 * columns

    def next_weights(self, tile: Tile) -> list[Value]:
        size = 2 * tile.v.isa.lanes
        pairs = (tile.v.load(at, "int8", size) for at in tile.places(tile.next_step(), size))
        return [pair.cast("int16").view("int32") for pair in pairs]
