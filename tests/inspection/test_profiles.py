import concurrent.futures
import dataclasses
import multiprocessing
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import yaml

import relayq
from support.graphs import module
from support.quantizing import conv, dataset, residual_network

MOD = residual_network()
DATA = dataset(MOD, 70)
VERSION_1 = Path(__file__).with_name("version1.yaml")


@pytest.fixture(scope="module")
def profile():
    return relayq.profile(MOD, None, DATA)


@pytest.fixture
def saved(profile, tmp_path):
    profile.save(tmp_path / "profile.yaml")
    return tmp_path / "profile.yaml"


def assert_same_model(profile, **options):
    direct = relayq.quantize(MOD, dataset=DATA, **options)
    relayq.assert_structural_equal(relayq.quantize(MOD, profile=profile, **options), direct)


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_scale": "power2"}, {"symmetric": True}]
    + [{"calibrate_mode": mode} for mode in ("max", "percentile", "kl_divergence", "mse")],
    ids=str,
)
def test_a_saved_profile_gives_the_model_that_the_data_gives(saved, options):
    assert_same_model(relayq.load_profile(saved), **options)


def test_it_is_plain_yaml(saved):
    document = yaml.safe_load(saved.read_text())
    x = np.concatenate([feed["x"] for feed in DATA])
    assert document["ranges"]["x"] == [x.min(), x.max()]
    assert sum(document["histograms"]["x"]["counts"]) == x.size


def test_it_serves_another_batch_size(profile):
    fixed = relayq.parse(str(MOD).replace("[n,", "[3,").replace("<n>", "3"))

    def scales(mod, mode):
        qmod = relayq.quantize(mod, profile=profile, calibrate_mode=mode)
        return [row.input_scale for row in relayq.layers(qmod)]

    assert scales(fixed, "mse") == scales(MOD, "mse")
    # "auto" holds out other samples there, so its scales differ.
    assert relayq.accuracy(relayq.quantize(fixed, profile=profile))["logits"] > 25


@pytest.mark.parametrize("mode", ["auto", "max", "mse"])
@pytest.mark.parametrize(("name", "layer"), [("x", 0), ("stem", 1), ("first", 4)])
def test_a_range_edited_by_hand_is_honoured(saved, mode, name, layer):
    edited = relayq.load_profile(edit(saved, rf"\n  {name}: \[.*\]", rf'\n  "{name}": [-1e1, 41]'))
    edited.save(saved)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", relayq.AccuracyWarning)
        qmod = relayq.quantize(MOD, profile=relayq.load_profile(saved), calibrate_mode=mode)
    row = relayq.layers(qmod)[layer]
    assert (row.input_scale, row.input_zero_point) == (pytest.approx(0.2), 50)


def test_profiles_of_parts_merge_into_that_of_the_whole():
    first, second = (relayq.profile(MOD, None, part) for part in (DATA[40:], DATA[:40]))
    assert_same_model(first.merge(second))


def test_a_process_pool_gives_the_same_profile():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_same_model(relayq.profile(MOD, None, iter(DATA), executor=pool))


def test_a_dask_cluster_gives_the_same_profile():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **settings) as client:
        assert_same_model(relayq.profile(MOD, None, DATA, executor=client.get_executor()))


def test_a_bad_batch_is_named_with_an_executor_too():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        with pytest.raises(relayq.Error, match="item 70"):
            relayq.profile(MOD, None, [*DATA, {"y": 1}], executor=pool)
        with pytest.raises(relayq.Error, match="empty"):
            relayq.profile(MOD, None, [], executor=pool)


def test_a_profile_serves_a_model_that_a_later_release_spells_another_way(profile):
    source_tensors = {key: seen for key, seen in profile.tensors.items() if "~" not in key}
    older = dataclasses.replace(profile, fingerprint="other", tensors=source_tensors)
    expected = relayq.quantize(MOD, profile=profile, calibrate_mode="max")
    actual = relayq.quantize(MOD, profile=older, calibrate_mode="max")
    relayq.assert_structural_equal(actual, expected)


