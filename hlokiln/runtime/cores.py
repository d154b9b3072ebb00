"""How many cores this process may use. Whatever sizes itself by the number of cores asks here."""

import math
import os
from pathlib import Path


def available_cores() -> int:
    """Return the number of cores that both the affinity mask and the container's CPU quota allow."""
    return min([len(os.sched_getaffinity(0)), *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cpu_quotas(mount: Path, membership: Path) -> list[int]:
    """Return the quota, rounded up to whole cores, of this process's control group and of each group above it.

    `mount` is where the groups are mounted, and `membership` is the file that names this process's groups. Both
    versions of control groups are read.
    """
    quotas = []
    for folder in control_groups(membership):
        controller = mount / "cpu" / folder
        version_1 = words_in(controller / "cpu.cfs_quota_us") + words_in(controller / "cpu.cfs_period_us")
        for words in (version_1, words_in(mount / folder / "cpu.max")):
            match words:
                case [quota, period] if quota.isdecimal():  # A group with no limit has "-1" or "max".
                    quotas.append(max(1, math.ceil(int(quota) / int(period))))
    return quotas


def control_groups(membership: Path) -> set[Path]:
    """Return the relative paths of this process's control groups, and of the groups above them."""
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in words_in(membership) if line.count(":") >= 2]
    return {Path(), *groups, *(above for group in groups for above in group.parents)}


def words_in(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
