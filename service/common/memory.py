"""How much memory this node may use, which the default limits on uploads follow."""

import os
import resource
from pathlib import Path

from hlokiln.runtime.cores import control_groups, words_in


def available_bytes() -> int:
    """Return the least of the machine's memory, the container's limit and this process's own limits."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    own = [limit for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (limit := resource.getrlimit(kind)[0]) > 0]
    return min([physical, *own, *memory_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def memory_limits(mount: Path, membership: Path) -> list[int]:
    """Return the limit of this process's control group and of each group above it, in both versions of the groups."""
    places = [(Path("memory"), "memory.limit_in_bytes"), (Path(), "memory.max")]
    files = [mount / controller / group / name for group in control_groups(membership) for controller, name in places]
    return [int(word) for file in files for word in words_in(file) if word.isdecimal()]
