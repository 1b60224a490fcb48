"""A saved model's second build comes from the cache, and nothing shows but the time."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.backend import batches, building, cache, sources
from relayq.host import system
from relayq.storage import parsed
from support import REPOSITORY
from support.files import digits_data, quantized_digits
from support.project import run_python
from support.systems import on_posix

SCALED = "def @main(%x: float32[n, 3]) {{ return multiply(%x, float32[3]({0}, {0}, {0})) }}"
GUARDED = """
def @main(%x: float32[n, a], %y: float32[n, b], %i: int64[k]) {
  require at_least(a, 2) "it needs two columns"
  return take(add(%x, %y), %i, axis=1)
}
"""
OWN_OPERATOR = """
import sys, relayq
relayq.storage.parsed.LEAST_CHARACTERS = 0
scale = relayq.extend.elementwise("scale", lambda m, x: x * float(sys.argv[2]), lambda x: x)
relayq.save(relayq.IRModule.from_expr(scale(relayq.var("x", shape=(1,)))), sys.argv[1])
print(relayq.build(relayq.load(sys.argv[1]))([1]).item())
"""
ONES = np.ones((2, 3), np.float32)


class Starts:
    """Builds from a file, and counts the builds that took the compiler."""

    def __init__(self, tmp_path, monkeypatch):
        self.file, self.cache = tmp_path / "model.rq", tmp_path / "cache"
        self.builds = 0
        build_function = building.build_function

        def counted(*arguments):
            self.builds += 1
            return build_function(*arguments)

        monkeypatch.setattr(building, "build_function", counted)

    def save(self, mod):
        mod = relayq.parse(mod) if isinstance(mod, str) else mod
        relayq.save(mod, self.file)
        return self

    def __call__(self, **options):
        return relayq.build(relayq.load(self.file), **options)

    def is_restored(self, **options):
        before = self.builds
        self(**options)
        return self.builds == before


@pytest.fixture(scope="module")
def digits():
    return quantized_digits()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Snapshots go to a cache of the test's own. Kernels stay in the usual one."""
    starts, usual, stored = Starts(tmp_path, monkeypatch), system.cache_folder(), cache.stored

    def from_usual_cache(name, make):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RELAYQ_CACHE_DIR", str(usual))
            return stored(name, make)

    monkeypatch.setattr(cache, "stored", from_usual_cache)
    monkeypatch.setenv("RELAYQ_CACHE_DIR", str(starts.cache))
    return starts


def test_a_restored_model_gives_the_same_bytes_and_profile(start, digits, monkeypatch):
    built, restored = start.save(digits)(), start()
    assert start.builds == 1
    images = digits_data()["images"]
    for count in (0, 1, 7):
        np.testing.assert_array_equal(restored(images[:count]), built(images[:count]))
    monkeypatch.setattr(batches, "PART_BYTES", 1)
    np.testing.assert_array_equal(restored(images[:7]), built(images[:7]))
    feed = {built.inputs[0].name: images[:2]}
    rows = [
        [(r.name, r.kernel, r.macs) for r in x.profile(feed, 1).steps] for x in (built, restored)
    ]
    assert rows[0] == rows[1]


def test_a_restored_model_takes_its_fallback(start, digits):
    loud = digits_data()["images"][:2] * 1000
    with pytest.warns(relayq.PerformanceWarning, match="far beyond"):
        built, restored = (start.save(digits)()(loud) for _ in range(2))
    np.testing.assert_array_equal(restored, built)


def test_a_module_with_other_bounds_is_not_given_the_first_ones(start, digits):
    start.save(digits)()
    mod = relayq.load(start.file)
    [(*head, low, high, rms, step, fewest)] = mod.attrs["input_bounds"]
    narrow = mod.with_attrs(input_bounds=[(*head, low / 100, high / 100, rms, step, fewest)])
    with pytest.warns(relayq.PerformanceWarning, match="far beyond"):
        relayq.build(narrow)(digits_data()["images"][:1])


@pytest.mark.parametrize(
    ("a", "b", "index", "words"),
    [(1, 1, 0, "two columns"), (3, 2, 0, "do not broadcast"), (3, 3, 9, "out of")],
)
def test_a_restored_model_gives_the_same_errors(start, a, b, index, words):
    messages = []
    for model in (start.save(GUARDED)(), start()):
        with pytest.raises(relayq.Error, match=words) as raised:
            model(ONES[:, :a], ONES[:, :b], [index])
        messages.append(str(raised.value))
    assert (start.builds, messages[0]) == (1, messages[1])


def test_another_file_of_the_same_name_is_built_anew(start):
    assert [start.save(SCALED.format(n))()(ONES)[0, 0] for n in (2, 3, 2)] == [2, 3, 2]
    assert start.builds == 2


def test_a_loaded_module_owes_nothing_more_to_its_file(start, digits):
    start.save(digits)
    mod, image = relayq.load(start.file), digits_data()["images"][:1]
    start.file.write_bytes(b"")
    assert relayq.build(mod)(image).argmax() == digits_data()["labels"][0]


def test_threads_and_targets_have_programs_of_their_own(start):
    start.save(SCALED.format(2))
    cases = [{"threads": 1}, {"threads": 2}, {"threads": 2, "target": "cpu:generic"}]
    assert [start.is_restored(**options) for options in cases * 2] == [False] * 3 + [True] * 3
    assert len(list(start.cache.glob("*.weights"))) == 2


