"""The tutorials on PyTorch and ONNX models run as they are, and keep their accuracy."""

import pytest

from support.project import run_python

pytestmark = pytest.mark.slow


def run_tutorial(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return run_python(f"tutorials/{name}.py")


def figures(printed, label, count):
    [row] = [line for line in printed.splitlines() if line.startswith(label)]
    return [float(figure) for figure in row.split()[-count:]]


def test_the_pytorch_tutorial_segments_as_well_in_int8():
    printed = run_tutorial("quantize_pytorch", "torch", "onnxscript")
    in_pytorch, in_float, in_int8 = figures(printed, "accuracy", 3)
    assert in_pytorch > 80
    assert in_float == pytest.approx(in_pytorch, abs=0.02)
    assert in_int8 > in_pytorch - 0.5
    assert "float32" not in printed
    assert "kept in float by skip: down.0 head\n" in printed
    assert min(figures(printed, "latency", 3)) > 0


def test_the_onnx_tutorial_finds_the_same_answers_in_int8():
    printed = run_tutorial("quantize_onnx", "huggingface_hub", "tokenizers")
    in_float, in_int8 = figures(printed, "accuracy", 2)
    assert in_int8 >= in_float > 90
    assert 0.99 < figures(printed, "worst cosine", 1)[0] < 1
    assert min(figures(printed, "latency", 2)) > 0
