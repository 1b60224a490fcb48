"""A run's rounds become speed-ups, a file, and the manual's tables."""

import json
import math
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import manual, measure, runs, summary
from benchmarks.machine import Machine
from benchmarks.measure import Ratio, Result
from support import REPOSITORY, shared_path

MACHINE = Machine("AMD EPYC, family 25 model 1", ["avx2"], 2, {"Python": "3.11"})


def timed(rounds):
    return {name: Result({1: times}) for name, times in rounds.items()}


def run_of(speed_ups, processor="Zen 3", **settings):
    models = {
        name: timed({"relayq int8": [2, 2], "OpenVINO float": [2 * x, 2 * x], "int8 limit": [1, 1]})
        for name, x in speed_ups.items()
    }
    return runs.Run(processor, MACHINE, runs.Settings(**settings), models)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in "README.md", "docs/figures.md":
        shutil.copy(REPOSITORY / page, tmp_path / page)
    return tmp_path


def blocks(root, *recorded):
    """The generated lines of the README and of the page of figures."""
    for index, run in enumerate(recorded):
        runs.save(run, root / f"benchmarks/results/{index}.json")
    texts = manual.pages(root).values()
    return [text.split(manual.START)[1].split(manual.END)[0].strip().splitlines() for text in texts]


def test_the_manual_holds_what_the_recorded_runs_generate():
    for page, text in manual.pages(REPOSITORY).items():
        assert page.read_text(encoding="utf-8") == text, "run `python -m benchmarks.manual`"


def test_a_speed_up_is_the_median_of_the_rounds_ratios_with_their_quartiles():
    results = timed({"relayq int8": [1, 10, 10, 1, 1], "OpenVINO int8": [5, 10, 20, 4, 3]})
    assert summary.speed_up(results, 1) == Ratio(3, 2, 4)
    assert str(summary.speed_up(results, 1)) == "3.00 (2.00-4.00)"


def test_the_peer_is_chosen_once_among_float_and_int8():
    ours = {"relayq int8": [2, 2, 2], "relayq float": [1, 1, 1], "int8 limit": [1, 1, 1]}
    peers = {"ONNX Runtime int8": [1, 9, 9], "OpenVINO float": [4, 4, 4]}
    results = timed(ours | peers) | {"OpenVINO int8": Result(failure="ValueError")}
    assert summary.fastest_peer(results, 1) == "OpenVINO float"
    assert summary.speed_up(results, 1) == Ratio(2, 2, 2)


def test_a_failure_is_shown_and_leaves_its_group_without_a_mean():
    run = run_of({"resnet18": 2, "vit": 2})
    run.models["vit"]["relayq int8"] = Result(failure="ValueError")
    assert summary.speed_table([run]).splitlines()[-2:] == [
        "| vit | failed |  |  |  |",
        "| geometric mean |  |  |  |  |",
    ]


def test_a_run_survives_its_file_which_is_strict_json(tmp_path):
    run = run_of({"vit": 2}, batch=16)
    run.models["vit"]["relayq int8"].sqnr_db = math.inf
    runs.save(run, path := tmp_path / "run.json")
    assert runs.load(path) == run
    json.loads(path.read_text(), parse_constant=pytest.fail)


def test_without_runs_the_blocks_are_empty(root):
    assert blocks(root) == [[], []]


def test_each_processor_has_one_table_with_a_mean_for_each_group(root):
    readme, page = blocks(
        root,
        run_of({"vit": 3}, batch=16),
        run_of({"fastestdet": 0.5, "vit": 8}),
        run_of({"resnet18": 2}),
        run_of({"mnist-8": 5}, "Zen 5"),
    )
    assert readme[-3:] == [
        "| Zen 3 | 2 reference | 4.00 | 2.00 |",
        "| Zen 3 | 1 mobile | 0.50 | 0.50 |",
        "| Zen 5 | 1 small | 5.00 | 5.00 |",
    ]
    headings = [line for line in page if line.startswith("#")]
    assert headings == ["### Zen 3", "### Zen 5", "### Other settings"]
    titles = [line.split("**")[1] for line in page if "**" in line]
    assert titles == ["reference", "mobile", "small"]
    assert "| vit | 2.00 | 8.00 | OpenVINO float | 50 |" in page
    assert "| geometric mean |  | 4.00 |  |  |" in page
    assert "| Zen 3 | 1 reference, batch 16 | 3.00 | 3.00 |" in page
    assert f"9 rounds on {MACHINE}" in page


def test_a_printed_table_comes_with_its_processor_and_method(root):
    (folder := root / "benchmarks/results/tables").mkdir(parents=True)
    table = {"command": "go", "processor": "Zen 3", "method": "Once.", "rows": [["vit", "1", "2"]]}
    table["columns"] = ["Model", "ms", "MB"]
    for name, shown in ("a", ["Model", "MB"]), ("b", []):
        (folder / f"{name}.json").write_text(json.dumps(table | {"title": name, "shown": shown}))
    _, page = blocks(root)
    assert {"## a", "`go`, on Zen 3. Once.", "| vit | 2 |"} <= set(page)
    assert page[-1] == "- [b](../benchmarks/results/tables/b.json)"


def test_a_rerun_beside_its_first_run_is_refused(root):
    with pytest.raises(ValueError, match="two runs on Zen 3 time vit"):
        blocks(root, run_of({"vit": 1}), run_of({"vit": 2}, rounds=15))


def test_the_chart_and_the_pages_are_written(root):
    pytest.importorskip("matplotlib")
    blocks(root, run_of({"vit": 1.25}), run_of({"mnist-8": 5}, "Zen 5"))
    manual.write(root)
    chart = (root / "docs/speed.svg").read_text(encoding="utf-8")
    assert all(word in chart for word in ("vit", "1.25", "Zen 5"))
    assert all(page.read_text("utf-8") == text for page, text in manual.pages(root).items())


def test_an_interrupted_run_keeps_what_it_measured(tmp_path, monkeypatch):
    def interrupted(contenders, *arguments):
        if contenders.source.stem != "mnist-8":
            raise KeyboardInterrupt
        assert contenders.reuse
        return timed({"relayq int8": [1, 2]})

    shared_path("models/onnx/super-resolution.onnx")
    path = tmp_path / "run.json"
    options = ["--reuse", "--rounds", "2", "--processor", "Zen 3", "--json", str(path)]
    monkeypatch.setattr(sys, "argv", ["benchmarks", "mnist-8", "super-resolution", *options])
    monkeypatch.setattr(command, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        command.main()
    run = runs.load(path)
    assert (run.processor, run.settings.rounds) == ("Zen 3", 2)
    assert run.models == {"mnist-8": timed({"relayq int8": [1, 2]})}


def test_the_runtimes_take_turns_and_each_round_is_kept(monkeypatch):
    clock = iter(range(6))
    monkeypatch.setattr(measure, "_burst_ms", lambda run, feed: next(clock))
    assert measure.rounds_ms(dict.fromkeys("ab"), {}, 3) == {"a": [0, 2, 4], "b": [1, 3, 5]}
