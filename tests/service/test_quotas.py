"""Container quotas, on control groups laid out as Linux shows them."""

import os

import pytest

from relayq.host.limits import usable_cores, usable_memory
from support.systems import on_linux

pytestmark = on_linux
CORES = 64
V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(CORES), raising=False)


def cores_with(folder, kind, group, quotas, root="/"):
    """`quotas` are in cores, or None for no limit, by their group's path below the mount."""
    mount = folder / "control groups"
    for path, cores in quotas.items():
        (mount / path).mkdir(parents=True, exist_ok=True)
        quota = cores and int(cores * 50_000)
        if kind == V2:
            (mount / path / "cpu.max").write_text(f"{quota or 'max'} 50000\n")
        else:
            (mount / path / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
            (mount / path / "cpu.cfs_period_us").write_text("50000\n")
    own = f"0::{group}" if kind == V2 else f"3:cpu,cpuacct:{group}\n2:cpuset:/other\n0::/"
    (folder / "cgroup").write_text(f"{own}\n")
    escaped = str(mount).replace(" ", r"\040")
    (folder / "mountinfo").write_text(
        "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        f"35 22 0:30 {root} {escaped} rw,nosuid shared:9 - {kind}\n"
    )
    return usable_cores(folder)


@pytest.mark.parametrize("kind", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("group", "quotas", "root", "expected"),
    [
        ("/", {"": 4}, "/", 4),
        ("/", {"": 2.5}, "/", 3),
        ("/", {"": 0.1}, "/", 1),
        ("/", {"": 100}, "/", CORES),
        ("/", {"": None}, "/", CORES),
        ("/pod/app", {"pod": 8, "pod/app": 3, "pod/other": 1, "other": 1}, "/", 3),
        ("/pod/app", {"pod": 2, "pod/app": 6}, "/", 2),
        ("/pod/app", {"pod": 5, "pod/app": None}, "/", 5),
        ("/docker/a:b/app", {"": 7, "app": 6}, "/docker/a:b", 6),
        ("/elsewhere", {"": 7}, "/docker/a", 7),
    ],
)
def test_the_tightest_quota_around_the_process_counts(
    tmp_path, kind, group, quotas, root, expected
):
    assert cores_with(tmp_path, kind, group, quotas, root) == expected


@pytest.mark.parametrize(
    ("kind", "own", "file", "unlimited"),
    [
        (V2, "0::/pod/app", "memory.max", "max"),
        ("cgroup cgroup rw,memory", "4:memory:/pod/app", "memory.limit_in_bytes", 2**63 - 4096),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("limit", [3 * 2**20, None])
def test_a_containers_memory_counts_in_place_of_the_machines(
    tmp_path, kind, own, file, unlimited, limit
):
    (tmp_path / "pod/app").mkdir(parents=True)
    (tmp_path / "pod" / file).write_text(f"{limit or unlimited}\n")
    (tmp_path / "pod/app" / file).write_text(f"{unlimited}\n")
    (tmp_path / "cgroup").write_text(f"{own}\n")
    (tmp_path / "mountinfo").write_text(f"35 22 0:30 / {tmp_path} rw shared:9 - {kind}\n")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert usable_memory(tmp_path) == (limit or machine)


def test_without_control_groups_the_affinity_counts(tmp_path):
    assert usable_cores(tmp_path) == CORES
