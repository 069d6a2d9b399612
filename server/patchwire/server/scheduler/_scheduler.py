"""A queue, and the pool of workers that it fills. A worker that dies fails its own job, and is replaced."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Self

from patchwire.server.scheduler._admission import Lease, MemoryBudget, Queue, State, Worker
from patchwire.server.settings import Capacity
from patchwire.server.tasks import Tasks
from patchwire.server.worker.link import Kind

_log = logging.getLogger(__name__)

_CANCEL_GRACE_SECONDS = 0.5
"""A worker inside a long library call cannot hear a cancel. After this it is killed."""
_RETRY_START_SECONDS = 1.0
_STARVING_SECONDS = 0.25


class Scheduler:
    """Its workers run for the length of its `async with`. Several schedulers can share one `memory`."""

    def __init__(
        self,
        start_worker: Callable[[], Awaitable[Worker]],
        size: int,
        capacity: Capacity,
        memory: MemoryBudget,
        *,
        cores: int,
        may_add_spare: bool,
    ) -> None:
        self.size, self.capacity, self.memory = size, capacity, memory
        self.queue = Queue(size, cores, capacity.max_queue, memory, self._consider_a_spare)
        self.restarts = 0
        self.abilities = b""
        """What the first worker reported at its start."""
        self._start_worker, self._may_add_spare, self._tasks = start_worker, may_add_spare, Tasks()

    async def __aenter__(self) -> Self:
        started = await asyncio.gather(*(self._start_worker() for _ in range(self.size)), return_exceptions=True)
        workers = [worker for worker in started if not isinstance(worker, BaseException)]
        if failures := [failure for failure in started if isinstance(failure, BaseException)]:
            await asyncio.gather(*(worker.close() for worker in workers))
            raise failures[0]
        self.abilities = workers[0].abilities
        for worker in workers:
            self._tasks.start(self._supervise(worker))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._may_add_spare = False
        await self._tasks.cancel()

    def cancel(self, lease: Lease) -> None:
        """The lease's worker and memory are free once the worker has stopped."""
        assert lease.worker is not None
        self.queue.advance(lease, State.CANCELLING)
        lease.worker.send(Kind.CANCEL)
        self._tasks.start(self._wait_until_stopped(lease, lease.worker))

    async def _wait_until_stopped(self, lease: Lease, worker: Worker) -> None:
        try:
            async with asyncio.timeout(_CANCEL_GRACE_SECONDS):
                while (message := await worker.inbox.get()) and message[0] not in (Kind.LAST, Kind.ERROR):
                    pass
        except TimeoutError:
            worker.kill()
        self.queue.advance(lease, State.DONE)

    def _consider_a_spare(self) -> None:
        if self._may_add_spare:
            self._may_add_spare = False
            self._tasks.start(self._add_spare())

    async def _add_spare(self) -> None:
        """Videos cannot starve images: when an image has waited behind them, the pool adds one worker for good."""
        await asyncio.sleep(_STARVING_SECONDS)
        if not self.queue.is_starving:
            self._may_add_spare = True
            return
        _log.info("Videos hold every worker, so one more is starting for pictures")
        await self._supervise(await self._start_with_retries())

    async def _supervise(self, worker: Worker) -> None:
        while True:
            try:
                self.queue.add_worker(worker)
                await worker.hung_up.wait()
            finally:
                status = await worker.close()
            _log.warning("Worker %d ended with status %d, and is being replaced", worker.pid, status)
            self.restarts += 1
            worker = await self._start_with_retries()

    async def _start_with_retries(self) -> Worker:
        while True:
            try:
                return await self._start_worker()
            except Exception as error:
                _log.error("Cannot start a worker, and will try again: %s", error)
                await asyncio.sleep(_RETRY_START_SECONDS)
