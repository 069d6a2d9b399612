"""The scheduling policy: what a job costs, which one runs next, and which is refused. Nothing here waits.

Admission has two steps, so that the server parses no media. A job starts at the lowest cost. Its worker plans it and
asks for the real cost; if that cannot be had at once, the job gives the worker back and queues in its old place.

A running job may also ask for spare cores. It is lent those of idle workers, for as long as no job waits.
"""

import asyncio
import bisect
import enum
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from patchwire.errors import InvalidArgument, ResourceExhausted
from patchwire.server.worker.link import Kind

_MAX_ALLOWANCE_BYTES = 128 << 20
_LONG_SHARE = 0.75
_LENDING_SHARE = 0.5
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 5.0
_places = itertools.count()


class Cost(NamedTuple):
    memory_bytes: int = 0
    """0 for a job that stays within its worker's allowance."""
    is_long: bool = False
    """Whether it reads or writes a video, and so may hold a worker for minutes. Long jobs have a lane of their own."""

    def covering(self, other: "Cost") -> "Cost":
        return Cost(max(self.memory_bytes, other.memory_bytes), self.is_long or other.is_long)


_FREE = Cost()


class State(enum.IntEnum):
    """A lease only moves down this list, and may skip states."""

    NEW = enum.auto()
    QUEUED = enum.auto()
    ASSIGNED = enum.auto()
    """It has a worker and memory, and the worker does not know yet."""
    SENT = enum.auto()
    """The worker has said nothing yet, and may have died before it read the job."""
    RUNNING = enum.auto()
    STREAMING = enum.auto()
    """A batch has left, so the job can no longer start over."""
    CANCELLING = enum.auto()
    """The job has left, and the worker has yet to stop."""
    DELIVERING = enum.auto()
    """The worker is free. The memory is held until the client has read the reply."""
    DONE = enum.auto()


class Worker(Protocol):
    """What the scheduler needs of a worker. patchwire.server.worker.link has the messages."""

    pid: int
    abilities: bytes
    inbox: asyncio.Queue[tuple[Kind, bytes] | None]
    """Its messages, then None once it is gone."""
    hung_up: asyncio.Event
    is_gone: bool
    left_input_unread: bool

    def send(
        self, kind: Kind, payload: bytes = b"", segment_ids: Sequence[int] = (), fds: Sequence[int] = ()
    ) -> None: ...
    def kill(self) -> None: ...
    async def close(self) -> int: ...


@dataclass(slots=True, eq=False)
class Lease:
    """A job's claim on a worker and on memory. A job that starts over takes a new one, with the same place."""

    request_bytes: int
    cost: Cost = _FREE
    place: int = field(default_factory=_places.__next__)
    state: State = State.NEW
    held: Cost = _FREE
    worker: Worker | None = None
    started: float = 0.0
    on_assigned: Callable[[], None] | None = None


@dataclass(slots=True)
class _Loan:
    """A running job's spare cores."""

    wanted: int = 0
    bytes_each: int = 0
    cores: int = 0
    memory: Lease = field(default_factory=lambda: Lease(0))
    """For the most cores that it has had, since their decoders stay open until the job ends."""


