"""The one command for a machine with a GPU, as far as it can go without one."""

import io
import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import gpu_check
from relayq.backend.cuda import compiler
from support import REPOSITORY


def check(results, *options, **environment):
    """Its status and its results, where platformdirs cannot be imported."""
    (absent := results.parent / "absent").mkdir(exist_ok=True)
    (absent / "platformdirs.py").write_text("raise ModuleNotFoundError('platformdirs')")
    ours = {name: value for name, value in os.environ.items() if not name.startswith("RELAYQ_")}
    command = [sys.executable, "-m", "benchmarks.gpu_check", results, *options]
    settings = ours | environment | {"PYTHONPATH": str(absent)}
    status = subprocess.run(command, cwd=REPOSITORY, env=settings, capture_output=True).returncode
    return status, results.read_text()


def outcomes(text):
    return dict(re.findall(r"^## (.*) \(\d+ s\): (.*)", text, re.MULTILINE))


def test_without_a_gpu_it_fails_and_says_why(tmp_path):
    status, text = check(tmp_path / "results.md", CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="1")
    assert (status, outcomes(text)) == (1, {"A first kernel": "failed with status 1"})
    assert "NVIDIA GPU" in text


def test_it_overwrites_no_file(tmp_path):
    (results := tmp_path / "notes.md").write_text("mine")
    assert check(results) == (2, "mine")


def test_a_step_that_hangs_is_stopped_and_what_it_printed_is_kept(monkeypatch):
    monkeypatch.setattr(gpu_check, "SECONDS_TO_STOP", 0.1)
    steps = gpu_check.Steps(results := io.StringIO(), dict(os.environ))
    hang = "from signal import *; signal(SIGINT, SIG_IGN); print('a row'); pause()"
    deadline = time.monotonic() + 3
    assert not steps.run("First", deadline, "-S", "-c", hang)
    assert not steps.run("Second", deadline, "-c", "")
    expected = {"First": "stopped at its time limit", "Second": "not started, for lack of time"}
    assert outcomes(results.getvalue()) == expected
    assert "a row" in results.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(not compiler.is_installed(), reason="needs the cuda extra")
def test_a_rehearsal_runs_the_tests_and_then_the_benchmark(tmp_path):
    status, text = check(tmp_path / "results.md", "--rehearse", "-k", "device_arrays_are_read")
    models = ["resnet50", "resnet18", "mobilenetv2", "minilm", "distilbert", "vit"]
    titles = ["A first kernel", "Tests, part 1 of 1", *(f"Benchmark of {name}" for name in models)]
    assert list(outcomes(text).items()) == [(title, "passed") for title in titles], text
    assert status == 0 and "1 passed" in text
    assert re.findall(r"(?m)^- (.*) \(.*: skipped", text) == titles[2:]
