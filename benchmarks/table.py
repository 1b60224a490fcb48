"""Results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.measure import Result, ratio

LEGEND = """\
The runtimes take turns in rounds, and a time is the median of those. Ratio is a row's time over
relayq int8's in the same round, as a median with its quartiles: above 1, relayq int8 is the faster.
SQNR (of the worst output) and agreement are against ONNX Runtime's float results. Int8 is the share
of multiply-adds that integer kernels do."""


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
            latency = result.latency_ms.get(count)
            if latency is None:
                cells += [f"failed: {result.failure}", ""]
            else:
                relative = None if result is ours else ratio(result, ours, count)
                cells += [milliseconds(latency), str(relative or "")]
        accuracy = [result.sqnr_db, result.agreement, result.top1] if self._accuracy else []
        share = [result.int8_share] * self._int8_share
        return cells + [number(figure, 1) for figure in accuracy + share]


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def milliseconds(time: float | None) -> str:
    return number(time, 3 if time and time < 1 else 2)


def number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"
