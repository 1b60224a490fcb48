"""Weights that are paged, and packed in parts. Here every size counts as large."""

import errno
import shutil
import sys

import numpy as np
import pytest

import relayq
from relayq import nn
from relayq.ir import const
from relayq.kernels.cpu import dense
from relayq.ops import qnn
from relayq.runtime import paging
from support.kernels import check, draw, int4_weights, var, weights_for
from support.language import WORDS, tiny


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(paging, "LEAST_BYTES", 1)
    monkeypatch.setattr(dense, "_PART_WEIGHTS", 4096)


def saved(path, shape):
    weights = draw(np.random.default_rng(0), shape)
    x = relayq.var("x", shape=(1, shape[1]))
    relayq.save(relayq.IRModule.from_expr(nn.dense(x, const(weights))), path)
    return weights


def test_a_loaded_model_outlives_its_file(tmp_path):
    weights, x = saved(path := tmp_path / "model.rq", (600, 32)), np.ones((1, 32), np.float32)
    mod = relayq.load(path)
    path.write_bytes(b"")
    for target in "cpu", "reference":  # the second reads the pages that the first let go
        np.testing.assert_allclose(relayq.build(mod, target=target)(x), x @ weights.T, atol=1e-4)


def test_with_no_room_for_a_copy_the_file_is_read(tmp_path, monkeypatch):
    def fill_up(source, target):
        source.read(100)
        raise OSError(errno.ENOSPC, "full")

    weights = saved(path := tmp_path / "model.rq", (600, 32))
    monkeypatch.setattr(shutil, "copyfileobj", fill_up)
    np.testing.assert_array_equal(relayq.load(path).main.outputs[0].inputs[1].value, weights)


def test_damage_is_found_in_a_paged_file(tmp_path):
    saved(path := tmp_path / "model.rq", (600, 32))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(relayq.Error, match="truncated or damaged"):
        relayq.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of resident pages")
def test_packed_weights_leave_memory(tmp_path, monkeypatch):
    def resident_kb(array):
        with open("/proc/self/smaps") as lines:
            for line in lines:
                first, _, end = line.split()[0].partition("-")
                if end and int(first, 16) <= array.ctypes.data < int(end, 16):
                    return next(int(x.split()[1]) for x in lines if x.startswith("Rss:"))
        raise AssertionError("the array is not mapped")

    monkeypatch.setenv("RELAYQ_CACHE_MB", "1")  # so that no snapshot spares the packing
    saved(path := tmp_path / "model.rq", (2048, 512))
    mod = relayq.load(path)
    weights = mod.main.outputs[0].inputs[1].value
    assert resident_kb(weights) > 4000
    relayq.build(mod)
    assert resident_kb(weights) == 0


@pytest.mark.parametrize("rows", [1, 7])
def test_a_layer_in_parts(rows):
    rng = np.random.default_rng(0)
    x, bias = var("x", (1, rows, 32), "uint8"), var("bias", (700,), "int32")
    for weights in weights_for(rng, (700, 32), "uint8"), int4_weights(rng, (700, 32), 32):
        y = qnn.dense(x, weights, zero_point=3) + bias + var("residual", (1, rows, 700), "int32")
        assert len(check(y, rng, "cpu")) == 3


def test_paging_changes_no_smoothed_weight(monkeypatch):
    ids = list(np.random.default_rng(0).integers(WORDS, size=(8, 1, 48)))
    paged = relayq.quantize(tiny(), dataset=ids, nbit_weight=4)
    assert any(x.op is relayq.ops.hadamard for x in paged.main.nodes)
    monkeypatch.setattr(paging, "LEAST_BYTES", 1 << 60)
    relayq.assert_structural_equal(paged, relayq.quantize(tiny(), dataset=ids, nbit_weight=4))
