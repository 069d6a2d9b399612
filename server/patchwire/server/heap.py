"""Steers glibc's allocator. With another C library these do nothing."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """By default each request, chunk and frame gets fresh pages, whose faults cost more than filling them."""
    with suppress(AttributeError):
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Or each thread that handles a chunk keeps a heap of its own, and a long upload reaches them all.
        library.mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
