"""relayq beside the fastest peer, as tables and as a chart."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import table, zoo
from benchmarks.contenders import LIMIT, RELAYQ_FLOAT, RELAYQ_INT8
from benchmarks.measure import Ratio, Result, ratio
from benchmarks.runs import Run

Results = Mapping[str, Result]  # by runtime
Models = Mapping[str, Results]

LEGEND = """\
Speed-up is the ratio for the fastest peer, float or int8. Limit is the time that the model's
multiply-adds would take at the cores' int8 peak, as a share of relayq's."""


def fastest_peer(results: Results, threads: int) -> str | None:
    """Chosen once, by its median: each round's fastest would be a peer that nobody can run."""
    times = {
        name: result.latency_ms[threads]
        for name, result in results.items()
        if name not in (RELAYQ_INT8, RELAYQ_FLOAT, LIMIT) and threads in result.rounds_ms
    }
    return min(times, key=times.__getitem__, default=None)


def speed_up(results: Results, threads: int) -> Ratio | None:
    peer = fastest_peer(results, threads)
    return ratio(results[peer], results[RELAYQ_INT8], threads) if peer else None


def mean_speed_up(models: Models, threads: int) -> float | None:
    """None unless every model has one, since leaving out a failure would flatter the rest."""
    known = [x.median for results in models.values() if (x := speed_up(results, threads))]
    return statistics.geometric_mean(known) if len(known) == len(models) else None


def thread_counts(runs: Iterable[Run]) -> list[int]:
    results = (x for run in runs for model in run.models.values() for x in model.values())
    return sorted({threads for result in results for threads in result.rounds_ms})


def groups(runs: Iterable[Run]) -> dict[str, Models]:
    """One processor's models, under titles such as "mobile" and "reference, batch 16"."""
    cases: dict[tuple[str, ...], dict[str, Results]] = {}
    for run in runs:
        models = cases.setdefault(tuple(run.settings.departures()), {})
        if twice := sorted(models.keys() & run.models.keys()):
            raise ValueError(
                f"two runs on {run.processor} time {', '.join(twice)} with the same settings; "
                "a new run replaces the old one, so delete the older file"
            )
        models |= run.models
    return {
        ", ".join([group, *case]): members
        for case, models in sorted(cases.items())
        for group, names in zoo.GROUPS.items()
        if (members := {name: models[name] for name in names if name in models})
    }


def speed_table(runs: Sequence[Run]) -> str:
    """Of runs on one processor."""
    counts = thread_counts(runs)
    heads = [x for n in counts for x in (f"{table.threads(n)}, ms", "Speed-up", "Peer", "Limit, %")]
    rows = [row for group in groups(runs).items() for row in _rows(*group, counts)]
    return "\n".join([table.header(["Model"], heads), *map(table.line, rows)])


def _rows(title: str, models: Models, counts: Sequence[int]) -> Iterator[list[str]]:
    yield [f"**{title}**", *[""] * 4 * len(counts)]
    for name, results in models.items():
        yield [name, *(cell for threads in counts for cell in _cells(results, threads))]
    means = (table.number(mean_speed_up(models, threads), 2) for threads in counts)
    yield ["geometric mean", *(cell for mean in means for cell in ("", mean, "", ""))]


def _cells(results: Results, threads: int) -> list[str]:
    ours = results[RELAYQ_INT8]
    if threads not in ours.rounds_ms:
        return ["failed" if ours.failure else "", "", "", ""]
    limit = ratio(results.get(LIMIT, Result()), ours, threads)
    return [
        table.milliseconds(ours.latency_ms[threads]),
        str(speed_up(results, threads) or ""),
        fastest_peer(results, threads) or "",
        table.number(100 * limit.median if limit else None, 0),
    ]


def draw(processors: Mapping[str, Sequence[Run]], path: Path) -> None:
    """A panel for each thread count, with a bar for each model and processor."""
    from matplotlib import figure, rc_context

    timed = {
        processor: {name: results for run in runs for name, results in run.models.items()}
        for processor, runs in processors.items()
    }
    names = [name for name in zoo.MODELS if any(name in models for models in timed.values())]
    counts = thread_counts(run for runs in processors.values() for run in runs)
    size = 2 + 3.4 * len(counts), 1.3 + len(names) * (0.1 + 0.18 * len(timed))
    chart, height = figure.Figure(size, layout="constrained"), 0.8 / len(timed)
    panels = chart.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, counts, strict=True):
        for place, (processor, models) in enumerate(timed.items()):
            bars = {
                names.index(name) - 0.4 + (place + 0.5) * height: found
                for name, results in models.items()
                if (found := speed_up(results, threads))
            }
            medians = [x.median for x in bars.values()]
            axes.barh(list(bars), medians, height, color=f"C{place}", label=processor)
            for row, x in bars.items():
                axes.plot([x.low, x.high], [row, row], color="black", linewidth=1)
                axes.text(x.high, row, f" {x.median:.2f}", va="center", fontsize=8)
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.set(title=table.threads(threads), xlabel="speed-up over the fastest peer")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12, y=0.02)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "relayq"}):
        chart.savefig(path, metadata={"Date": None})
