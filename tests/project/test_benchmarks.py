"""The benchmarks' figures mean what they say."""

import math
import shutil
import sys

import numpy as np
import pytest

import relayq
from benchmarks import __main__ as command
from benchmarks import decoding, peers, runs, scores, service, sizes, traffic, workloads, zoo
from benchmarks.contenders import Contenders
from benchmarks.measure import Result
from benchmarks.table import Table
from relayq.runtime.state import with_state
from support import shared_path, skip_if_unavailable, streams
from support.project import run_python


def cells(printed):
    rows = [line for line in printed.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


@pytest.mark.parametrize(
    ("expected", "actual", "decibels"),
    [
        ([3, 4], [3, 4.05], 40),
        ([3, 4], [3, 4], math.inf),
        ([3, 4], [3, math.nan], -math.inf),
        ([3, 4], [3, math.inf], -math.inf),
        ([0, 0], [0, 1], -math.inf),
        ([-math.inf, 5], [-math.inf, 5.5], 20),
        ([-math.inf, 5], [0, 5], -math.inf),
    ],
)
def test_sqnr(expected, actual, decibels):
    assert scores.sqnr_db(expected, actual) == pytest.approx(decibels)


def test_sqnr_does_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        scores.sqnr_db(np.ones((1, 3)), np.ones(3))


def test_a_large_output_does_not_hide_a_ruined_one():
    assert scores.worst_sqnr_db([[1e6], [1.0]], [[1e6], [0.0]]) == 0


def test_outputs_survive_a_runtime_that_reuses_its_buffer():
    buffer = np.zeros(1)
    workload = workloads.Workload([], [{"x": np.array([value])} for value in (1.0, 2.0)])
    [outputs] = workload.outputs(lambda feed: [np.multiply(feed["x"], 10, out=buffer)])
    assert outputs.tolist() == [10, 20]


@pytest.mark.parametrize("name", ["resnet18", "distilbert", *zoo.THIRD_PARTY])
def test_no_calibration_sample_is_scored(name):
    with skip_if_unavailable():
        workload = workloads.load(name, samples=40)
    seen, unseen = (
        {b"".join(array.tobytes() for array in feed.values()) for feed in feeds}
        for feeds in (workload.calibration, workload.evaluation)
    )
    assert seen and unseen and seen.isdisjoint(unseen)


def test_the_table_gives_ratios_and_shows_failures():
    results = {
        "relayq int8": Result({1: [2.0, 2.0]}, int8_share=100),
        "slower": Result({1: [4.0, 6.0]}),
        "broken": Result(failure="ValueError"),
    }
    assert cells(Table([1], accuracy=False).rows("net", results)) == [
        ["net", "relayq int8", "2.00", "", "100.0"],
        ["", "slower", "5.00", "2.50 (2.25-2.75)", ""],
        ["", "broken", "failed: ValueError", "", ""],
    ]


def test_timed_text_has_no_padding():
    ids = np.array([[5, 6, 7, 0]])
    feeds = [{"input_ids": ids, "attention_mask": ids > 0}]
    feed = workloads.timed_feed("distilbert", feeds, batch=2, tokens=5)
    assert feed["input_ids"].tolist() == [[5, 6, 7, 5, 6], [7, 5, 6, 7, 5]]
    assert feed["attention_mask"].all()


def test_a_run_that_measures_nothing_fails_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "mnist-8", "--data", str(tmp_path)])
    assert command.main() == 1
    assert "mnist-8 was left out" in capsys.readouterr().out


def test_a_model_whose_batch_is_fixed_is_not_timed_at_another(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "fastestdet", "--batch", "16"])
    assert command.main() == 1
    assert "fixes the batch" in capsys.readouterr().out


def test_each_runtime_meets_each_input_once_and_they_take_turns(monkeypatch):
    monkeypatch.setattr(sizes, "PAUSE_SECONDS", 0)
    calls = []

    def start(name):
        return lambda threads, example: lambda feed: calls.append(f"{name}{feed}")

    inputs = traffic.Traffic(None, [], [1, 2, 3, 4], warm_up=0)
    results = sizes.race({name: start(name) for name in "ab"}, inputs, [1], rounds=2)
    assert " ".join(calls) == "a0 b0 a1 a3 b1 b3 a2 a4 b2 b4"
    assert all(result.latency_ms[1] > 0 for result in results.values())


def test_the_lead_is_over_the_fastest_peer_of_any_precision():
    times = {"relayq int8": 2, "slow int8": 9, "quick float": 3}
    results = {name: Result({1: [time]}) for name, time in times.items()} | {"broken": Result()}
    assert cells(sizes.lead_row("net", results, [1])) == [
        ["net", "relayq int8", "quick float", "1.50"]
    ]


