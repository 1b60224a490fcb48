"""Print what a service cares about: start-up, resident memory, and latency on a crowded machine."""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import relayq
from benchmarks import arguments, peers, table, workloads, zoo
from benchmarks.contenders import RELAYQ_INT8, Contenders, KeptContenders
from benchmarks.first_result import resident_mb
from benchmarks.machine import this_machine
from benchmarks.workloads import Array, Feed
from relayq.backend.memory import lives_of, most_bytes_alive
from relayq.backend.targets import instruction_set
from relayq.export.bundle.planning import plan
from relayq.export.bundle.sizes import choose_sizes
from relayq.host.limits import usable_cores
from relayq.runtime.expressions import fixed_number
from relayq.runtime.program import Program, round_up

_BURST_SECONDS = 0.4
_MOST_SHAPES = 1250


def start_rows(model: Contenders, rounds: int) -> Iterator[list[str]]:
    """Fresh processes take turns. A first round, which is not counted, fills every cache."""
    with TemporaryDirectory() as folder:
        commands = _commands(model, Path(folder))
        runs = [
            {name: _time_process(command, Path(folder)) for name, command in commands.items()}
            for _ in range(1 + rounds)
        ]
    medians = {name: np.median([run[name] for run in runs[1:]], axis=0) for name in commands}
    for name, figures in medians.items():
        (seconds, mb), ratios = figures, figures / medians[RELAYQ_INT8]
        yield [name, f"{seconds:.2f}", f"{ratios[0]:.2f}", f"{mb:.0f}", f"{ratios[1]:.2f}"]


def _commands(model: Contenders, folder: Path) -> dict[str, list[object]]:
    source, calibration = model.source, model.calibration
    ours, feed, threads = folder / "model.rq", folder / "feed.npz", usable_cores()
    relayq.save(model.quantized, ours)
    np.savez(feed, **calibration[0])
    commands: dict[str, list[object]] = {RELAYQ_INT8: ["relayq", ours, feed, threads]}
    with _unless_it_fails("ONNX Runtime"):
        if source.stem in zoo.TRANSFORMERS:  # its faster form for these
            onnxruntime = peers.onnxruntime_dynamic(source)
        else:
            onnxruntime = peers.onnxruntime_static(source, calibration)
        commands["ONNX Runtime int8"] = ["onnxruntime", onnxruntime, feed, threads]
    with _unless_it_fails("OpenVINO"):
        openvino = ["openvino", peers.openvino_static(source, calibration), feed, threads]
        commands["OpenVINO int8"] = openvino
        commands["OpenVINO int8, with its model cache"] = [*openvino, folder / "compiled"]
    return commands


@contextlib.contextmanager
def _unless_it_fails(peer: str) -> Iterator[None]:
    """A peer that is absent, or cannot quantize the model, costs only its own rows."""
    try:
        yield
    except Exception as problem:
        print(f"{peer} was left out: {problem!r}", file=sys.stderr)


