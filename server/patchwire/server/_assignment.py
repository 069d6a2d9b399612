"""One job's hold on a worker and on memory, from the queue to the delivery of its last reply."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from google.rpc import status_pb2

from patchwire.errors import DeadlineExceeded, Unavailable
from patchwire.server._memory import Need
from patchwire.server._pool import Pool
from patchwire.server._queue import Ticket
from patchwire.server.worker.link import COST, Kind
from patchwire.server.worker.process import WorkerProcess
from patchwire.wire import error_from_status


@dataclass(frozen=True, slots=True)
class Order:
    kind: Kind
    request: bytes
    uploads: Sequence[int] = ()
    segment_id: int = 0
    segment_fd: int | None = None


class Assignment:
    """Leaving its `with` before the job's last reply cancels the job."""

    def __init__(self, pool: Pool, order: Order) -> None:
        self._pool, self._queue, self._order = pool, pool.queue, order
        self._ticket = Ticket(len(order.request))
        # An upload was let in before its bytes were, and they are not to be sent in vain.
        self._may_refuse = not order.uploads
        self._is_sent = self._was_heard = self._has_replied = False
        self.queue_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._give_up()

    async def reply(self) -> tuple[bytes, bool]:
        """The next payload, and whether it is the last."""
        while True:
            worker = self._ticket.worker or await self._hand_over()
            message = await self._next_message(worker)
            if message is None:
                self._after_death(worker)
                continue
            (kind, payload), self._was_heard = message, True
            if kind in (Kind.LAST, Kind.ERROR):
                self._queue.release_worker(self._ticket)
            if kind == Kind.ERROR:
                raise error_from_status(status_pb2.Status.FromString(payload))
            if kind == Kind.ADMIT:
                self._answer(worker, self._ticket.need.covering(Need(*COST.unpack(payload))))
            elif kind != Kind.ALIVE:
                self._has_replied = True
                return payload, kind == Kind.LAST

    def release_batch(self) -> None:
        if self._ticket.worker is not None:
            self._ticket.worker.send(Kind.RELEASE)

    def keep_only(self, memory_bytes: int) -> None:
        """After the last reply: what stays in memory until the client has read it."""
        self._queue.hold(self._ticket, Need(memory_bytes, self._ticket.need.is_long))

    async def _hand_over(self) -> WorkerProcess:
        start, order = time.perf_counter(), self._order
        worker = await self._queue.wait_for_worker(self._ticket, may_refuse=self._may_refuse)
        self.queue_seconds += time.perf_counter() - start
        fds = order.uploads if order.segment_fd is None else [order.segment_fd, *order.uploads]
        worker.send(order.kind, order.request, order.segment_id, fds)
        self._is_sent, self._was_heard, self._may_refuse = True, False, False
        return worker

    async def _next_message(self, worker: WorkerProcess) -> tuple[Kind, bytes] | None:
        seconds = self._pool.capacity.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await worker.inbox.get()
        except TimeoutError:
            worker.kill()
            self._queue.release_worker(self._ticket)
            raise DeadlineExceeded(
                f"the worker made no progress for {seconds} s, and is being replaced: this media hangs a decoder, "
                "or needs a longer --stall-seconds",
                "WORKER_HUNG",
            ) from None

    def _after_death(self, worker: WorkerProcess) -> None:
        self._queue.release_worker(self._ticket)
        # A worker that was dead before it read the job has cost it nothing: take another.
        if self._was_heard or not worker.left_input_unread:
            raise Unavailable(
                "the worker died during this request and is being replaced: try again. "
                "If this media does it every time, it crashes a decoder or needs more memory than there is",
                "WORKER_DIED",
            )
        self._start_over(self._ticket.need)

    def _answer(self, worker: WorkerProcess, need: Need) -> None:
        self._pool.memory.require_possible(need)
        if self._queue.try_to_extend(self._ticket, need):
            worker.send(Kind.GRANT)
        elif self._has_replied:  # Batches that have been sent cannot start over.
            self._queue.hold(self._ticket, need)
            worker.send(Kind.GRANT)
        else:
            self._may_refuse = need.is_long and not self._ticket.need.is_long and not self._order.uploads
            self._start_over(need)

    def _start_over(self, need: Need) -> None:
        self._give_up()
        self._ticket, self._is_sent = Ticket(self._ticket.request_bytes, need, self._ticket.number), False

    def _give_up(self) -> None:
        if self._ticket.worker is not None and self._is_sent:
            self._pool.cancel(self._ticket)
        else:
            self._queue.hold(self._ticket, Need())
            self._queue.release_worker(self._ticket)
