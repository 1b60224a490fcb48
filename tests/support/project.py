"""The project's own source files, and Python in a fresh process."""

import os
import subprocess
import sys

from support import REPOSITORY

# `relayq/passes` and the folders in `relayq/kernels` are links to those beside `relayq`.
PACKAGE_FOLDERS = {"relayq": "relayq", "passes": "relayq.passes", "kernels": "relayq.kernels"}


def source_files():
    """Each source file, with the name of the package that holds it."""
    found = {}
    for folder, package in PACKAGE_FOLDERS.items():
        for root, _, files in os.walk(REPOSITORY / folder):  # follows no link
            inner = os.path.relpath(root, REPOSITORY).split(os.sep)[1:]
            for file in files:
                if file.endswith(".py"):
                    found[REPOSITORY / root / file] = ".".join([package, *inner])
    return found


def run(*command, cwd=REPOSITORY, **environment):
    """What a command prints; its failure fails the test with all that it said."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **environment):
    """Run Python on this checkout, whatever is installed."""
    return run(sys.executable, *arguments, PYTHONPATH=REPOSITORY, **environment)


def assert_quickstart_succeeded(printed):
    def figures(label):
        [row] = [line for line in printed.splitlines() if line.startswith(label)]
        return map(float, row.split()[-2:])

    float_accuracy, int8_accuracy = figures("accuracy")
    float_size, int8_size = figures("size")
    assert float_accuracy > 98
    assert int8_accuracy >= float_accuracy - 0.5
    assert float_size / 4 < int8_size < float_size / 3.5  # a byte for each weight, and scales
    assert all(latency > 0 for latency in figures("latency at batch 1,"))
    assert "float32" not in printed
