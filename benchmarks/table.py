"""Results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.measure import Result

_INT8_EXTENSIONS = ("avx2", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp")

LEGEND = """\
Times are medians of interleaved bursts. Ratio is a row's time over relayq int8's: above 1,
relayq int8 is the faster. SQNR (of the worst output) and agreement are against ONNX Runtime's
float results. Int8 is the share of multiply-adds that integer kernels do."""


def machine(packages: Iterable[str]) -> str:
    """The processor and the versions of those packages that are installed."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    processor = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:  # a virtual machine often hides all but the brand in the name
        processor += f", family {facts['cpu family']} model {facts['model']}"
    offered = facts.get("flags", facts.get("Features", "")).split()
    flags = [flag for flag in _INT8_EXTENSIONS if flag in offered]
    versions = [f"Python {platform.python_version()}"]
    for package in packages:
        versions += [f"{package} {d.version}" for d in metadata.distributions(name=package)][:1]
    hardware = ", ".join([f"{os.cpu_count()} cores", *flags])
    return f"{processor} ({hardware}); {', '.join(versions)}."


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(labels: Sequence[str], figures: Sequence[str]) -> str:
    """Labels are set to the left and figures to the right."""
    return f"{line([*labels, *figures])}\n{line(['---'] * len(labels) + ['---:'] * len(figures))}"


class Table:
    """Prints a model at a time, so a long run shows its results as they come."""

    def __init__(
        self, thread_counts: Sequence[int], *, accuracy: bool, int8_share: bool = True
    ) -> None:
        self._int8_share = int8_share
        self._thread_counts, self._accuracy = thread_counts, accuracy

    def header(self) -> str:
        figures = []
        for count in self._thread_counts:
            figures += [f"{threads(count)}, ms", "Ratio"]
        if self._accuracy:
            figures += ["SQNR, dB", "Agreement, %", "Top-1, %"]
        return header(["Model", "Runtime"], figures + ["Int8, %"] * self._int8_share)

    def rows(self, model: str, results: Mapping[str, Result]) -> str:
        """Ratios are to the first of the results."""
        ours = next(iter(results.values()))
        return "\n".join(
            line(["" if index else model, name, *self._figures(result, ours)])
            for index, (name, result) in enumerate(results.items())
        )

    def _figures(self, result: Result, ours: Result) -> list[str]:
        cells = []
        for count in self._thread_counts:
            latency, base = result.latency_ms.get(count), ours.latency_ms.get(count)
            if latency is None:
                cells += [f"failed: {result.failure}", ""]
            else:
                ratio = latency / base if base and result is not ours else None
                cells += [milliseconds(latency), number(ratio, 2)]
        accuracy = [result.sqnr_db, result.agreement, result.top1] if self._accuracy else []
        share = [result.int8_share] * self._int8_share
        return cells + [number(figure, 1) for figure in accuracy + share]


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def milliseconds(time: float | None) -> str:
    return number(time, 3 if time and time < 1 else 2)


def number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"
