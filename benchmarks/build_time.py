"""Print how long a model takes to import, quantize and build, in fresh processes.

Quantizing compiles kernels too, so it and building each get a process and a kernel cache of
their own. The caches start empty, and the second round finds what the first left.
"""

import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import relayq
from benchmarks import arguments, table, workloads, zoo
from benchmarks.machine import this_machine
from benchmarks.workloads import Feed

_STAGES = ("Import, s", "Quantize, s", "Build, s", "First call, s")


def time_quantizing(source: Path, feeds: Sequence[Feed], cache: str) -> tuple[list[float], str]:
    """Also gives the quantized module, as text."""
    os.environ["RELAYQ_CACHE_DIR"] = cache
    start = time.perf_counter()
    mod, params = relayq.frontend.from_onnx(source)
    imported = time.perf_counter()
    qmod = relayq.quantize(mod, params, feeds)
    return [imported - start, time.perf_counter() - imported], str(qmod)


def time_building(text: str, feed: Feed, cache: str) -> list[float]:
    os.environ["RELAYQ_CACHE_DIR"] = cache
    qmod = relayq.parse(text)
    start = time.perf_counter()
    model = relayq.build(qmod)
    built = time.perf_counter()
    model.run(feed)
    return [built - start, time.perf_counter() - built]


def time_stages(source: Path, feeds: Sequence[Feed], caches: str) -> list[float]:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        times, text = fresh.submit(time_quantizing, source, feeds, f"{caches}/quantize").result()
        return times + fresh.submit(time_building, text, feeds[0], f"{caches}/build").result()


def count_files(folder: str) -> int:
    return sum(path.is_file() for path in Path(folder).rglob("*"))


def main() -> int:
    args = arguments.parser("benchmarks.build_time", __doc__, zoo.REFERENCE).parse_args()
    print(this_machine(["relayq", "numba", "llvmlite"]), end="\n\n")
    print(table.header(["Model", "Kernel cache"], [*_STAGES, "Files added"]), flush=True)
    notes, measured = [], False
    for name in args.names:
        try:
            source = zoo.model_path(name, args.data)
            workload, remark = workloads.load_or_random(name, args.data, samples=0)
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")
            continue
        notes += [remark] if remark else []
        with TemporaryDirectory() as caches:
            for state in ("empty", "warm"):
                before = count_files(caches)
                times = [f"{t:.2f}" for t in time_stages(source, workload.calibration, caches)]
                added = count_files(caches) - before
                print(table.line([name, state, *times, str(added)]), flush=True)
        measured = True
    print("", *notes, sep="\n")
    return 0 if measured else 1


if __name__ == "__main__":
    sys.exit(main())
