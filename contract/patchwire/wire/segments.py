"""Memory that several processes map, and the terms on which a client lends it to a server.

The client connects to the server's segment socket, reads `greeting(instance_id)`, sends one
byte with a memfd attached, and reads a token to put in its requests. The token holds while the
connection is open. In a reply of several batches the client sends a byte after reading each.
"""

import itertools
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress

CAN_BE_SHARED = sys.platform == "linux" and hasattr(os, "memfd_create")
TOKEN_BYTES = 16
_ALIGNMENT = 64

# A segment never shrinks, so one that a large result has grown is closed instead of kept.
MAX_KEPT_BYTES = 512 << 20


def aligned_offsets(lengths: Iterable[int]) -> list[int]:
    """Where each tensor starts in a segment, and then where the last one's room ends."""
    return [0, *itertools.accumulate(-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths)]


def greeting(instance_id: str) -> bytes:
    return f"patchwire/1 {instance_id}\n".encode()


def abstract_socket(instance_id: str) -> str:
    """Where a server with a TCP address takes segments: within reach of its network namespace."""
    return f"\0patchwire/{instance_id}"


def socket_beside(address: str) -> str | None:
    """Where a server at a Unix address takes segments: within reach of whoever shares the folder."""
    path = unix_path(address)
    return path and f"{path}.shm"


def unix_path(address: str) -> str | None:
    if not address.startswith("unix:"):
        return None
    return address.removeprefix("unix:").removeprefix("//")


class Segment:
    """A file with no name that grows on demand. It is freed when the last process lets go of it."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115 (closed with the segment)
        self._mapped = memoryview(b"")

    @classmethod
    def create(cls) -> "Segment":
        if not CAN_BE_SHARED:
            with tempfile.TemporaryFile() as file:
                return cls(os.dup(file.fileno()))
        import fcntl

        segment = cls(os.memfd_create("patchwire", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        # Touching a page past the end of a shrunken file would kill the other side with SIGBUS.
        fcntl.fcntl(segment.fileno(), fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        return segment

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def mapped_bytes(self) -> int:
        return len(self._mapped)

    @property
    def size_bytes(self) -> int:
        return os.fstat(self.fileno()).st_size

    def view(self, offset: int, length: int) -> memoryview:
        """The mapping is kept between calls, since fresh pages cost more than the work that fills them."""
        end = offset + length
        if end > len(self._mapped):
            if self.size_bytes < end:
                os.ftruncate(self.fileno(), end)
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            self._mapped = memoryview(mmap.mmap(self.fileno(), end, flags))
        return self._mapped[offset:end]

    def discard(self) -> None:
        """Closes it, and frees its pages at once, although another process may still have it mapped."""
        with suppress(AttributeError, OSError, ValueError), mmap.mmap(self.fileno(), 0) as whole:
            whole.madvise(mmap.MADV_REMOVE)
        self.close()

    def close(self) -> None:
        # The mapping goes with its last view.
        self._mapped = memoryview(b"")
        self._file.close()
