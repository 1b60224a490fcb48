"""Write the manual's figures and chart from the files in benchmarks/results."""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import runs, summary, table, zoo
from benchmarks.runs import Run

START = "<!-- `python -m benchmarks.manual` writes from here -->"
END = "<!-- to here -->"
_CHART = "![Bars of relayq's speed-up over the fastest peer, for each model](speed.svg)"

Processors = Mapping[str, Sequence[Run]]


@dataclass(frozen=True)
class Printed:
    """A table as a benchmark printed it, from one that writes no file of its rounds."""

    title: str
    command: str  # empty if no one command measures it
    processor: str
    method: str
    columns: list[str]
    shown: list[str]  # the columns that the manual has; with none, it only links to the file
    rows: list[list[str]]

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def printed(root: Path) -> dict[str, Printed]:
    """By the name of the file, whose number gives the manual's order."""
    paths = sorted(root.glob("benchmarks/results/tables/*.json"))
    return {path.name: Printed(**json.loads(path.read_text(encoding="utf-8"))) for path in paths}


def accuracy(root: Path) -> Printed | None:
    return next((each for each in printed(root).values() if each.title == "Accuracy"), None)


def recorded(root: Path) -> Processors:
    """Every file counts, so that nobody chooses among them."""
    found: dict[str, list[Run]] = {}
    for run in map(runs.load, sorted(root.glob("benchmarks/results/*.json"))):
        found.setdefault(run.processor, []).append(run)
    return found


def with_settings(processors: Processors, *, default: bool) -> Processors:
    return {
        name: chosen
        for name, its_runs in processors.items()
        if (chosen := [run for run in its_runs if default != bool(run.settings.departures())])
    }


def pages(root: Path) -> dict[Path, str]:
    """What each page with a generated block should hold."""
    defaults, others = (with_settings(recorded(root), default=x) for x in (True, False))
    readme, figures = ([_headline(defaults)], [_CHART]) if defaults else ([], [])
    for processor, its_runs in defaults.items():
        sources = _sources({processor: its_runs})
        figures += [f"### {processor}", sources, summary.speed_table(its_runs)]
    if others:
        figures += ["### Other settings", _sources(others), _headline(others)]
    figures += _printed_sections(printed(root))
    if found := accuracy(root):
        readme.append(_accuracy_headline(found))
    blocks = {root / "README.md": readme, root / "docs/figures.md": figures}
    return {page: _filled(page, parts) for page, parts in blocks.items()}


def _sources(processors: Processors) -> str:
    every = (run for its_runs in processors.values() for run in its_runs)
    return " ".join(dict.fromkeys(f"{x.settings.rounds} rounds on {x.machine}" for x in every))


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


def _accuracy_headline(found: Printed) -> str:
    models = [row for row in found.records() if row["Model"] in zoo.REFERENCE]
    peers = [name for name in found.shown if name.startswith(("ONNX Runtime", "OpenVINO"))]
    best = (max(float(row[x]) for x in peers if row[x][:1].isdigit()) for row in models)
    lines = [
        table.header(["SQNR, dB"], [row["Model"] for row in models]),
        table.line(["relayq", *(row["relayq"] for row in models)]),
        table.line(["the better peer", *(table.number(db, 1) for db in best)]),
    ]
    return "\n".join(lines)


def _printed_sections(tables: Mapping[str, Printed]) -> Iterator[str]:
    links = []
    for name, each in tables.items():
        if not each.shown:
            links.append(f"- [{each.title}](../benchmarks/results/tables/{name})")
            continue
        source = f"`{each.command}`, on" if each.command else "On"
        rows = (table.line(row[column] for column in each.shown) for row in each.records())
        yield f"## {each.title}"
        yield f"{source} {each.processor}. {each.method}"
        yield "\n".join([table.header(each.shown[:1], each.shown[1:]), *rows])
    if links:
        yield from ("## More tables", "\n".join(links))


def _filled(page: Path, parts: Sequence[str]) -> str:
    block = f"{re.escape(START)}.*?{re.escape(END)}"
    before, after = re.split(block, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return before + "\n\n".join([START, *parts, END]) + after


def write(root: Path) -> None:
    for page, text in pages(root).items():
        page.write_text(text, encoding="utf-8")
    chart = root / "docs/speed.svg"
    if defaults := with_settings(recorded(root), default=True):
        summary.draw(defaults, chart)
    else:
        chart.unlink(missing_ok=True)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.manual", description=__doc__).parse_args()
    try:
        write(zoo.REPOSITORY)
    except ValueError as problem:
        sys.exit(str(problem))
