"""The plots of a comparison, as inline SVG. The style of `page` gives them their colours."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.report.errors import Histogram, LayerError, decibel_text
from relayq.report.text import printable

# Above this an error is float's own, and would only flatten the rest of the plot.
_CEILING_DB = 70
_FLOOR_DB = -20
_MOST_TICKS = 16


class _Axis(NamedTuple):
    """Maps values from `low` to `high` onto pixels from `start` to `stop`."""

    low: float
    high: float
    start: float
    stop: float

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.stop - self.start), 1)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def error_by_depth(rows: Sequence[LayerError]) -> str:
    """Each layer's own SQNR as a dot, and the SQNR so far as a line."""
    own, so_far = [row.own_sqnr_db for row in rows], [row.accumulated_sqnr_db for row in rows]
    shown = [min(max(db, _FLOOR_DB), _CEILING_DB) for db in own + so_far if db is not None]
    if not shown:
        return ""
    low, high = 10 * math.ceil(min(shown) / 10 - 1), 10 * math.ceil(max(shown) / 10)
    x, y = _Axis(0.5, len(rows) + 0.5, 64, 950), _Axis(low, high, 250, 14)
    parts = []
    for level in range(low, high + 1, 10):
        label = f"{'≥' * (level == _CEILING_DB)}{level} dB"
        parts += [_line("grid", x.start, y(level), x.stop, y(level))]
        parts += [_text(x.start - 8, y(level) + 4, label, "end")]
    for number in range(1, len(rows) + 1, math.ceil(len(rows) / _MOST_TICKS)):
        parts.append(_text(x(number), y.start + 18, str(number), "middle"))
    parts.append(_text((x.start + x.stop) / 2, y.start + 38, "layer", "middle"))
    points = " ".join(f"{x(n)},{y(db)}" for n, db in enumerate(so_far, 1) if db is not None)
    parts.append(f'<polyline class="so-far" points="{points}"/>')
    for number, row in enumerate(rows, 1):
        for kind, radius, what, db in (
            ("so-far", 2.5, "so far", row.accumulated_sqnr_db),
            ("own" if row.is_integer else "own float", 4, "own", row.own_sqnr_db),
        ):
            if db is not None:
                title = escaped(f"{number}. {row.name}: {what} {decibel_text(db)}")
                where = f'cx="{x(number)}" cy="{y(db)}" r="{radius}"'
                parts.append(f'<circle class="{kind}" {where}><title>{title}</title></circle>')
    return _svg("depth", 960, 296, "SQNR by depth", parts)


def histogram(values: Histogram, chosen: tuple[float, float] | None) -> str:
    """Counts on a logarithmic scale, so that rare outliers show, over the chosen range."""
    ends = (values.low, values.high, *(chosen or ()))
    x = _Axis(min(ends), max(ends), 4, 296)
    y = _Axis(0, math.log1p(values.counts.max()), 84, 6)
    edges = np.linspace(values.low, values.high, len(values.counts) + 1).tolist()
    steps = zip(values.counts.tolist(), edges[1:], strict=True)
    outline = "".join(f"V{y(math.log1p(count))}H{x(edge)}" for count, edge in steps)
    parts = [f'<path class="bars" d="M{x(values.low)},{y.start}{outline}V{y.start}Z"/>']
    if chosen:
        left, right = x(chosen[0]), x(chosen[1])
        box = f'x="{left}" y="2" width="{right - left:.1f}" height="{y.start - 2}"'
        parts.insert(0, f'<rect class="range" {box}/>')
        parts += [_line("limit", end, 2, end, y.start + 3) for end in (left, right)]
    parts.append(_line("grid", x.start, y.start, x.stop, y.start))
    parts += [_text(x.start, 100, f"{x.low:.3g}", "start")]
    parts += [_text(x.stop, 100, f"{x.high:.3g}", "end")]
    return _svg("histogram", 300, 104, "Histogram of the layer's input", parts)


def _svg(kind: str, width: int, height: int, label: str, parts: Sequence[str]) -> str:
    head = f'<svg class="{kind}" viewBox="0 0 {width} {height}" role="img" aria-label="{label}">'
    return f"{head}{''.join(parts)}</svg>"


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
