"""How many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores it may run on, cut to the tightest CPU quota of its cgroup and those above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", "cpu.max", ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([cores, *(math.ceil(words[0] / words[1]) for words in quotas if len(words) == 2)])


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's, in bytes, cut to the tightest limit of its cgroup and those above it."""
    limits = _limits(root, "memory", "memory.max", ("memory.limit_in_bytes",))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(words[0] for words in limits)])


def _limits(root: Path, controller: str, unified_file: str, older_files: tuple[str, ...]) -> Iterator[list[int]]:
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the mount's root may be the group itself, which the walk upwards reaches.
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            files = [mount / controller / ancestor / name for name in older_files]
            words = " ".join(map(_text, files if controllers else [mount / ancestor / unified_file])).split()
            # No limit is written as "max" or -1.
            if words and all(word.isdigit() for word in words):
                yield [*map(int, words)]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
