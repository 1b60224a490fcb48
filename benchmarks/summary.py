"""The headline of a run: relayq beside the fastest peer, as a table and as a chart."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import table
from benchmarks.contenders import LIMIT, ONNXRUNTIME_FLOAT, RELAYQ_FLOAT, RELAYQ_INT8
from benchmarks.measure import Result

Results = Mapping[str, Result]

_PEERS = {"ONNX Runtime int8": "#9aa5b1", "OpenVINO int8": "#52606d"}  # and their colours
_OUR_COLOUR = "#1f77d0"

LEGEND = """\
Speed-up is the time of the fastest int8 peer over relayq's. Limit is the time that the model's
multiply-adds would take at the cores' int8 peak, as a share of relayq's. Float is the time of
relayq's float build over ONNX Runtime's."""


def fastest_ms(results: Results, threads: int, *prefixes: str) -> float | None:
    """Of the rows whose names start with one of `prefixes`."""
    rows = (result for name, result in results.items() if name.startswith(prefixes))
    return min((r.latency_ms[threads] for r in rows if threads in r.latency_ms), default=None)


def headline(models: Mapping[str, Results], thread_counts: Sequence[int]) -> str:
    heads = [
        head
        for threads in thread_counts
        for head in (f"{table.threads(threads)}, ms", "Speed-up", "Limit, %", "Float")
    ]
    lines = [table.header(["Model"], heads)]
    for name, results in models.items():
        cells = (cell for threads in thread_counts for cell in _cells(results, threads))
        lines.append(table.line([name, *cells]))
    means = []
    for threads in thread_counts:
        known = [x for results in models.values() if (x := _speed_up(results, threads))]
        means += ["", table.number(statistics.geometric_mean(known) if known else None, 2), "", ""]
    return "\n".join([*lines, table.line(["geometric mean", *means])])


def _cells(results: Results, threads: int) -> list[str]:
    ours, limit, floats, peer_floats = (
        fastest_ms(results, threads, name)
        for name in (RELAYQ_INT8, LIMIT, RELAYQ_FLOAT, ONNXRUNTIME_FLOAT)
    )
    return [
        table.milliseconds(ours),
        table.number(_speed_up(results, threads), 2),
        table.number(_ratio(limit and 100 * limit, ours), 0),
        table.number(_ratio(floats, peer_floats), 2),
    ]


def _speed_up(results: Results, threads: int) -> float | None:
    return _ratio(fastest_ms(results, threads, *_PEERS), fastest_ms(results, threads, RELAYQ_INT8))


def _ratio(over: float | None, under: float | None) -> float | None:
    return over / under if over and under else None


def draw(models: Mapping[str, Results], thread_counts: Sequence[int], path: Path) -> None:
    """Bars of each runtime's speed in its best int8 form, with the faster peer's as 1."""
    from matplotlib import figure, rc_context

    chart = figure.Figure((4.2 * len(thread_counts), 1 + 0.5 * len(models)), layout="constrained")
    panels = chart.subplots(1, len(thread_counts), sharex=True, sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, thread_counts, strict=True):
        best = [fastest_ms(results, threads, *_PEERS) for results in models.values()]
        for place, (name, colour) in enumerate({RELAYQ_INT8: _OUR_COLOUR, **_PEERS}.items(), -1):
            times = (fastest_ms(results, threads, name) for results in models.values())
            speeds = [_ratio(*pair) or 0 for pair in zip(best, times, strict=True)]
            rows = [row + place * 0.27 for row in range(len(models))]
            bars = axes.barh(rows, speeds, 0.27, color=colour, label=name)
            if name == RELAYQ_INT8:
                axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=table.threads(threads), xlabel="speed, with the faster peer's as 1")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12)
    panels[0].set_yticks(range(len(models)), list(models))
    panels[0].invert_yaxis()
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "relayq"}):
        chart.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
