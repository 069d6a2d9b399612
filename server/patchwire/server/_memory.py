"""The budget that all requests' decoded pictures and outputs share."""

from collections.abc import Callable
from typing import NamedTuple

from patchwire.errors import InvalidArgument

_MAX_ALLOWANCE_BYTES = 128 << 20
_PROCESS_BYTES = 100 << 20
_LONG_SHARE = 0.75


class Need(NamedTuple):
    memory_bytes: int = 0
    """0 for a job that stays within its worker's allowance."""
    is_long: bool = False
    """Whether it reads or writes a video, and so may hold a worker for minutes."""

    def covering(self, other: "Need") -> "Need":
        return Need(max(self.memory_bytes, other.memory_bytes), self.is_long or other.is_long)


def default_budget(usable_bytes: int, workers: int, cache_bytes: int) -> int:
    """What is left after the processes themselves and the cache, less a margin for what the estimates miss."""
    return max(usable_bytes // 4, int(0.75 * usable_bytes) - _PROCESS_BYTES * (workers + 2) - cache_bytes)


class Memory:
    """Each worker has an allowance, so that the usual picture costs no round trip. Larger jobs share the rest."""

    def __init__(self, budget: int, processes: int) -> None:
        self.budget = budget
        self.allowance = min(_MAX_ALLOWANCE_BYTES, budget // (4 * processes))
        self.in_use = 0
        self.on_release: list[Callable[[], None]] = []
        self._shared = budget - self.allowance * processes
        self._in_long_use = 0

    def require_possible(self, need: Need) -> None:
        if need.memory_bytes > self._shared:
            raise InvalidArgument(
                f"this needs about {need.memory_bytes:,} bytes of memory, but memory_budget is {self.budget:,}, of "
                f"which one request may have {self._shared:,}: ask for less, or raise the server's --memory-budget",
                "LIMIT_EXCEEDED",
            )

    def fits(self, need: Need, held: Need) -> bool:
        """Several videos together must leave room for a large picture."""
        others = self._in_long_use - held.memory_bytes * held.is_long
        is_crowding = need.is_long and others > 0 and others + need.memory_bytes > _LONG_SHARE * self._shared
        return not is_crowding and self.in_use - held.memory_bytes + need.memory_bytes <= self._shared

    def exchange(self, old: Need, new: Need) -> None:
        self.in_use += new.memory_bytes - old.memory_bytes
        self._in_long_use += new.memory_bytes * new.is_long - old.memory_bytes * old.is_long
        if new.memory_bytes < old.memory_bytes:
            for listener in self.on_release:
                listener()