class MemoryBudget:
    """Each process has an allowance, so that the usual picture costs no round trip. Larger jobs share the rest."""

    def __init__(self, total_bytes: int, processes: int) -> None:
        self.total_bytes = total_bytes
        self.allowance_bytes = min(_MAX_ALLOWANCE_BYTES, total_bytes // (4 * processes))
        self.held_bytes = self._held_by_long_bytes = 0
        self.on_release: list[Callable[[], None]] = []
        self._shared_bytes = total_bytes - self.allowance_bytes * processes

    def require_possible(self, cost: Cost) -> None:
        if cost.memory_bytes > self._shared_bytes:
            raise InvalidArgument(
                f"this needs about {cost.memory_bytes:,} bytes of memory, but memory_budget is {self.total_bytes:,}, "
                f"of which one request may have {self._shared_bytes:,}: ask for less, or raise the server's "
                "--memory-budget",
                "LIMIT_EXCEEDED",
            )

    def fits(self, lease: Lease, cost: Cost) -> bool:
        """Several videos together must leave room for a large picture."""
        others = self._held_by_long_bytes - lease.held.memory_bytes * lease.held.is_long
        is_crowding = cost.is_long and others > 0 and others + cost.memory_bytes > _LONG_SHARE * self._shared_bytes
        return not is_crowding and self.held_bytes - lease.held.memory_bytes + cost.memory_bytes <= self._shared_bytes

    def can_lend(self, lease: Lease, memory_bytes: int) -> bool:
        """What only makes a job faster must leave room for what others need."""
        more_bytes = memory_bytes - lease.held.memory_bytes
        return more_bytes <= 0 or self.held_bytes + more_bytes <= _LENDING_SHARE * self._shared_bytes

    def hold(self, lease: Lease, cost: Cost) -> None:
        """Sets the memory that a lease has, whether or not it fits."""
        old, lease.held = lease.held, cost
        self.held_bytes += cost.memory_bytes - old.memory_bytes
        self._held_by_long_bytes += cost.memory_bytes * cost.is_long - old.memory_bytes * old.is_long
        if cost.memory_bytes < old.memory_bytes:
            for listener in self.on_release:
                listener()


class Queue:
    """`size` jobs run at once. While all of those are long, one short job may run beside them.

    Of `cores`, those that no job runs on are lent.
    """

    def __init__(
        self, size: int, cores: int, max_waiting: int, memory: MemoryBudget, on_starving: Callable[[], None]
    ) -> None:
        self._cores = cores
        self._loans: dict[Lease, _Loan] = {}
        self.running = self._running_long = self._uploads = 0
        self._size, self._max_waiting, self._memory, self._on_starving = size, max_waiting, memory, on_starving
        self._waiting: list[Lease] = []
        # Last in, first out: the worker that has just finished has warm buffers.
        self._idle: list[Worker] = []
        self._mean_seconds = {False: 0.0, True: 0.0}
        memory.on_release.append(self._dispatch)

    def length(self, is_long: bool) -> int:
        return sum(lease.cost.is_long == is_long for lease in self._waiting)

    @property
    def is_starving(self) -> bool:
        """Whether a short job waits only because long ones hold every worker."""
        return self._running_long >= self._size and self.length(is_long=False) > 0

    def add_worker(self, worker: Worker) -> None:
        self._idle.append(worker)
        self._dispatch()

    def enqueue(self, lease: Lease, *, may_refuse: bool) -> None:
        """Leaves the lease ASSIGNED or QUEUED. Each lane has its own bounds, so videos cannot fill the pictures'."""
        self.advance(lease, State.QUEUED)
        bisect.insort(self._waiting, lease, key=lambda each: each.place)
        self._dispatch()
        if lease.state == State.QUEUED and may_refuse:
            lane = [each for each in self._waiting if each.cost.is_long == lease.cost.is_long]
            if len(lane) > self._max_waiting:
                raise self.refusal(is_long=lease.cost.is_long)
            # A waiting request is in memory twice: as it came, and as it goes to the worker.
            if len(lane) > 1 and 2 * sum(each.request_bytes for each in lane) > self._memory.total_bytes / 16:
                raise self.refusal("the waiting requests fill their share of --memory-budget", lease.cost.is_long)

    def advance(self, lease: Lease, state: State) -> None:
        """Moves a lease on, and frees whatever it has no use for in its new state."""
        assert state >= lease.state, f"a lease cannot go back from {lease.state.name} to {state.name}"
        was_queued, lease.state = lease.state == State.QUEUED, state
        if was_queued:
            self._waiting.remove(lease)
        if state >= State.DELIVERING and (loan := self._loans.pop(lease, None)):
            self._memory.hold(loan.memory, _FREE)
        if state == State.DONE:
            self._memory.hold(lease, _FREE)
            if was_queued:
                self._dispatch()
        if state >= State.DELIVERING and (worker := lease.worker) is not None:
            lease.worker, is_long = None, lease.cost.is_long
            self.running -= 1
            self._running_long -= is_long
            self._mean_seconds[is_long] += (time.monotonic() - lease.started - self._mean_seconds[is_long]) / 8
            self.add_worker(worker)

    def try_to_extend(self, lease: Lease, cost: Cost) -> bool:
        """For a lease that has a worker. It never overtakes an older one that waits for the same."""
        older = [each.cost for each in self._waiting if each.place < lease.place]
        becomes_long = cost.is_long and not lease.cost.is_long
        if becomes_long and (self._running_long >= self._size or any(each.is_long for each in older)):
            return False
        is_behind = any(each.memory_bytes and each.is_long == cost.is_long for each in older)
        if cost.memory_bytes > lease.held.memory_bytes and (is_behind or not self._memory.fits(lease, cost)):
            return False
        self._running_long += becomes_long
        lease.cost = cost
        self._memory.hold(lease, cost)
        if becomes_long:
            self._dispatch()
        return True

    def borrow(self, lease: Lease, cores: int, bytes_each: int) -> None:
        """The lease's worker is told whenever its share changes."""
        loan = self._loans.setdefault(lease, _Loan())
        loan.wanted, loan.bytes_each = cores, bytes_each
        self._lend()

    @contextmanager
    def admit_upload(self) -> Iterator[None]:
        """Calls with an upload have a bound of their own, which is applied before their first chunk is read."""
        if self._uploads >= (most := self._size + self._max_waiting):
            raise self.refusal(f"{most} uploads are under way, by --max-queue", is_long=True)
        self._uploads += 1
        try:
            yield
        finally:
            self._uploads -= 1

    def refusal(self, fact: str = "", is_long: bool = False) -> ResourceExhausted:
        """The delay is the time that a quarter of the lane should take."""
        fact = fact or f"--max-queue is {self._max_waiting}"
        error = ResourceExhausted(f"the server is full ({fact}): try again, or add servers", "QUEUE_FULL")
        seconds = self._mean_seconds[is_long] * max(1, self.length(is_long) / 4) / self._size
        error.retry_after_seconds = min(max(seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        return error

    def _dispatch(self) -> None:
        """Starts every job that can, oldest first. One that lacks memory keeps it from younger ones of its lane."""
        self._idle = [worker for worker in self._idle if not worker.is_gone]
        lanes_short_of_memory = set()
        for lease in tuple(self._waiting):
            cost, are_all_long = lease.cost, self._running_long >= self._size
            if not self._idle or self.running >= self._size + are_all_long:
                break
            if (cost.is_long and are_all_long) or (cost.memory_bytes and cost.is_long in lanes_short_of_memory):
                continue
            if self._memory.fits(lease, cost):
                self._assign(lease)
            else:
                lanes_short_of_memory.add(cost.is_long)
        if self.is_starving:
            self._on_starving()
        if self._loans:
            self._lend()

    def _lend(self) -> None:
        """Deals the idle cores out one at a time, in the order in which the jobs asked."""
        idle = 0 if self._waiting else min(self._cores - self.running, len(self._idle))
        shares = dict.fromkeys(self._loans, 0)
        for count in range(1, idle + 1):
            for lease, loan in self._loans.items():
                memory_bytes = max(count * loan.bytes_each, loan.memory.held.memory_bytes)
                if idle and count <= loan.wanted and self._memory.can_lend(loan.memory, memory_bytes):
                    self._memory.hold(loan.memory, Cost(memory_bytes))
                    shares[lease], idle = count, idle - 1
        for lease, loan in self._loans.items():
            if not lease.cost.is_long:  # A picture is done too soon for a core that comes later to pay.
                loan.wanted = shares[lease]
            if shares[lease] != loan.cores and lease.worker is not None:
                loan.cores = shares[lease]
                lease.worker.send(Kind.LEND, bytes([loan.cores]))

    def _assign(self, lease: Lease) -> None:
        self.advance(lease, State.ASSIGNED)
        lease.worker, lease.started = self._idle.pop(), time.monotonic()
        self.running += 1
        self._running_long += lease.cost.is_long
        self._memory.hold(lease, lease.cost)
        if lease.on_assigned is not None:
            lease.on_assigned()
