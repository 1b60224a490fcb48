"""A file is replaced whole, or not at all."""

import os
import stat
import subprocess
import sys

import pytest

import relayq
from relayq.host import limits
from relayq.host.files import atomic_write, read_bytes
from support import REPOSITORY
from support.systems import on_posix


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), relayq.Error), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_the_old_file_and_no_other(tmp_path, failure, raised):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(raised), atomic_write(tmp_path / "a") as stream:
        stream.write(b"new")
        raise failure
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


@on_posix
def test_links_and_permissions_survive(tmp_path):
    (tmp_path / "a").touch(0o600)
    (tmp_path / "link").symlink_to("a")
    with atomic_write(tmp_path / "link") as stream:
        stream.write(b"new")
    assert (tmp_path / "a").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


@on_posix
def test_a_private_file_is_so_whatever_it_replaces(tmp_path):
    (tmp_path / "a").touch(0o644)
    with atomic_write(tmp_path / "a", private=True):
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".*")} == {0o600}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


@on_posix
def test_the_next_write_removes_what_a_killed_one_left_but_not_a_running_one(tmp_path):
    dying = (
        "import os, sys; from relayq.host.files import atomic_write\n"
        "with atomic_write(sys.argv[1]) as s: s.write(b'new'); s.flush(); os._exit(1)"
    )
    with atomic_write(tmp_path / "running") as stream:
        stream.write(b"new")
        stream.flush()
        subprocess.run([sys.executable, "-c", dying, tmp_path / "killed"], cwd=REPOSITORY)
        assert len(list(tmp_path.iterdir())) == 2
        with atomic_write(tmp_path / "next"):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["next", "running"]


@on_posix
def test_a_pipe_is_written_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with atomic_write(tmp_path / "pipe") as stream:
        stream.write(b"new")
    assert os.read(reader, 9) == b"new"
    os.close(reader)


@pytest.mark.parametrize("name", ["absent/a", ""])
def test_an_impossible_path_is_named(tmp_path, name):
    named = "cannot write.*" + name.replace("/", ".+")
    with pytest.raises(relayq.Error, match=named), atomic_write(tmp_path / name):
        pass


def test_a_file_larger_than_memory_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 4 * 2**20)
    (tmp_path / "a").write_bytes(bytes(3 * 2**20))
    with pytest.raises(relayq.Error, match="needs 3 MiB; the limit is half of the memory, 2 MiB"):
        read_bytes(tmp_path / "a", "the model")
