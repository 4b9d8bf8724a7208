"""The room for more sandboxes, within a container's limits."""

import os

import pytest

from tunery.graders.sandbox import machine
from tunery.schemas.attempts import CORES_VARIABLE

CORES = len(os.sched_getaffinity(0))


def cgroup(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, CORES),
        ({"cpu.max": "max 100000"}, CORES),
        ({"cpu.max": "50000 100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, CORES),
        ({"cpu/cpu.cfs_quota_us": 25000, "cpu/cpu.cfs_period_us": 100000}, 0.25),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, files, cores):
    assert machine.usable_cores(cgroup(tmp_path, files)) == cores


def test_a_pod_counts_only_on_the_cores_that_it_requested(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv(CORES_VARIABLE, "2")
    assert machine.usable_cores(tmp_path) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 500\ninactive_file 200"},
        {
            "memory/memory.limit_in_bytes": 1000,
            "memory/memory.usage_in_bytes": 700,
            "memory/memory.stat": "inactive_file 9\ntotal_inactive_file 200",
        },
    ],
)
def test_a_limit_bounds_the_free_memory_and_cached_files_count_as_free(tmp_path, files):
    assert machine.free_memory_bytes(cgroup(tmp_path, files)) == 500


def test_with_no_limit_the_free_memory_is_the_machines(tmp_path):
    files = {"memory.max": "max", "memory.current": 700, "memory.stat": "inactive_file 0"}
    assert machine.free_memory_bytes(cgroup(tmp_path, files)) > 2**20
