"""Rows of activations times packed weights: dense layers, and convolution as an implicit GEMM.

A row's depth runs through its taps, and through each tap's channels. It is counted in words of
four uint8 codes, two int16 ones or one float.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.kernel import (
    Code,
    Divisor,
    FoldCode,
    Items,
    Machine,
    Place,
    Results,
    Values,
    small,
)
from relayq.kernels.cuda.windows import Window, Windows

WORD = 4


class Engine(enum.Enum):
    MMA = "mma"
    DP4A = "dp4a"
    DP2A = "dp2a"
    FMA = "fma"

    @staticmethod
    def of(dtype: str) -> Engine:
        """For inputs of this type, without tensor cores."""
        return {"uint8": Engine.DP4A, "int16": Engine.DP2A, "float32": Engine.FMA}[dtype]

    @property
    def dtype(self) -> str:
        """Of words and of sums."""
        return "float32" if self is Engine.FMA else "int32"

    def add_product(self, m: Machine, weights: Values, word: Values, total: Values) -> Values:
        return getattr(m, self.value)(weights, word, total)


class Reading(enum.Enum):
    ROWS = "rows"
    WINDOWS = "windows"
    PHASE = "phase"  # windows, for some of the result's pixels


class Arguments(NamedTuple):
    items: Items
    steps: Word
    weights: Pointer
    starts: Pointer  # -zero_point * sum(weights) for each column
    fill: Word  # a word of padding
    tap_bytes: Divisor  # of one group
    group_columns: Divisor
    group_tiles: Divisor
    column_tiles: Divisor  # of all groups
    group_panels: Word
    panel_bytes: Word
    windows: Windows
    results: Results


@dataclass(frozen=True)
class LayerCode(Code):
    Record = Arguments
    engine: Engine
    reading: Reading

    def row(self, m: Machine, a: Arguments, place: Place, group: Values) -> Window:
        if self.reading is Reading.ROWS:
            return Window(place.row_of(a.windows.image), place.row)
        window = a.windows.window(m, place)
        return window._replace(address=window.address + group * a.tap_bytes.size)

    def look_up(self, m: Machine, a: Arguments, row: Window, at: Values) -> Values:
        """What `byte` needs from memory, which a kernel may ask for well ahead."""
        if self.reading is Reading.ROWS:
            return m.constant(0, "int32")
        tap, _ = a.tap_bytes.divide(at)
        return a.windows.look_up(m, row, m.minimum(tap, small(a.windows.taps)))

    def byte(self, m: Machine, a: Arguments, row: Window, at: Values, entry: Values) -> Values:
        """Whether a byte of a row's depth is not padding, and if so its address."""
        if self.reading is Reading.ROWS:
            return at < a.tap_bytes.size, row.address + at
        inside, pixel = a.windows.follow(m, row, entry)
        return inside, pixel + a.tap_bytes.divide(at)[1]

    def start_of(self, m: Machine, a: Arguments, column: Values) -> Values:
        if self.engine is Engine.FMA:
            return m.constant(0, "float32", self.width)
        return load_columns(m, a.starts, column, "int32", self.width)

    def in_result(self, m: Machine, a: Arguments, place: Place) -> Place:
        return a.windows.in_result(m, place) if self.reading is Reading.PHASE else place


@dataclass(frozen=True)
class NarrowCode(LayerCode, FoldCode):
    """For groups with too few columns to fill a tile. A step is one word."""

    def start(self, m: Machine, a: Arguments, place: Place) -> Values:
        return self.start_of(m, a, place.column)

    def add(self, m: Machine, a: Arguments, place: Place, total: Values, step: Values) -> Values:
        dtype, (group, _) = self.engine.dtype, a.group_columns.divide(place.column)
        row, at = self.row(m, a, place, group), step * WORD
        address = m.where(*self.byte(m, a, row, at, self.look_up(m, a, row, at)), a.windows.padding)
        column = step * a.items.packs.size * self.width + place.column
        weights = load_columns(m, a.weights, column, dtype, self.width)
        return self.engine.add_product(m, weights, m.load(address, dtype), total)

    def close(self, m: Machine, a: Arguments, place: Place, total: Values) -> None:
        write(m, self, a.results, self.in_result(m, a, place), total)