def test_the_cost_of_a_new_size_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sizes", "tiny", "--threads", "1"])
    assert sizes.main() == 0
    _, _, row = cells(capsys.readouterr().out)
    assert row[:3] == ["tiny", "1", "128"]
    assert float(row[3]) > 0


def test_a_token_is_timed_in_a_stream_and_by_hand():
    ids = relayq.var("input_ids", shape=(1, "tokens"), dtype="int64")
    past = relayq.var("past", shape=(1, "length", 4))
    new = relayq.take(relayq.const(np.ones((2000, 4), "float32")), ids, axis=0)
    mod = streams.module([ids, past], logits=new, present=relayq.concatenate([past, new], 1))
    rows = cells("\n".join(decoding.rows(with_state(mod, {"present": "past"}), 1, 1, [4, 200])))
    assert [row[1:3] for row in rows] == [
        [n, way] for n in ("4", "200") for way in ("stream", "by hand")
    ]
    assert all(float(row[3]) > 0 for row in rows)


@pytest.mark.slow
def test_the_command_scores_and_profiles_a_model(tmp_path):
    shared_path("models/onnx/mnist-8.onnx")
    options = ["--threads", 1, "--rounds", 1, "--profile", "--json", tmp_path / "run.json"]
    printed = run_python("-m", "benchmarks", "mnist-8", *options, RELAYQ_ZOO=tmp_path)
    header, _, ours, *_ = cells(printed)
    figures = dict(zip(header, ours, strict=True))
    assert float(figures["SQNR, dB"]) > 22
    assert float(figures["Top-1, %"]) > 95
    assert "mnist-8, threads=1" in printed
    results = runs.load(tmp_path / "run.json").models["mnist-8"]
    assert len(results["relayq int8"].rounds_ms[1]) == 1
    assert results["relayq int8"].sqnr_db > 22
    assert "OpenVINO float" in results


@pytest.mark.slow
def test_without_data_the_command_times_and_does_not_score(tmp_path):
    with skip_if_unavailable():
        shutil.copy(zoo.model_path("mobilenetv2"), tmp_path)
    options = ["--threads", 1, "--rounds", 1, "--batch", 2, "--data", tmp_path / "absent"]
    printed = run_python("-m", "benchmarks", "mobilenetv2", *options, RELAYQ_ZOO=tmp_path)
    header, _, ours, *_ = cells(printed)
    assert header == ["Model", "Runtime", "1 thread, ms", "Ratio", "Int8, %"]
    assert float(ours[2]) > 0
    assert "random inputs" in printed


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    shared_path("models/onnx/mnist-8.onnx")
    _, _, empty, warm = cells(run_python("-m", "benchmarks.build_time", "mnist-8"))
    assert int(empty[-1]) > 0
    assert int(warm[-1]) == 0


@pytest.mark.slow
def test_calibration_is_costed_and_scored():
    shared_path("models/onnx/mnist-8.onnx")
    printed = run_python("-m", "benchmarks.calibration", "mnist-8", "--samples", 20)
    costs, options, counts = (cells(part)[2:] for part in printed.strip().split("\n\n")[1:])
    assert [row[1] for row in costs[:2]] == ["max", "auto"]
    assert 0 < float(costs[0][3]) < 4
    assert [row[1] for row in options] == ["max", "auto", "power2"]
    assert all(float(row[2]) > 30 for row in options)
    assert float(counts[0][3]) > 30


@pytest.mark.slow
def test_a_service_is_measured_beside_the_peers(tmp_path):
    name = "silero_vad_16k_sequence"
    shared_path(f"models/onnx/{name}.onnx")
    pytest.importorskip("nncf")
    printed = run_python("-m", "benchmarks.service", name, "--rounds", 1, RELAYQ_ZOO=tmp_path)
    starts, crowds, arenas, growths = (cells(part)[2:] for part in printed.split("\n\n")[1:])
    assert [row[1].split()[0] for row in starts] == ["relayq", "ONNX", "OpenVINO", "OpenVINO"]
    assert crowds[0][1:3] == ["1", "0"]
    assert 1 <= float(arenas[0][-1]) <= 1.1
    assert len(growths) == 2
    assert all(float(cell) > 0 for row in (*starts, *crowds, *growths) for cell in row[-3:])


@pytest.mark.slow
def test_a_peer_that_cannot_quantize_a_model_is_left_out_of_start_up(monkeypatch, capsys):
    def refuse(*arguments):
        raise ValueError("an unknown operator")

    monkeypatch.setattr(peers, "onnxruntime_static", refuse)
    monkeypatch.setattr(peers, "openvino_static", refuse)
    source = shared_path("models/onnx/mnist-8.onnx")
    model = Contenders(source, workloads.load("mnist-8", samples=0).calibration)
    assert [row[0] for row in service.start_rows(model, rounds=1)] == ["relayq int8"]
    assert capsys.readouterr().err.count("an unknown operator") == 2
