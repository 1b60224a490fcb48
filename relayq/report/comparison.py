"""What `relayq.compare` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relayq.host.files import PathLike, atomic_write
from relayq.report import page
from relayq.report.errors import (
    LAYER_HEADING,
    OUTPUT_HEADING,
    LayerError,
    OutputError,
)
from relayq.report.text import noted_table, printable, table
from relayq.report.verdict import SHOWN, Verdict


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The error of each layer and output. It prints as a table, and shows in a notebook.

    Attributes:
        layers: A `LayerError` for each, in order of execution.
        outputs: An `OutputError` for each.
        calls: How often each model ran.
        beyond_range: How many of those calls a built model would give to its fallback.
    """

    layers: tuple[LayerError, ...]
    outputs: tuple[OutputError, ...]
    calls: int
    beyond_range: int
    _verdict: Verdict

    def worst(self, count: int = SHOWN) -> list[LayerError]:
        """The layers with the largest errors of their own, worst first."""
        own = {row: row.own_sqnr_db for row in self.layers if row.own_sqnr_db is not None}
        return sorted((row for row in own if own[row] < math.inf), key=own.__getitem__)[:count]

    def to_html(self, path: PathLike) -> None:
        """Write one page that needs no other file, no script and no network."""
        text = page.document(self._repr_html_())
        with atomic_write(path) as stream:
            stream.write(text.encode())

    def verdict(self, on: str | None = None) -> list[str]:
        """The lines that come first. `on` is what to call the data."""
        on = on or f"{self.calls:,} call{'s' * (self.calls != 1)}"
        lines = self._verdict.lines(self.outputs, self._worst_layers(), on)
        if self.beyond_range:
            lines.append(
                f"Calls far beyond the calibrated range: {self.beyond_range:,}. These figures show "
                "them clipped, as a bundle or an export would; a built model takes its fallback."
            )
        return lines

    def _repr_html_(self) -> str:
        return page.fragment(self.layers, self.outputs, self.verdict(), self._worst_layers())

    def __repr__(self) -> str:
        cells, remarks = [x.cells() for x in self.layers], (x.remarks for x in self.layers)
        blocks = (
            "\n".join(map(printable, self.verdict())),
            table(OUTPUT_HEADING, [row.cells() for row in self.outputs]),
            noted_table(LAYER_HEADING, cells, remarks),
        )
        return "\n\n".join(filter(None, blocks))

    def _worst_layers(self) -> list[LayerError]:
        """A float layer differs only by the order of its sums, which is nobody's fault."""
        worst = self.worst(len(self.layers))
        return [x for x in worst if x.is_integer or x.clipped is not None][:SHOWN]
