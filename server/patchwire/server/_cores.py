"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores it may run on, cut to the tightest CPU quota of its cgroup and those above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the mount's root may be the group itself, which the walk upwards reaches.
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            if controllers:
                folder = mount / "cpu" / ancestor
                words = (_text(folder / "cpu.cfs_quota_us") + " " + _text(folder / "cpu.cfs_period_us")).split()
            else:
                words = _text(mount / ancestor / "cpu.max").split()
            # No quota is written as "max" or -1.
            if len(words) == 2 and words[0].isdigit():
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
