"""Print what calibration costs beside NNCF, what its options give, and how much data is enough.

Each time is taken in a fresh process, once the kernel cache is warm, and counts the import of the
model. Peak memory is that of the whole process.
"""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import relayq
from benchmarks import arguments, fresh, measure, peers, scores, table, workloads, zoo
from benchmarks.contenders import runner
from benchmarks.machine import this_machine
from benchmarks.workloads import Feed

_NNCF = "NNCF"
_COUNTS = (1, 8, 64, 256)
_METHODS = ("max", "auto", _NNCF)
_OPTIONS: dict[str, dict[str, str]] = {
    "max": {"calibrate_mode": "max"},
    "auto": {},
    "power2": {"weight_scale": "power2"},
}
_ROUNDS = 15


def cost(source: Path, feeds: Sequence[Feed], method: str) -> tuple[float, float]:
    """Seconds, and peak gigabytes. `method` is a calibration mode, or NNCF."""
    warnings.simplefilter("ignore", relayq.AccuracyWarning)
    if method == _NNCF:
        # Where PyTorch is installed NNCF loads it, for nothing: seconds, and half a gigabyte.
        sys.modules["torch"] = None  # type: ignore[assignment]
        for library in ("nncf", "openvino"):  # loading them is not part of the time
            import_module(library)
    start = time.perf_counter()
    if method == _NNCF:
        with redirect_stdout(sys.stderr):
            peers.nncf_quantized(source, feeds)
    else:
        relayq.quantize(*relayq.frontend.from_onnx(source), feeds, calibrate_mode=method)
    return time.perf_counter() - start, fresh.peak_bytes() / 1e9


def cost_rows(name: str, data: Path, methods: Sequence[str]) -> list[list[str]]:
    source, feeds = zoo.model_path(name, data), workloads.load(name, data, samples=0).calibration
    rows = []
    for method in methods:
        try:
            seconds, peak = fresh.call(cost, source, feeds, method)
        except (ImportError, RuntimeError) as problem:  # NNCF is absent, or cannot take the model
            if method != _NNCF:
                raise
            print(f"NNCF failed: {problem!r}", file=sys.stderr)
        else:
            rows.append([name, method, f"{seconds:.1f}", f"{peak:.2f}"])
    return rows


def option_rows(name: str, data: Path, samples: int) -> list[list[str]]:
    workload = workloads.load(name, data, samples)
    mod, params = relayq.frontend.from_onnx(zoo.model_path(name, data))
    floats = workload.outputs(runner(relayq.build(mod, params)))
    qmods = {
        label: relayq.quantize(mod, params, workload.calibration, **options)
        for label, options in _OPTIONS.items()
    }
    runners = {label: runner(relayq.build(qmod, threads=1)) for label, qmod in qmods.items()}
    times = measure.latencies_ms(runners, workload.calibration[0], _ROUNDS)
    return [
        [
            name,
            label,
            f"{scores.worst_sqnr_db(floats, workload.outputs(run)):.1f}",
            f"{scores.percent_in_int8(relayq.layers(qmods[label])):.1f}",
            f"{times[label]:.2f}",
            f"{times[label] / times['max']:.2f}",
        ]
        for label, run in runners.items()
    ]


def accuracy_rows(name: str, data: Path, samples: int) -> list[list[str]]:
    """Every count is scored on the same samples, which none of them calibrates on."""
    source = zoo.model_path(name, data)
    workload = workloads.load(name, data, samples, calibration_samples=max(_COUNTS))
    mod, params = relayq.frontend.from_onnx(source)
    floats = workload.outputs(runner(relayq.build(mod, params)))

    def sqnr(count: int) -> str:
        if count > len(workload.calibration):
            return ""
        with warnings.catch_warnings(action="ignore", category=relayq.AccuracyWarning):
            qmod = relayq.quantize(mod, params, workloads.spread(workload.calibration, count))
        return f"{scores.worst_sqnr_db(floats, workload.outputs(runner(relayq.build(qmod)))):.1f}"

    return [[name, *map(sqnr, _COUNTS)]]


def print_table(header: str, names: Sequence[str], rows: Callable[[str], list[list[str]]]) -> bool:
    """False if no model was there to measure."""
    print(header, flush=True)
    notes = []
    for name in names:
        try:
            print(*map(table.line, rows(name)), sep="\n", flush=True)
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")
    print("", *notes, sep="\n")
    return len(notes) < len(names)


def main() -> int:
    parser = arguments.parser("benchmarks.calibration", __doc__, zoo.REFERENCE)
    parser.add_argument("--only", choices=("cost", "options", "accuracy"), help="print one table")
    parser.add_argument(
        "--methods", nargs="+", choices=_METHODS, default=_METHODS, help="the rows of the first"
    )
    parser.add_argument(
        "--samples", type=arguments.at_least(1), default=100, metavar="N",
        help="how many samples to score on (default: 100)",
    )  # fmt: skip
    args = parser.parse_args()
    print(this_machine(["relayq", "numpy", "nncf"]), end="\n\n")
    tables = {
        "cost": (
            table.header(["Model", "Method"], ["Time, s", "Peak memory, GB"]),
            lambda name: cost_rows(name, args.data, args.methods),
        ),
        "options": (
            table.header(["Model", "Options"], ["SQNR, dB", "Int8, %", "1 thread, ms", "Over max"]),
            lambda name: option_rows(name, args.data, args.samples),
        ),
        "accuracy": (
            table.header(["Model"], [f"SQNR from {count}, dB" for count in _COUNTS]),
            lambda name: accuracy_rows(name, args.data, args.samples),
        ),
    }
    measured = [
        print_table(header, args.names, rows)
        for title, (header, rows) in tables.items()
        if args.only in (None, title)
    ]
    return 0 if all(measured) else 1


if __name__ == "__main__":
    sys.exit(main())
