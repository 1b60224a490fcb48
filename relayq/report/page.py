"""A comparison as HTML. All text that comes from a model goes through `escaped`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from relayq.report import plots
from relayq.report.errors import LAYER_HEADING, OUTPUT_HEADING, LayerError, OutputError, share_text
from relayq.report.plots import escaped
from relayq.report.text import footnotes

_Cells = Sequence[str | None]
_WORDS = {
    "output",
    "type",
    "layer",
    "operator",
    "precision",
    "reason",
}  # the columns that are not figures

# Every rule is under `.relayq` and inherits the text's colour, so it suits any notebook's theme.
_STYLE = """
.relayq { font: 14px/1.45 system-ui, sans-serif; max-width: 1200px; margin: auto }
.relayq h2 { font-size: 17px; margin: 28px 0 6px }
.relayq p { margin: 6px 0; overflow-wrap: anywhere }
.relayq .note, .relayq small { opacity: .75 }
.relayq .scroll { overflow-x: auto }
.relayq table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.relayq th, .relayq td { padding: 4px 9px; text-align: right; white-space: nowrap;
  vertical-align: top; border-bottom: 1px solid #8884 }
.relayq .word { text-align: left }
.relayq .name { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 14em }
.relayq .verdict { border-left: 4px solid #2b7de9; padding: 2px 14px; background: #2b7de914 }
.relayq tr.worst { background: #e8710a26 }
.relayq svg { display: block; width: 100%; height: auto }
.relayq svg.depth { min-width: 640px }
.relayq svg text { font-size: 12px; fill: currentColor }
.relayq .grid { stroke: #8886 }
.relayq .so-far { color: #2b7de9; stroke: #2b7de9; fill: #2b7de9 }
.relayq polyline.so-far { fill: none; stroke-width: 2 }
.relayq .own { color: #e8710a; stroke: #e8710a; fill: #e8710a }
.relayq .own.float { fill: transparent }
.relayq .bars { fill: #2b7de9 }
.relayq .range { fill: #e8710a26 }
.relayq .limit { stroke: #e8710a; stroke-width: 2 }
.relayq .cards { display: grid; gap: 20px 28px; margin-top: 14px;
  grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)) }
.relayq figure { margin: 0; display: grid; align-content: space-between }
.relayq figcaption { overflow-wrap: anywhere }
"""
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="generator" content="relayq">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>relayq: quantization error</title>
</head>
<body style="margin: 24px">
<div class="relayq"><h1>Quantization error</h1></div>
"""
_DEPTH_NOTE = (
    '<p class="note">Signal to noise ratio: higher is better, and 6 dB is half the error. '
    '<b class="own">● Own</b>: the layer alone, given exact inputs (hollow if it is float). '
    '<b class="so-far">━ So far</b>: with all that comes before it.</p>'
)
_HISTOGRAM_NOTE = (
    '<p class="note">The input of each layer in the float model, without its zeros. Counts are on '
    'a logarithmic scale. Values outside the <b class="own">chosen range</b> are clipped.</p>'
)


def document(body: str) -> str:
    return f"{_HEAD}{body}\n</body>\n</html>\n"


def fragment(
    layers: Sequence[LayerError],
    outputs: Sequence[OutputError],
    verdict: Sequence[str],
    worst: Collection[LayerError],
) -> str:
    parts = ['<div class="verdict">', *(f"<p>{escaped(line)}</p>" for line in verdict), "</div>"]
    parts += ["<h2>Outputs</h2>", _table(OUTPUT_HEADING, [row.cells() for row in outputs])]
    if plot := plots.error_by_depth(layers):
        parts += ["<h2>Error by depth</h2>", _DEPTH_NOTE, f'<div class="scroll">{plot}</div>']
    if layers:
        marks, notes = footnotes(row.remarks for row in layers)
        cells = [(str(i + 1), *row.cells(), marks[i]) for i, row in enumerate(layers)]
        marked = {index for index, row in enumerate(layers) if row in worst}
        parts += ["<h2>Layers</h2>", _table(("#", *LAYER_HEADING, "reason"), cells, marked)]
        parts += [f'<p class="note">{escaped(note)}</p>' for note in notes]
    if cards := "\n".join(filter(None, (_card(n, row) for n, row in enumerate(layers, 1)))):
        parts += ["<h2>Ranges</h2>", _HISTOGRAM_NOTE, f'<div class="cards">{cards}</div>']
    return "\n".join([f'<div class="relayq"><style>{_STYLE}</style>', *parts, "</div>"])


def _table(heading: Sequence[str], rows: Sequence[_Cells], marked: Collection[int] = ()) -> str:
    """An empty column is left out."""
    columns = [i for i in range(len(heading)) if any(row[i] is not None for row in rows)]
    name = next(i for i, title in enumerate(heading) if title in _WORDS)

    def line(tag: str, cells: _Cells) -> str:
        found = []
        for column in columns:
            kind = "name" if column == name else "word" if heading[column] in _WORDS else "figure"
            found.append(f'<{tag} class="{kind}">{escaped(cells[column] or "")}</{tag}>')
        return "".join(found)

    lines = [f"<tr>{line('th', heading)}</tr>"]
    for index, cells in enumerate(rows):
        start = '<tr class="worst">' if index in marked else "<tr>"
        lines.append(f"{start}{line('td', cells)}</tr>")
    return "\n".join(['<div class="scroll"><table>', *lines, "</table></div>"])


def _card(number: int, row: LayerError) -> str:
    if row.histogram is None:
        return ""
    if row.input_range is not None:
        low, high = row.input_range
        detail = f"range {low:.3g} to {high:.3g}, {share_text(row.clipped)} clipped"
    elif row.clipped is not None:
        detail = f"a range for each channel, {share_text(row.clipped)} clipped"
    elif not row.is_integer:
        detail = "not rounded"
    else:
        detail = (
            "ranges found at run time" if row.input_scale is None else "its range has no match here"
        )
    caption = f"{number}. {escaped(row.name)}<br><small>{escaped(detail)}</small>"
    plot = plots.histogram(row.histogram, row.input_range)
    return f"<figure><figcaption>{caption}</figcaption>{plot}</figure>"
