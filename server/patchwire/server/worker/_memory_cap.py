"""Has the kernel refuse memory to FFmpeg where no header says what it will take, as when it inflates a tag."""

import ctypes
import mmap
import os
import resource
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from patchwire.server.worker._seccomp import MACHINES, NUMBERS

MARGIN_BYTES = 128 << 20
_DATA_FIELD = 5


class MemoryCap:
    """It must be made before the sandbox closes /proc. Where there is none, it does nothing."""

    def __init__(self) -> None:
        self._sizes: int | None = None
        if sys.platform == "linux" and (machine := os.uname().machine) in MACHINES:
            # libc's setrlimit makes another call, which the filter allows only for reading.
            self._call, self._number = ctypes.CDLL(None).syscall, NUMBERS["setrlimit"][MACHINES.index(machine)]
            self._soft, self._hard = (each % 2**64 for each in resource.getrlimit(resource.RLIMIT_DATA))
            with suppress(OSError):
                self._sizes = os.open("/proc/self/statm", os.O_RDONLY)

    @contextmanager
    def holding(self, more_bytes: int) -> Iterator[None]:
        """Within it, the process's private memory can grow by `more_bytes` and the margin."""
        if self._sizes is None:
            yield
            return
        used_bytes = int(os.pread(self._sizes, 256, 0).split()[_DATA_FIELD]) * mmap.PAGESIZE
        self._set(min(self._soft, used_bytes + more_bytes + MARGIN_BYTES))
        try:
            yield
        finally:
            self._set(self._soft)

    def _set(self, soft: int) -> None:
        self._call(self._number, resource.RLIMIT_DATA, struct.pack("QQ", soft, self._hard))
