"""Keeps a fork from landing in the middle of another thread's call.

The child can hang if it does, and gRPC 1.86 loses bytes that were on their way to the parent.
"""

import os
import threading
from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

_Item = TypeVar("_Item")

_MAX_WAIT_SECONDS = 30.0


class _ForkGate:
    """`with` it around each call, never nested. A fork waits for those under way, and new ones wait for the fork."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._forks_waiting = 0

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks_waiting)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    def each(self, batches: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
        """Is inside the gate only while it waits for a batch, so a paused stream holds up no fork."""
        with closing(batches):
            while True:
                with self:
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def close(self) -> None:
        with self._changed:
            self._forks_waiting += 1
            self._changed.wait_for(lambda: not self._inside, _MAX_WAIT_SECONDS)

    def reopen(self) -> None:
        with self._changed:
            self._forks_waiting -= 1
            self._changed.notify_all()

    def start_afresh(self) -> None:
        self._changed, self._inside, self._forks_waiting = threading.Condition(), 0, 0


gate = _ForkGate()
os.register_at_fork(before=gate.close, after_in_parent=gate.reopen, after_in_child=gate.start_afresh)
