"""Decides which job runs next, and which is turned away.

A job starts as a short one. Its worker says what it needs once it has read the header, and if that cannot be
had at once the job gives the worker back and waits here, in its old place.
"""

import asyncio
import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from patchwire.errors import ResourceExhausted
from patchwire.server._memory import Memory, Need
from patchwire.server.worker.process import WorkerProcess

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 5.0
_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Ticket:
    request_bytes: int
    need: Need = Need()  # noqa: RUF009 (a tuple)
    number: int = field(default_factory=lambda: next(_numbers))
    held: Need = Need()  # noqa: RUF009
    worker: WorkerProcess | None = None
    started: float = 0.0
    woken: "asyncio.Future[None] | None" = None


class Queue:
    """`size` jobs run at once. While all of those are long, one short job may run beside them."""

    def __init__(self, size: int, max_waiting: int, memory: Memory, on_starving: Callable[[], None]) -> None:
        self.busy = 0
        self._size, self._max_waiting, self._memory, self._on_starving = size, max_waiting, memory, on_starving
        self._long = 0
        self._waiting: list[Ticket] = []
        # Last in, first out: the worker that has just finished has warm buffers.
        self._idle: list[WorkerProcess] = []
        self._mean_seconds = {False: 0.0, True: 0.0}
        memory.on_release.append(self._dispatch)

    def length(self, is_long: bool) -> int:
        return sum(ticket.need.is_long == is_long for ticket in self._waiting)

    @property
    def is_starving(self) -> bool:
        """Whether a short job waits only because long ones hold every worker."""
        return self._long >= self._size and self.length(is_long=False) > 0

    def add_worker(self, worker: WorkerProcess) -> None:
        self._idle.append(worker)
        self._dispatch()

    async def wait_for_worker(self, ticket: Ticket, *, may_refuse: bool) -> WorkerProcess:
        """If this is cancelled, the ticket may hold a worker and memory already."""
        bisect.insort(self._waiting, ticket, key=lambda each: each.number)
        try:
            self._dispatch()
            if ticket.worker is None:
                if may_refuse:
                    self._require_room(ticket.need.is_long)
                ticket.woken = asyncio.get_running_loop().create_future()
                await ticket.woken
        finally:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
                self._dispatch()
        assert ticket.worker is not None
        return ticket.worker

    def try_to_extend(self, ticket: Ticket, need: Need) -> bool:
        """For a ticket that has a worker. It never overtakes an older one that waits for the same."""
        older = [each.need for each in self._waiting if each.number < ticket.number]
        becomes_long = need.is_long and not ticket.need.is_long
        if becomes_long and (self._long >= self._size or any(each.is_long for each in older)):
            return False
        grows = need.memory_bytes > ticket.held.memory_bytes
        is_behind = any(each.memory_bytes and each.is_long == need.is_long for each in older)
        if grows and (is_behind or not self._memory.fits(need, ticket.held)):
            return False
        self._long += becomes_long
        ticket.need = need
        self.hold(ticket, need)
        if becomes_long:
            self._dispatch()
        return True

    def hold(self, ticket: Ticket, need: Need) -> None:
        """Sets the memory that a ticket has, whether or not it fits."""
        old, ticket.held = ticket.held, need
        self._memory.exchange(old, need)

    def release_worker(self, ticket: Ticket) -> None:
        worker, ticket.worker, is_long = ticket.worker, None, ticket.need.is_long
        if worker is not None:
            self.busy -= 1
            self._long -= is_long
            self._mean_seconds[is_long] += (time.monotonic() - ticket.started - self._mean_seconds[is_long]) / 8
            self.add_worker(worker)

    def refusal(self, fact: str, is_long: bool) -> ResourceExhausted:
        """The delay is the time that a quarter of the queue should take."""
        error = ResourceExhausted(f"the server is full ({fact}): try again, or add servers", "QUEUE_FULL")
        seconds = self._mean_seconds[is_long] * max(1, self.length(is_long) / 4) / self._size
        error.retry_after_seconds = min(max(seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        return error

    def _require_room(self, is_long: bool) -> None:
        """Each kind has its own bounds, so that waiting videos cannot fill the pictures' queue."""
        lane = [ticket for ticket in self._waiting if ticket.need.is_long == is_long]
        if len(lane) > self._max_waiting:
            raise self.refusal(f"--max-queue is {self._max_waiting}", is_long)
        # A waiting request is in memory twice: as it came, and as it goes to the worker.
        if len(lane) > 1 and 2 * sum(ticket.request_bytes for ticket in lane) > self._memory.budget / 16:
            raise self.refusal("the waiting requests fill their share of --memory-budget", is_long)

    def _dispatch(self) -> None:
        self._idle = [worker for worker in self._idle if not worker.is_gone]
        short_of_memory = set()
        for ticket in tuple(self._waiting):
            if not self._idle or self.busy >= self._size + (self._long >= self._size):
                break
            need = ticket.need
            if (need.is_long and self._long >= self._size) or (need.memory_bytes and need.is_long in short_of_memory):
                continue
            if not self._memory.fits(need, ticket.held):
                short_of_memory.add(need.is_long)
                continue
            self._waiting.remove(ticket)
            ticket.worker, ticket.started = self._idle.pop(), time.monotonic()
            self.busy += 1
            self._long += need.is_long
            self.hold(ticket, need)
            if ticket.woken is not None and not ticket.woken.done():
                ticket.woken.set_result(None)
        if self.is_starving:
            self._on_starving()
