"""The CUDA tests and then the benchmark, within a time limit, with the results in one file.

    python -m benchmarks.gpu_check RESULTS.md

It needs no network and no install of relayq. Each step is a process of its own, so a fault or a
hang on the GPU costs only that step. The exit status is 0 unless a step failed or was cut.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TextIO

from benchmarks import zoo

PACKAGES = ("numpy", "numba", "llvmlite", "numba-cuda", "nvidia-nvvm", "onnx", "torch", "tensorrt")
FIRST_KERNEL = """
import relayq
from relayq.backend.cuda import find_gpu, toolkit
print("CUDA toolkit:", toolkit.home())
print("GPU:", getattr(find_gpu(), "name", "the simulator"))
x = relayq.var("x", shape=(3,))
assert relayq.build(relayq.IRModule.from_expr(x * x), target="cuda")([1, 2, 3]).sum() == 14
"""
ON_THE_SIMULATOR = "import os; os.environ['NUMBA_ENABLE_CUDASIM'] = '1'"
PYTEST = ("-m", "pytest", "-m", "", "-p", "no:cacheprovider", "--tb=short", "-q")
SHARE_FOR_TESTS = 0.5  # of the time, at most
SECONDS_TO_STOP = 5


class Steps:
    """Runs Python, and adds each outcome to the results as soon as it is known."""

    def __init__(self, results: TextIO, environment: dict[str, str]) -> None:
        self.unfinished: list[str] = []
        self.skipping: list[str] = []
        self._results = results
        self._environment = environment
        self._writing = threading.Lock()

    def write(self, text: str) -> None:
        with self._writing:
            for stream in (self._results, sys.stdout):
                print(text, end="\n\n", file=stream, flush=True)

    def run(self, title: str, deadline: float, *arguments: str) -> bool:
        start = time.monotonic()
        outcome, printed = self.attempt(deadline, *arguments)
        self.note(f"{title} ({time.monotonic() - start:.0f} s)", outcome, printed)
        return outcome == "passed"

    def note(self, title: str, outcome: str, printed: str) -> None:
        if outcome != "passed":
            self.unfinished.append(f"{title}: {outcome}")
        elif re.search(r"^skipped\b", printed, re.IGNORECASE | re.MULTILINE):
            self.skipping.append(f"{title}: skipped, in part or whole")
        listing = f"\n\n````\n{printed.strip()}\n````" if printed.strip() else ""
        self.write(f"## {title}: {outcome}{listing}")

    def attempt(self, deadline: float, *arguments: str) -> tuple[str, str]:
        """Its outcome and what it printed."""
        if (seconds := deadline - time.monotonic() - SECONDS_TO_STOP) <= 0:
            return "not started, for lack of time", ""
        with TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=zoo.REPOSITORY,
                env=self._environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            try:
                status = process.wait(seconds)
                outcome = f"failed with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                outcome = "stopped at its time limit"
                _stop(process)
            output.seek(0)
            return outcome, output.read()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def environment_for(scratch: Path, rehearsal: bool) -> dict[str, str]:
    defaults = {
        "RELAYQ_CACHE_DIR": str(scratch / "kernels"),
        "RELAYQ_ZOO": str(scratch / "zoo"),
        "RELAYQ_RANDOM_WEIGHTS": "1",
        "OMP_NUM_THREADS": "2",
    }
    fixed = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "NUMBA_ENABLE_CUDASIM": "0"}
    return defaults | dict(os.environ) | fixed | ({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})


def describe_software() -> str:
    versions = {"Python": platform.python_version()}
    for name in PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        versions[name] = found.version if found else "absent"
    return ", ".join(map(" ".join, versions.items()))


def run_tests(steps: Steps, deadline: float, selection: str) -> None:
    """Nearly all their time goes on compiling, so they run side by side."""
    collect = "--collect-only", "tests/cuda", "-k", selection
    outcome, listing = steps.attempt(deadline, *PYTEST, *collect)
    if outcome != "passed":
        steps.note("Finding the tests", outcome, listing)
    tests = [line for line in listing.splitlines() if re.match(r"tests/cuda/\w+\.py::", line)]
    whole_models = [test for test in tests if "test_reference_models" in test]
    others, cores = [test for test in tests if test not in whole_models], os.cpu_count() or 1
    count = min(max(cores - len(whole_models), 2), len(others))
    parts = {f"Tests, part {n + 1} of {count}": others[n::count] for n in range(count)}
    parts |= {test.partition("::")[2]: [test] for test in whole_models}
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda title: steps.run(title, deadline, *PYTEST, *parts[title]), parts))


def run_benchmark(steps: Steps, deadline: float, models: list[str]) -> None:
    """A model may take twice its share of the time that is left."""
    for done, name in enumerate(models):
        share, now = min(2 / (len(models) - done), 1), time.monotonic()
        steps.run(
            f"Benchmark of {name}", now + share * (deadline - now), "-m", "benchmarks.gpu", name
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("results", type=Path, help="a new Markdown file")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit; by default 9")
    parser.add_argument("-k", metavar="WORDS", help="only these tests, as pytest takes it")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: emulate one, and time nothing"
    )
    args = parser.parse_args()
    start, seconds = time.monotonic(), 60 * args.minutes
    way = "ptx" if args.rehearse else "hardware"
    try:
        results = args.results.open("x", encoding="utf-8")
    except OSError as problem:
        parser.error(f"cannot make {str(args.results)!r}: {problem.strerror}")
    with results, TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        steps = Steps(results, environment_for(Path(scratch), args.rehearse))
        steps.write(f"# relayq {'in a rehearsal, with no GPU' if args.rehearse else 'on a GPU'}")
        steps.write(describe_software())
        deadline = start + SHARE_FOR_TESTS * seconds
        if steps.run(
            "A first kernel", deadline, "-c", ON_THE_SIMULATOR * args.rehearse + FIRST_KERNEL
        ):
            run_tests(steps, deadline, f"{way} and ({args.k})" if args.k else way)
            # The aim is set on ResNet-50, so that is the last to be cut.
            run_benchmark(steps, start + seconds, sorted(zoo.REFERENCE, key="resnet50".__ne__))
        remarks = "\n".join(f"- {line}" for line in steps.unfinished + steps.skipping)
        steps.write(f"## Summary\n\n{remarks or 'Every step passed.'}")
    return int(bool(steps.unfinished))


if __name__ == "__main__":
    sys.exit(main())
