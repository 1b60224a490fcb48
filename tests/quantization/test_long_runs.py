"""What lets large models and long calibrations fit in memory, and stop when they are told to."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.api.quantization import simplified
from relayq.ir import assert_structural_equal
from relayq.tuning import incremental, running
from support import REPOSITORY
from support.graphs import module
from support.quantizing import conv, dataset, residual_network

ENDLESS = """
import itertools
import numpy as np
import relayq
from support.quantizing import residual_network

def images():
    for count in itertools.count():
        if count == 50:
            print("calibrating", flush=True)
        yield np.random.default_rng(count).normal(size=(1, 4, 6, 6))

relayq.quantize(residual_network(), dataset=images())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
def test_ctrl_c_ends_an_endless_calibration_with_nothing_but_its_traceback():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS],
        cwd=REPOSITORY / "tests",
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as child:
        try:
            assert child.stdout.readline() == "calibrating\n"
            child.send_signal(signal.SIGINT)
            _, errors = child.communicate(timeout=300)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")


def two_products():
    x, a, b = (relayq.var(name, shape=(8, 8)) for name in "xab")
    y = ops.matmul(ops.relu(ops.matmul(x, a)), ops.transpose(b, axes=(1, 0)))
    rng = np.random.default_rng(0)
    return relayq.IRModule.from_expr(y), {
        name: rng.normal(size=(8, 8)).astype("f4") for name in "ab"
    }


def test_weights_are_not_copied_on_the_way_to_calibration():
    mod, params = two_products()
    held = [node.value for node in simplified(mod, params).main.nodes if node.is_const]
    assert list(map(np.shares_memory, held, params.values())) == [True, True]


@pytest.mark.parametrize("options", [{"skip": "dense"}, {"do_simulation": True}], ids=str)
def test_the_result_does_not_change_with_the_params(options):
    mod, params = two_products()
    data = np.random.default_rng(1).normal(size=(4, 8, 8))
    qmod = relayq.quantize(mod, params, data, **options)
    text = str(qmod)
    for array in params.values():
        array[:] = 0
    assert str(qmod) == text


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_graph_gives_the_same_values_in_parts(kept_bytes, monkeypatch):
    function, parts = residual_network().main, []
    monkeypatch.setattr(incremental, "_PART_BYTES", 100)
    monkeypatch.setattr(incremental, "_KEPT_BYTES", kept_bytes)
    x = np.random.default_rng(0).normal(size=(3, 4, 6, 6)).astype(np.float32)
    compiled = running.compiled
    monkeypatch.setattr(
        running, "compiled", lambda part, *n: parts.append(part) or compiled(part, *n)
    )
    [values] = incremental.IncrementalRunner(function, [[x]]).show(function.outputs)
    np.testing.assert_allclose(values[function.outputs[0]], ops.interpret(function, [x])[0], 1e-4)
    assert sum(node.op is ops.conv for part in parts for node in part.nodes) == 5
    assert len(parts) > 1 or not kept_bytes


@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")
@pytest.mark.parametrize("odd", [0.0, np.nan, np.finfo(np.float32).min], ids=str)
def test_kernels_find_the_range_of_a_large_tensor_as_a_profile_does(odd):
    mod = module("%x: float32[1, 4, 96, 96]", conv(f"nn.relu({conv('%x')})", 1))
    feeds = dataset(mod, 3)
    feeds[1]["x"][0, 0, 5, 5:7] = odd, 9
    direct, profiled = (
        relayq.quantize(mod, calibrate_mode="max", **data)
        for data in ({"dataset": feeds}, {"profile": relayq.profile(mod, None, feeds)})
    )
    assert_structural_equal(direct, profiled)
