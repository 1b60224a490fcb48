"""Compare C bundles with the in-process runtime, and their size and start with ONNX Runtime's."""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import relayq
from benchmarks import arguments, measure, peers, table, workloads, zoo
from benchmarks.contenders import Contenders, runner
from benchmarks.machine import this_machine
from benchmarks.workloads import Feed

_MODELS = ("mnist-8", "version-RFB-320", "silero_vad_16k_sequence", "resnet18", "distilbert")
_BURST_MS = 250
_LEGEND = """\
Times are medians. Ratio is the in-process time over the bundle's: above 1, the bundle is the
faster. Code is the machine code in the bundle's object; ONNX Runtime's library is {library}.
First result is the time from starting a process to its exit, on one thread, with the files in
the page cache. ONNX Runtime runs its own int8 form from Python; its last column leaves out
Python's start and the imports, and is what a C program could hope for."""

# It prints the seconds that the session and its first run took.
_ONNXRUNTIME_PROGRAM = """
import sys, time
import numpy, onnxruntime
feed = dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]).run(None, feed)
print(time.perf_counter() - start)
"""


class Program:
    """A bundle's example program, with its input files."""

    def __init__(self, qmod: relayq.IRModule, feed: Feed, folder: Path, threads: int) -> None:
        shape = {name: array.shape for name, array in feed.items()}
        self.bundle = relayq.export.to_bundle(qmod, folder, shape=shape, threads=threads)
        subprocess.run(["make", "--silent"], cwd=folder, check=True)
        count = len(self.bundle.inputs) + len(self.bundle.outputs)
        self._files = [folder / f"{index}.raw" for index in range(count)]
        for tensor, path in zip(self.bundle.inputs, self._files, strict=False):
            feed[tensor.name].astype(tensor.dtype).tofile(path)

    def command(self, *options: object) -> list[object]:
        return [self.bundle.folder / self.bundle.name, *options, *self._files]


def timed(command: Sequence[object]) -> tuple[float, str]:
    """The milliseconds that a process takes, and what it prints."""
    start = time.perf_counter()
    printed = subprocess.check_output(list(map(str, command)), text=True)
    return 1e3 * (time.perf_counter() - start), printed


def latencies(program: Program, model: relayq.Model, feed: Feed, rounds: int) -> list[str]:
    """In bursts that take turns, so that a busy spell slows both alike."""
    inside, outside = [], []
    for _ in range(rounds):
        inside += measure.latencies_ms({"": runner(model)}, feed, rounds=1).values()
        _, printed = timed(program.command("-r", int(_BURST_MS / inside[-1]) + 1))
        outside.append(float(printed.split()[0]))
    in_process, bundled = statistics.median(inside), statistics.median(outside)
    return [f"{in_process:.3f}", f"{bundled:.3f}", f"{in_process / bundled:.2f}"]


def first_results(program: Program, peer: Path, feed: Feed, rounds: int) -> list[str]:
    inputs = program.bundle.folder / "feed.npz"
    np.savez(inputs, **feed)
    runs = []
    for _ in range(rounds):
        bundled, _ = timed(program.command("-t", 1))
        whole, seconds = timed([sys.executable, "-c", _ONNXRUNTIME_PROGRAM, peer, inputs])
        runs.append((bundled, whole, 1e3 * float(seconds)))
    return [f"{statistics.median(column):,.1f}" for column in zip(*runs, strict=True)]


def figures(model: Contenders, thread_counts: Sequence[int], rounds: int) -> list[str]:
    qmod, feed, cells = model.quantized, model.calibration[0], []
    if model.source.stem in zoo.TRANSFORMERS:
        peer = peers.onnxruntime_dynamic(model.source)
    else:  # on some small models, only its default form works
        per_channel = model.source.stem not in zoo.SMALL
        peer = peers.onnxruntime_static(model.source, model.calibration, per_channel)
    with TemporaryDirectory() as folder:
        programs = {n: Program(qmod, feed, Path(folder, str(n)), n) for n in thread_counts}
        for threads, program in programs.items():
            cells += latencies(program, relayq.build(qmod, threads=threads), feed, rounds)
        program = programs[min(programs)]
        sizes = (program.bundle.code_size, program.bundle.weights_size)
        cells += [f"{size / 1e3:,.0f}" for size in sizes]
        return cells + first_results(program, peer, feed, rounds)


def onnxruntime_library() -> str:
    spec = find_spec("onnxruntime")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    sizes = [path.stat().st_size for path in folder.glob("capi/libonnxruntime.*")] if folder else []
    return f"{max(sizes) / 1e3:,.0f} kB" if sizes else "not installed"


def main() -> int:
    parser = arguments.parser("benchmarks.bundle", __doc__, _MODELS)
    parser.add_argument("--threads", type=arguments.at_least(1), nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=arguments.at_least(1), default=measure.ROUNDS)
    args = parser.parse_args()
    thread_counts = sorted(set(args.threads))
    columns = []
    for threads in thread_counts:
        columns += [f"In process, {threads} thread{'s' * (threads > 1)}, ms", "Bundle, ms", "Ratio"]
    columns += [
        "Code, kB",
        "Weights, kB",
        "First result, ms",
        "ONNX Runtime, ms",
        "Its session, ms",
    ]
    print(this_machine(["relayq", "llvmlite", "onnxruntime"]), end="\n\n")
    print(table.header(["Model"], columns), flush=True)
    notes, measured = [], False
    for name in args.names:
        try:
            workload, remark = workloads.load_or_random(name, args.data, samples=0)
            model = Contenders(zoo.model_path(name, args.data), workload.calibration)
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")
            continue
        notes += [remark] if remark else []
        print(table.line([name, *figures(model, thread_counts, args.rounds)]), flush=True)
        measured = True
    print("", _LEGEND.format(library=onnxruntime_library()), *notes, sep="\n")
    return 0 if measured else 1


if __name__ == "__main__":
    sys.exit(main())
