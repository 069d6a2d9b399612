"""Worker processes that take one job at a time. One that dies fails its own job, and is replaced."""

import asyncio
import logging
from typing import Self

from google.rpc import status_pb2

from patchwire.errors import FailedPrecondition
from patchwire.server._memory import Memory, Need
from patchwire.server._queue import Queue, Ticket
from patchwire.server._tasks import Tasks
from patchwire.server.settings import Capacity, WorkerSettings
from patchwire.server.worker.link import Kind
from patchwire.server.worker.process import WorkerProcess
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire import error_from_status

_log = logging.getLogger(__name__)

_CANCEL_GRACE_SECONDS = 0.5
"""A worker inside a long library call cannot hear a cancel. After this it is killed."""
_RETRY_START_SECONDS = 1.0
_STARVING_SECONDS = 0.25


class Pool:
    def __init__(self, size: int, settings: WorkerSettings, capacity: Capacity, memory: Memory) -> None:
        self.size, self.capacity, self.memory, self._settings = size, capacity, memory, settings
        self.queue = Queue(size, capacity.max_queue, memory, self._consider_a_spare)
        self.restarts = 0
        self.abilities = pb.InfoResponse()
        """What the workers found at their start."""
        self._may_add_spare = settings.device == "cpu"
        self._tasks = Tasks()

    async def __aenter__(self) -> Self:
        started = await asyncio.gather(*(self._start() for _ in range(self.size)), return_exceptions=True)
        workers = [worker for worker in started if isinstance(worker, WorkerProcess)]
        if failures := [failure for failure in started if isinstance(failure, BaseException)]:
            await asyncio.gather(*(worker.close() for worker in workers))
            raise failures[0]
        for worker in workers:
            self._tasks.start(self._keep_slot_filled(worker))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._may_add_spare = False
        await self._tasks.cancel()

    def cancel(self, ticket: Ticket) -> None:
        """Stops the ticket's job. Its worker and memory are free once that has stopped."""
        self._tasks.start(self._cancel(ticket))

    async def _cancel(self, ticket: Ticket) -> None:
        worker = ticket.worker
        assert worker is not None
        worker.send(Kind.CANCEL)
        try:
            async with asyncio.timeout(_CANCEL_GRACE_SECONDS):
                while (message := await worker.inbox.get()) and message[0] not in (Kind.LAST, Kind.ERROR):
                    pass
        except TimeoutError:
            worker.kill()
        self.queue.hold(ticket, Need())
        self.queue.release_worker(ticket)

    def _consider_a_spare(self) -> None:
        if self._may_add_spare:
            self._may_add_spare = False
            self._tasks.start(self._add_spare())

    async def _add_spare(self) -> None:
        """Videos may use every worker. The first time that makes a picture wait, one more starts, and stays."""
        await asyncio.sleep(_STARVING_SECONDS)
        if not self.queue.is_starving:
            self._may_add_spare = True
            return
        _log.info("Videos hold every worker, so one more is starting for pictures")
        await self._keep_slot_filled(await self._start_until_it_works())

    async def _start(self) -> WorkerProcess:
        worker = await WorkerProcess.start(self._settings)
        try:
            kind, payload = await worker.inbox.get() or (None, b"")
            if kind == Kind.ERROR:
                raise error_from_status(status_pb2.Status.FromString(payload))
            if kind != Kind.READY:
                raise FailedPrecondition("a worker ended while starting: see the log above", "WORKER_DID_NOT_START")
        except BaseException:
            await worker.close()
            raise
        self.abilities = pb.InfoResponse.FromString(payload)
        return worker

    async def _keep_slot_filled(self, worker: WorkerProcess) -> None:
        while True:
            try:
                self.queue.add_worker(worker)
                await worker.hung_up.wait()
            finally:
                status = await worker.close()
            _log.warning("Worker %d ended with status %d, and is being replaced", worker.pid, status)
            self.restarts += 1
            worker = await self._start_until_it_works()

    async def _start_until_it_works(self) -> WorkerProcess:
        while True:
            try:
                return await self._start()
            except Exception as error:
                _log.error("Cannot start a worker, and will try again: %s", error)
                await asyncio.sleep(_RETRY_START_SECONDS)
