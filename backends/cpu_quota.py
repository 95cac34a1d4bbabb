"""Reads the process's cgroup CPU quota, as `docker --cpus` and a Kubernetes CPU limit set it."""

import math
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Returns the lowest quota of the process's cgroup and its ancestors, rounded up to cores, or None without one."""
    quotas = []
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:
            mount_point, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount_point, file_names = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        # A container may mount only its own cgroup. Then only the mount point exists, and it has the quota.
        for directory in (cgroup, *cgroup.parents):
            fields = " ".join(_read_optional_file(mount_point / directory / name) for name in file_names).split()
            # An unlimited quota is `max` in cgroup v2, and -1 in v1.
            if len(fields) == 2 and fields[0].isdigit():
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