def _time_process(job: Sequence[object], folder: Path) -> tuple[float, float]:
    """Seconds to the first result, and peak megabytes. All get bytecode, as an install does."""
    command = [sys.executable, "-m", "benchmarks.first_result", *map(str, job)]
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=zoo.REPOSITORY, env=os.environ | bytecode, stdout=subprocess.PIPE, text=True
    ) as process:
        marks = [(time.perf_counter() - start, line) for line in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    (seconds, _), (_, peak) = marks
    return seconds, float(peak)


def crowd_rows(model: Contenders, rounds: int) -> Iterator[list[str]]:
    """Against one thread on an idle machine."""
    cores = usable_cores()
    cases = [(1, 0), (cores, 0), (2 * cores, 0), (cores, 1), (cores, cores), (1, cores)]
    built = {threads: relayq.build(model.quantized, threads=threads) for threads, _ in cases}
    times: dict[tuple[int, int], list[float]] = {case: [] for case in cases}
    for _, (threads, neighbours) in itertools.product(range(rounds), times):
        with _busy_processes(neighbours):
            times[threads, neighbours] += _burst(built[threads], model.calibration[0])
    alone = statistics.median(times[1, 0])
    for case, seen in times.items():
        figures = (statistics.median(seen), statistics.mean(seen), np.percentile(seen, 95))
        yield [*map(str, case), f"{figures[0] * 1e3:.2f}", *(f"{x / alone:.2f}" for x in figures)]


def _burst(model: relayq.Model, feed: Feed) -> list[float]:
    model.run(feed)
    marks = [time.perf_counter()]
    while marks[-1] < marks[0] + _BURST_SECONDS:
        model.run(feed)
        marks.append(time.perf_counter())
    return list(np.diff(marks))


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
            process = running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            running.callback(process.kill)
            assert process.stdout is not None
            process.stdout.readline()
        yield


def program_for(mod: relayq.IRModule, feed: Feed, threads: int = 2) -> Program:
    sizes = choose_sizes(mod.main, {name: array.shape for name, array in feed.items()})
    return plan(mod.main, sizes, instruction_set("cpu"), threads).run.program


def arena_rows(model: Contenders, rounds: int) -> Iterator[list[str]]:
    """Against the largest set of tensors that are alive at once."""
    program = program_for(model.quantized, model.calibration[0])
    lives, arena = lives_of(program.body), fixed_number(program.arena_bytes)
    alive = most_bytes_alive(lives, {x: round_up(fixed_number(x.nbytes)) for x in lives})
    yield [f"{arena // 1024:,}", f"{alive // 1024:,}", f"{arena / alive:.3f}"]


def growth_rows() -> list[list[str]]:
    """Of the quickstart's network, whose calls are short enough to make this many."""
    folder = zoo.REPOSITORY / "tutorials" / "digits"
    with np.load(folder / "data.npz") as data:
        images = np.resize(data["calibration"], (_MOST_SHAPES, *data["calibration"].shape[1:]))
    mod, params = relayq.frontend.from_onnx(folder / "model.onnx")
    # Here, growth could hide in the memory that quantizing has freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_growth, relayq.quantize(mod, params, images[:32]), images).result()


def _growth(qmod: relayq.IRModule, images: Array) -> list[list[str]]:
    model, rows = relayq.build(qmod), []
    cases = {
        "100,000 inferences": ([1] * 1000, [1] * 100_000),
        "1,000 new shapes": (range(_MOST_SHAPES, 1000, -1), range(1000, 0, -1)),
    }
    for name, phases in cases.items():
        marks = []
        for batches in phases:
            for batch in batches:
                model(images[:batch])
            marks.append(resident_mb())
        rows.append([name, *(f"{mb:.1f}" for mb in marks), f"{marks[1] / marks[0]:.3f}"])
    return rows


def main() -> int:
    parser = arguments.parser("benchmarks.service", __doc__, ("resnet50", "distilbert"))
    parser.add_argument("--rounds", type=arguments.at_least(1), default=5, metavar="N")
    args = parser.parse_args()
    models = {}
    for name in args.names:
        try:
            workload, _ = workloads.load_or_random(name, args.data, samples=0)
            models[name] = KeptContenders(zoo.model_path(name, args.data), workload.calibration)
        except zoo.Unavailable as reason:
            print(f"{name} was left out: {reason}.", file=sys.stderr)
    print(this_machine(["relayq", "onnxruntime", "openvino"]))
    for rows, labels, figures in (
        (start_rows, ["Runtime"], ["First result, s", "Ratio", "Peak memory, MB", "Ratio"]),
        (crowd_rows, [], ["Threads", "Busy processes", "Median, ms", "Median", "Mean", "95%"]),
        (arena_rows, [], ["Arena, kB", "Alive at once, kB", "Ratio"]),
    ):
        print("", table.header(["Model", *labels], figures), sep="\n")
        for name, model in models.items():
            for index, row in enumerate(rows(model, args.rounds)):
                print(table.line(["" if index else name, *row]), flush=True)
    print("", table.header(["Work"], ["Before, MB", "After, MB", "Ratio"]), sep="\n")
    print(*map(table.line, growth_rows()), sep="\n")
    return 0 if models else 1


if __name__ == "__main__":
    sys.exit(main())
