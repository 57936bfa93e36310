"""The cores and the memory that control groups leave a process."""

import os
import sys

import pytest
from simulated_host import Host

from tfbridge.host import cgroups
from tfbridge.host.cores import allowed_cores, share_of_cores
from tfbridge.host.memory import free_memory, total_memory

# The process's group, the group at the top of the mount, and the directories from its own up.
VIEWS = {
    "the host's": ("/job/step/task", "/", ["job/step/task", "job/step", "job", "."]),
    "a namespace": ("/", "/", ["."]),
    "nested in a namespace": ("/job/step", "/", ["job/step", "job", "."]),
    "a container's part": ("/docker/1f", "/docker/1f", ["."]),
    "nested in a container's part": (r"/a\x2db/job/step", r"/a\x2db", ["job/step", "job", "."]),
    "a mount of another name": ("/", "/docker/1f", ["."]),
}
every_level = pytest.mark.parametrize(
    ("view", "level"), [(view, level) for view, (*_, levels) in VIEWS.items() for level in levels]
)
both_versions = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "host", monkeypatch)


def quota(version, level, cores):
    time = cores and int(cores * 50_000)
    if version == 2:
        return {f"{level}/cpu.max": f"{time or 'max'} 50000"}
    return {f"{level}/cpu.cfs_quota_us": time or -1, f"{level}/cpu.cfs_period_us": 50_000}


def memory(version, level, limit):
    if version == 2:
        stat = "anon 300\nfile 5000\nshmem 20"
        return {f"{level}/memory.max": limit or "max", f"{level}/memory.stat": stat}
    stat = "rss 1\nshmem 2\ntotal_cache 5000\ntotal_rss 300\ntotal_shmem 20"
    return {f"{level}/memory.limit_in_bytes": limit or 2**63 - 4096, f"{level}/memory.stat": stat}


def processes(level, count):
    return {f"{level}/cgroup.procs": "\n".join(map(str, range(100, 100 + count)))}


def limit_one_level(host, view, level, version, controllers, files_of, limit):
    group, root, levels = VIEWS[view]
    files = {}
    for directory in levels:
        files.update(files_of(version, directory, limit if directory == level else None))
    if version == 1:  # Beside it, systemd mounts version 2 with no controller.
        host.join("/elsewhere", {"cgroup.procs": 1})
    host.join(group, files, controllers if version == 1 else "", root)


@both_versions
@every_level
def test_a_quota_counts_at_any_level(host, view, level, version):
    limit_one_level(host, view, level, version, "cpu,cpuacct", quota, 6.5)
    assert allowed_cores() == 7


@both_versions
@every_level
def test_a_memory_limit_counts_at_any_level(host, view, level, version):
    limit_one_level(host, view, level, version, "blkio,memory", memory, 10_000)
    assert (total_memory(), free_memory()) == (10_000, 9_680)


def test_version_1_tells_of_a_memory_limit_above_the_container(host):
    files = memory(1, ".", None)
    files["./memory.stat"] += "\nhierarchical_memory_limit 8000"
    host.join("/pod/1f", files, "memory", "/pod/1f")
    assert (total_memory(), free_memory()) == (8_000, 7_680)


def test_without_groups_the_host_is_the_limit(host):
    assert allowed_cores() == 224
    assert total_memory() == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@pytest.mark.parametrize(("outer", "inner", "cores"), [(4, 16, 4), (16, 4, 4), (0.1, 16, 1)])
def test_the_lowest_quota_wins(host, outer, inner, cores):
    host.join("/a/b", {**quota(2, "a", outer), **quota(2, "a/b", inner)})
    assert allowed_cores() == cores


def test_a_quota_adds_no_cores(host):
    host.join("/", quota(2, ".", 16))
    host.bind({3, 5})
    assert allowed_cores() == 2


@pytest.mark.parametrize(("group", "level"), [("/a", "b"), ("/../b", ".")])
def test_another_groups_quota_does_not_count(host, group, level):
    host.join(group, quota(2, level, 4))
    assert allowed_cores() == 224


@pytest.mark.parametrize("text", ["", "100000", "many 100000", "100000 0"])
def test_an_unreadable_quota_is_none(host, text):
    host.join("/", {"cpu.max": text})
    assert allowed_cores() == 224


@both_versions
@pytest.mark.parametrize(
    ("job", "task", "in_task", "cores"),
    [
        pytest.param(48, None, 1, 6, id="on the job"),
        pytest.param(None, 12, 1, 12, id="on each task"),
        pytest.param(48, 12, 1, 6, id="on both"),
        pytest.param(None, 48, 9, 6, id="on one task that runs torchrun"),
    ],
)
def test_only_a_quota_on_all_ranks_is_divided(host, version, job, task, in_task, cores):
    files = {**quota(version, "job", job), **quota(version, "job/task", task)}
    host.join("/job/task", {**files, **processes("job/task", in_task)}, "cpu" * (version == 1))
    assert share_of_cores(8) == cores


def test_a_tasks_quota_stays_its_own_when_workers_start(host):
    host.join("/task", {**quota(2, "task", 12), **processes("task", 1)})
    assert share_of_cores(8) == 12
    host.join("/task", processes("task", 13))
    assert share_of_cores(8) == 12


@pytest.mark.parametrize(
    ("name", "controllers"), [("cpuset.cpus", "cpuset"), ("cpuset.cpus.effective", "")]
)
@pytest.mark.parametrize(
    ("bound", "cores"),
    [
        pytest.param([*range(28), *range(112, 139), 200], 7, id="unbound"),
        pytest.param(range(7, 14), 7, id="bound to its own"),
        pytest.param(range(28), 7, id="bound to a node"),
        pytest.param(range(2), 2, id="bound to fewer"),
    ],
)
def test_ranks_divide_their_jobs_part_of_a_host(host, name, controllers, bound, cores):
    files = {name: "0-223", f"job/{name}": "0-27,112-138,200", **processes("job/task", 9)}
    host.join("/job/task", files, controllers)
    host.bind(bound)
    assert share_of_cores(8) == cores


def test_a_container_for_each_rank_is_not_divided(host):
    host.join("/", {"cpuset.cpus.effective": "28-55", **quota(2, ".", 20), **processes(".", 2)})
    host.bind(range(28, 56))
    assert share_of_cores(8) == 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
@pytest.mark.parametrize("controller", ["cpu", "cpuset", "memory"])
def test_this_process_is_in_the_group_that_is_found_for_it(controller):
    groups = cgroups.group_directories(controller)
    if not groups:
        pytest.skip("no control groups are mounted")
    assert str(os.getpid()) in cgroups.read_kernel_file(groups[0] / "cgroup.procs").split()
