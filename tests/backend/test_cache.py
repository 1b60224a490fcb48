"""The kernel cache: its files, its keys, and fresh processes that share it."""

import concurrent.futures
import errno
import os
import shutil
import subprocess
from pathlib import Path

import numba._version
import pytest

from relayq import Error
from relayq.backend import cache, sources
from support import REPOSITORY
from support.bundles import require_tools
from support.project import run_python
from support.systems import on_posix

JOB = """
import sys, relayq
mod = relayq.parse("def @main(%x: float32[3]) { return exp(nn.relu(%x)) }")
print(relayq.build(mod)([-1, 0, 1]).round(3), "numba" in sys.modules)
"""
# The factor is in neither the formula's code nor its file.
OWN_OPERATOR = """
import os, sys, relayq
def scaling(factor):
    return relayq.extend.elementwise("scale", lambda m, x: x * factor, lambda x: x)
scale = scaling(float(os.environ["FACTOR"]))
model = relayq.build(relayq.IRModule.from_expr(scale(relayq.var("x", shape=(1,)))))
print(model([1]).item(), "numba" in sys.modules)
"""


def run(folder):
    """Whether the job had to compile."""
    result, compiled = run_python("-c", JOB, RELAYQ_CACHE_DIR=folder).rsplit(maxsplit=1)
    assert result == "[1.    1.    2.718]"
    return compiled == "True"


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """Filled by two processes at once."""
    folder = tmp_path_factory.mktemp("kernels")
    with concurrent.futures.ThreadPoolExecutor(2) as both:
        assert any(list(both.map(run, [folder] * 2)))
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYQ_CACHE_DIR", str(tmp_path))
    return tmp_path


def name_of(key):
    return f"{cache.entry_name('test', key)}.o"


def is_made(key):
    """Whether the cache lacked the entry. Either way it must give the right one."""
    image, calls = f"{key:<1000}".encode(), []
    assert cache.stored(name_of(key), lambda: calls.append(key) or image) == image
    return bool(calls)


def test_a_later_process_compiles_nothing(warm):
    assert not run(warm)
    assert {path.suffix for path in warm.iterdir()} == {".o"}


def test_damaged_objects_are_compiled_again(warm, tmp_path):
    folder = shutil.copytree(warm, tmp_path / "kernels")
    truncated, flipped, *_ = sorted(folder.iterdir())
    truncated.write_bytes(truncated.read_bytes()[:100])
    flipped.write_bytes(bytes(byte ^ (i == 99) for i, byte in enumerate(flipped.read_bytes())))
    assert run(folder)
    assert not run(folder)


@pytest.mark.parametrize("length", [0, 1, 32, 1000, 1031])
def test_a_file_cut_at_any_length_is_made_again(folder, length):
    assert is_made("a")
    os.truncate(folder / name_of("a"), length)
    assert [is_made("a"), is_made("a")] == [True, False]


def test_a_sound_file_under_another_name_is_not_used(folder):
    assert is_made("old")
    (folder / name_of("old")).rename(folder / name_of("new"))
    assert is_made("new")


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*arguments):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    assert is_made("a")
    for owner, name in ((os, "utime"), (os, "unlink"), (os, "open")):
        monkeypatch.setattr(owner, name, refuse)
    assert [is_made(key) for key in "abb"] == [False, True, True]


@on_posix
def test_a_new_folder_is_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYQ_CACHE_DIR", str(tmp_path / "new"))
    before = os.umask(0)
    try:
        assert is_made("a")
    finally:
        os.umask(before)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "new" / name_of("a")).stat().st_mode & 0o022 == 0


@on_posix
def test_a_file_that_others_could_have_written_is_not_run(folder, monkeypatch):
    assert is_made("a")
    (folder / name_of("a")).chmod(0o664)
    assert [is_made("a"), is_made("a")] == [True, False]
    if os.geteuid() == 0:  # whose files everyone trusts
        os.chown(folder / name_of("a"), 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert is_made("a")


@on_posix
def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        made = is_made("a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert made
    assert list(folder.iterdir()) == []


def test_beyond_its_limit_the_cache_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("RELAYQ_CACHE_MB", "0.003")  # three entries
    users_own, abandoned = folder / "relayq_model.o", folder / f"{name_of('z')}.0123.partial"
    for age, key in enumerate("cba", 1):
        assert is_made(key)
        os.utime(folder / name_of(key), (100 - age, 100 - age))
    for path in (users_own, abandoned):
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    assert [is_made("a"), is_made("d")] == [False, True]
    assert {path.name for path in folder.iterdir()} == {users_own.name, *map(name_of, "acd")}


@pytest.mark.parametrize("limit", ["1 GB", "-1", "nan"])
def test_a_limit_that_is_no_number_is_refused(folder, monkeypatch, limit):
    monkeypatch.setenv("RELAYQ_CACHE_MB", limit)
    with pytest.raises(Error, match="RELAYQ_CACHE_MB"):
        is_made("a")


def test_the_key_covers_all_that_generators_import_and_numba():
    listing = """
import sys, types
sys.modules["relayq"] = package = types.ModuleType("relayq")  # without all that it imports
package.__path__ = ["relayq"]
import relayq.kernels.cpu.catalog, relayq.kernels.cpu.scheduler, relayq.kernels.cpu.sizes
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("relayq.")), sep="\\n")
"""
    imported = {(REPOSITORY / line).resolve() for line in run_python("-c", listing).splitlines()}
    covered = {Path(path).resolve() for path in sources.generator_sources()}
    left_out = {path.relative_to(REPOSITORY).as_posix() for path in imported - covered}
    runtime = [f"runtime/{name}" for name in ("__init__", "paging", "shapes")]
    host = [f"host/{name}" for name in ("__init__", "limits", "system", "windows")]
    emit_nothing = {f"relayq/{name}.py" for name in ("errors", "kernels/__init__", *runtime, *host)}
    assert left_out == emit_nothing
    assert Path(numba._version.__file__).resolve() in covered


def test_a_changed_source_changes_the_key(tmp_path, monkeypatch):
    source, digests = tmp_path / "formulas.py", set()
    monkeypatch.setattr(sources, "generator_sources", lambda: [source])
    for text in ("x + 1", "x + 2", "x + 1"):
        source.write_text(text)
        digests.add(sources.generator_digest.__wrapped__())
    assert len(digests) == 2


def test_a_users_operator_is_known_by_what_it_computes(warm, tmp_path):
    folder = shutil.copytree(warm, tmp_path / "kernels")
    (script := tmp_path / "job.py").write_text(OWN_OPERATOR)
    printed = [run_python(script, RELAYQ_CACHE_DIR=folder, FACTOR=n).strip() for n in (2, 3, 2)]
    assert printed == ["2.0 True", "3.0 True", "2.0 False"]


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RELAYQ_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    assert [is_made("a"), is_made("a")] == [True, True]


def test_objects_need_nothing_from_python_or_numba(warm):
    require_tools("nm")
    for path in warm.iterdir():
        listed = subprocess.check_output(["nm", "--undefined-only", path], text=True)
        assert set(listed.split()[1::2]) <= {"memcpy", "memset"}
