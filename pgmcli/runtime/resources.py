"""Determine how many CPU cores this process may use."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
CORES_PER_THREAD: ContextVar[int] = ContextVar("core_share")  # set in each thread of a parallel map


def count_cores() -> int:
    """Return the number of cores that the CPU affinity and any cgroup quota allow."""
    return max(1, int(min([os.process_cpu_count() or 1, *_read_cpu_quotas()])))


def resolve_job_count(requested_jobs: int | None) -> int:
    """Return `requested_jobs`, capped at the core count; by default all cores, or 1/N under `make -j N`."""
    if requested_jobs:
        return min(requested_jobs, count_cores())
    make_flags = os.environ.get("MAKEFLAGS", "").partition(" -- ")[0]
    # A shell profile may export MAKEFLAGS, but only a running make exports MAKELEVEL.
    if "MAKELEVEL" in os.environ and (jobs_match := re.search(r"(?:^| )-j(\d*)(?: |$)", make_flags)):
        return max(1, count_cores() // int(jobs_match[1])) if jobs_match[1] else 1
    return count_cores()


def _find_mount_point(controllers: str) -> Path:
    """Return the mount point of `controllers`, which is empty in cgroup v2 and may be reordered in v1."""
    if not controllers:
        return CGROUP_ROOT
    matches = (path for path in CGROUP_ROOT.iterdir() if "cpu" in path.name.split(","))
    return next(matches, CGROUP_ROOT / controllers)


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the CPU quotas, in cores, of this process's cgroup and its ancestors (v1 or v2)."""
    with suppress(OSError):
        for line in PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, cgroup_path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            cgroup = PurePosixPath(cgroup_path.lstrip("/"))
            mount_point = _find_mount_point(controllers)
            for directory in (mount_point / ancestor for ancestor in (cgroup, *cgroup.parents)):
                with suppress(OSError, ValueError):  # no such file, or `max`
                    text = " ".join((directory / name).read_text() for name in file_names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period