def test_a_profile_of_another_graph_is_refused_by_name(profile):
    other = module("%x: float32[n, 4, 6, 6]", f"%mine = {conv('%x')} return {conv('%mine', 1)}")
    with pytest.raises(relayq.Error, match=r"another model.* has .*'first'"):
        relayq.quantize(other, profile=profile)
    with pytest.raises(relayq.Error, match="different models"):
        profile.merge(relayq.profile(other, None, DATA))


@pytest.mark.parametrize("name", ["no", "1e3", 'größe: "1" #x', "~", "a\nb", "😀", ""])
def test_odd_names_stay_text(tmp_path, name):
    x = relayq.var(name, shape=(1, 2))
    mod = relayq.IRModule.from_expr(relayq.nn.dense(x, relayq.const(np.eye(2), "float32")))
    profile = relayq.profile(mod, None, [np.ones((1, 2))])
    profile.save(tmp_path / "p")
    assert relayq.load_profile(tmp_path / "p").tensors.keys() == profile.tensors.keys()


def test_an_editor_may_add_a_mark_line_ends_and_blank_lines(saved):
    text = saved.read_text().replace("\nranges:\n", "\n\nranges:\n\n").replace("\n", "\r\n")
    saved.write_bytes(text.encode("utf-8-sig"))
    assert_same_model(relayq.load_profile(saved.rename(saved.with_name("renamed.yaml"))))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("version: 1", "version: 2", "format version 2.*upgrade"),
        (r"  x: \[.*\]", "  x: [1, -1]", r"range of 'x' must be \[min, max\]"),
        (r"  x: \[.*\]", "  x: [-1,5, 2,5]", r"range of 'x' must be \[min, max\]"),
        (r"  x: \[.*\]", "  x: [0, .nan]", r"range of 'x' must be \[min, max\]"),
        (r"  x: \[.*\]", "  x: [0, 1]\n  x: [0, 2]", "'x' is listed twice"),
        (r"  x: \[", "  y: [", "not under both"),
        (r"counts: \[\d+, ", "counts: [", "histogram of 'x' is damaged"),
        ("sha256: ", "sha256: 0", "belongs to another profile"),
        ("fingerprint", "print", "lacks the entry 'fingerprint'"),
        ("(?s).*", "[" * 50 + "]" * 50, "nested too deeply"),
        (r"  x: \[", "\tx: [", "line 8: found character"),
        ("(?s).*", "hello", "not a profile"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_profile_is_refused(saved, pattern, replacement, message):
    with pytest.raises(relayq.Error, match=rf"profile\.yaml.*{message}"):
        relayq.load_profile(edit(saved, pattern, replacement))


def test_missing_samples_are_named(saved):
    Path(f"{saved}.samples").unlink()
    with pytest.raises(relayq.Error, match=r"profile\.yaml\.samples"):
        relayq.load_profile(saved)


def small_model():
    return module("%x: float32[1, 2]", "return nn.dense(%x, float32[2, 2](1, 0.5, -2, 3))")


def test_format_version_1_still_loads():
    qmod = relayq.quantize(
        small_model(), profile=relayq.load_profile(VERSION_1), calibrate_mode="max"
    )
    (row,) = relayq.layers(qmod)
    assert (row.input_scale, row.input_zero_point) == (pytest.approx(4 / 255), 64)


def test_mutated_files_load_and_work_or_are_refused(tmp_path):
    rng, text, path = np.random.default_rng(0), VERSION_1.read_text(), tmp_path / VERSION_1.name
    shutil.copy(f"{VERSION_1}.samples", tmp_path)
    pieces = ["", "-", "9" * 30, "[", "{}", ":", "\n", "*a", "&a ", "1e40", "nan", '"', "0", "\x01"]
    refused = 0
    for _ in range(400):
        at, cut = rng.integers(len(text)), rng.integers(4)
        path.write_text(text[:at] + rng.choice(pieces) + text[at + cut :])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", relayq.AccuracyWarning)
                relayq.quantize(small_model(), profile=relayq.load_profile(path))
        except relayq.Error:
            refused += 1
    assert 100 < refused < 400
