import os

import pytest

from pgmcli.runtime import resources


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """Mock a 64-core host, and return a function that writes its cgroup `files`."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.delenv("MAKEFLAGS", raising=False)

    def write_cgroup_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write_cgroup_files


CGROUP_V1_FILES = {"own": "3:memory:/x\n2:cpu,cpuacct:/docker/1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected_cores"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        (CGROUP_V1_FILES | {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        (CGROUP_V1_FILES | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
        (CGROUP_V1_FILES | {"own": "2:cpuacct,cpu:/docker/1", "cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_cgroup_quota_limits_core_count(write_cgroup_files, files, expected_cores):
    write_cgroup_files(files)
    assert (
        resources.count_cores()
        == resources.resolve_job_count(None)
        == resources.resolve_job_count(1000)
        == expected_cores
    )


@pytest.mark.parametrize(
    ("flags", "expected_jobs"),
    [("", 64), ("k", 64), (" -j4 --jobserver-auth=3,4", 16), ("s -j100", 1), (" -j", 1), (" -- A=x -j2", 64)],
)
def test_parallel_make_divides_cores_among_jobs(write_cgroup_files, monkeypatch, flags, expected_jobs):
    monkeypatch.setenv("MAKEFLAGS", flags)
    monkeypatch.setenv("MAKELEVEL", "1")
    assert resources.resolve_job_count(None) == expected_jobs
    assert resources.resolve_job_count(5) == 5


@pytest.mark.parametrize("flags", ["-j16", "-j", "-k -j16"])
def test_makeflags_is_ignored_without_makelevel(write_cgroup_files, monkeypatch, flags):
    monkeypatch.setenv("MAKEFLAGS", flags)
    monkeypatch.delenv("MAKELEVEL", raising=False)
    assert resources.resolve_job_count(None) == 64
