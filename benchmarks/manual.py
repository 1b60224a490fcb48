"""Write the manual's speed tables and chart from the runs in benchmarks/results."""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import runs, summary, table, zoo
from benchmarks.runs import Run

START = "<!-- `python -m benchmarks.manual` writes from here -->"
END = "<!-- to here -->"
_CHART = "![Bars of relayq's speed-up over the fastest peer, for each model and processor]({})"

Processors = Mapping[str, Sequence[Run]]


def recorded(root: Path) -> Processors:
    """Every file counts, so that nobody chooses among them."""
    found: dict[str, list[Run]] = {}
    for run in map(runs.load, sorted(root.glob("benchmarks/results/*.json"))):
        found.setdefault(run.processor, []).append(run)
    return found


def with_default_settings(processors: Processors) -> Processors:
    return {
        name: chosen
        for name, its_runs in processors.items()
        if (chosen := [run for run in its_runs if not run.settings.departures()])
    }


def pages(root: Path) -> dict[Path, str]:
    """What each page with a generated block should hold."""
    processors = recorded(root)
    tables = [part for item in processors.items() for part in _section(*item)]
    headline = []
    if defaults := with_default_settings(processors):
        tables.insert(0, _CHART.format("speed.svg"))
        headline = [_CHART.format("docs/speed.svg"), _headline(defaults)]
    blocks = {root / "README.md": headline, root / "docs/performance.md": tables}
    return {page: _filled(page, parts) for page, parts in blocks.items()}


def _section(processor: str, its_runs: Sequence[Run]) -> list[str]:
    sources = (
        f"- {', '.join([*run.settings.departures(), f'{run.settings.rounds} rounds'])}"
        f": {run.machine}"
        for run in its_runs
    )
    return [f"### {processor}", summary.speed_table(its_runs), "\n".join(dict.fromkeys(sources))]


def _headline(processors: Processors) -> str:
    counts = summary.thread_counts(run for its_runs in processors.values() for run in its_runs)
    heads = [x for n in counts for x in (f"Speed-up, {table.threads(n)}", "Lowest")]
    rows = (
        table.line([processor, f"{len(models)} {group}", *_mean_and_lowest(models, counts)])
        for processor, its_runs in processors.items()
        for group, models in summary.groups(its_runs).items()
    )
    return "\n".join([table.header(["Processor", "Models"], heads), *rows])


def _mean_and_lowest(models: summary.Models, counts: Sequence[int]) -> Iterator[str]:
    for threads in counts:
        mean = summary.mean_speed_up(models, threads)
        each = (summary.speed_up(results, threads) for results in models.values())
        yield table.number(mean, 2)
        yield str(min(filter(None, each))) if mean else ""


def _filled(page: Path, parts: Sequence[str]) -> str:
    block = f"{re.escape(START)}.*?{re.escape(END)}"
    before, after = re.split(block, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return before + "\n\n".join([START, *parts, END]) + after


def write(root: Path) -> None:
    for page, text in pages(root).items():
        page.write_text(text, encoding="utf-8")
    chart = root / "docs/speed.svg"
    if defaults := with_default_settings(recorded(root)):
        summary.draw(defaults, chart)
    else:
        chart.unlink(missing_ok=True)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.manual", description=__doc__).parse_args()
    try:
        write(zoo.REPOSITORY)
    except ValueError as problem:
        sys.exit(str(problem))