def test_another_version_of_relayq_builds_anew(start, monkeypatch):
    start.save(SCALED.format(2))()
    monkeypatch.setattr(sources, "BUILD_DIGEST", "that of the files at import")
    # What it builds may be by the compiler that is on disk now, and so is not kept.
    assert [start.is_restored(), start.is_restored()] == [False, False]


def test_a_model_without_constants_is_restored(start):
    start.save("def @main(%x: float32[n, 3]) { return negative(%x) }")()
    assert (start()(ONES)[0, 0], start.builds) == (-1, 1)


def test_the_key_covers_all_that_loading_and_building_import():
    listing = """
import sys, types
sys.modules["relayq"] = package = types.ModuleType("relayq")  # without all that it imports
package.__path__ = ["relayq"]
import relayq.backend.building, relayq.backend.guarded, relayq.storage.migrations
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("relayq.")), sep="\\n")
"""
    imported = {(REPOSITORY / line).resolve() for line in run_python("-c", listing).splitlines()}
    left_out = imported - {Path(path).resolve() for path in sources.build_sources()}
    assert left_out == {REPOSITORY / "relayq" / x for x in ("errors.py", "kernels/__init__.py")}


def test_a_users_operator_is_never_taken_from_a_snapshot(tmp_path):
    printed = [run_python("-c", OWN_OPERATOR, tmp_path / "model.rq", n).strip() for n in (2, 3)]
    assert printed == ["2.0", "3.0"]


def test_only_a_files_own_function_is_kept(start):
    relayq.build(relayq.parse(SCALED.format(2)))
    mod = relayq.load(start.save(SCALED.format(2)).file)
    relayq.build(mod.with_main(mod.main.with_outputs([-mod.main.body])))
    assert not start.cache.exists()


@pytest.mark.parametrize("suffix", ["program", "weights"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x[:3] + bytes([x[3] ^ 1]) + x[4:], None],
    ids=["empty", "cut", "flipped", "deleted"],
)
@pytest.mark.parametrize("least_mapped", [0, 1 << 20])
def test_damage_costs_one_build(start, monkeypatch, suffix, damage, least_mapped):
    monkeypatch.setattr(cache, "LEAST_MAPPED_BYTES", least_mapped)
    start.save(SCALED.format(2))()
    [path] = start.cache.glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert [start()(ONES)[0, 0] for _ in range(2)] == [2, 2]
    assert start.builds == 2


@on_posix
@pytest.mark.parametrize("suffix", ["program", "weights"])
def test_what_others_could_have_written_is_not_used(start, suffix):
    start.save(SCALED.format(2))()
    next(start.cache.glob(f"*.{suffix}")).chmod(0o666)
    assert [start.is_restored(), start.is_restored()] == [False, True]


def test_mapped_weights_outlive_the_cache(start, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_MAPPED_BYTES", 0)
    start.save(SCALED.format(2))()
    model = start()
    shutil.rmtree(start.cache, ignore_errors=True)  # Windows deletes no file that is mapped
    assert model(ONES)[0, 0] == 2


def test_weights_stay_within_the_limit_and_leave_room_for_kernels(start, monkeypatch):
    def table(seed, megabytes):
        values = np.full(int(megabytes * 2**18), seed, np.float32)
        x = relayq.var("x", shape=values.shape)
        return relayq.IRModule.from_expr(x + relayq.const(values))

    monkeypatch.setenv("RELAYQ_CACHE_MB", "2")
    start.save(table(1, 1.9))
    assert [start.is_restored(), start.is_restored()] == [False, False]
    kernel = f"{cache.entry_name('test')}.o"
    cache.write(kernel, bytes(250_000))
    os.utime(start.cache / kernel, (0, 0))
    for seed in (2, 3, 4):
        start.save(table(seed, 0.9))()
        for path in start.cache.glob("*.weights"):  # a clock may be too coarse to tell
            os.utime(path, (seed, seed))
    assert start.is_restored()
    assert len(list(start.cache.glob("*.weights"))) == 1
    assert cache.read(kernel)


def test_a_long_graph_is_parsed_once_and_its_file_is_checked_every_time(start, digits, monkeypatch):
    monkeypatch.setattr(parsed, "LEAST_CHARACTERS", 0)
    contents = start.save(digits).file.read_bytes()
    first = relayq.load(start.file)
    monkeypatch.delattr(relayq.storage, "parse_with_arrays")
    second = relayq.load(start.file)
    assert str(second) == str(first) == str(digits)
    assert not any(node.value.flags.writeable for node in second.main.nodes if node.is_const)
    start.file.write_bytes(contents[:-40] + bytes([contents[-40] ^ 1]) + contents[-39:])
    with pytest.raises(relayq.Error, match="checksum"):
        relayq.load(start.file)


def test_a_file_that_claims_anothers_digest_leaves_nothing_under_it(start, monkeypatch):
    monkeypatch.setattr(parsed, "LEAST_CHARACTERS", 0)
    honest, other = (start.save(SCALED.format(n)).file.read_bytes() for n in (2, 3))
    start.file.write_bytes(other[:-32] + honest[-32:])
    with pytest.raises(relayq.Error, match="checksum"):
        start()
    start.file.write_bytes(honest)
    assert start()(ONES)[0, 0] == 2


def test_a_file_is_checked_even_where_no_thread_can_start(start, digits, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    contents = start.save(digits).file.read_bytes()
    relayq.load(start.file)
    start.file.write_bytes(contents[:-40] + bytes([contents[-40] ^ 1]) + contents[-39:])
    with pytest.raises(relayq.Error, match="checksum"):
        relayq.load(start.file)
