"""Worker processes that take one job at a time. One that dies fails its own job, and is replaced."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

from google.rpc import status_pb2

from patchwire.errors import FailedPrecondition, Unavailable
from patchwire.preprocessing._limits import Limits
from patchwire.server._link import Kind
from patchwire.server._worker_process import WorkerProcess
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire import error_from_status

_log = logging.getLogger(__name__)

_CANCEL_GRACE_SECONDS = 0.5
"""A worker inside a long library call cannot hear a cancel. After this it is killed."""
_RETRY_START_SECONDS = 1.0


class Pool:
    def __init__(self, size: int, limits: Limits, device: str = "cpu") -> None:
        self.size, self._limits, self._device = size, limits, device
        self.busy = 0
        self.restarts = 0
        self.abilities = pb.InfoResponse()
        """What the workers found at their start."""
        # Last in, first out: the worker that has just finished has warm buffers.
        self._idle: asyncio.LifoQueue[WorkerProcess] = asyncio.LifoQueue()
        self._line = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        started = await asyncio.gather(*(self._start() for _ in range(self.size)), return_exceptions=True)
        workers = [worker for worker in started if isinstance(worker, WorkerProcess)]
        if failures := [failure for failure in started if isinstance(failure, BaseException)]:
            await asyncio.gather(*(worker.close() for worker in workers))
            raise failures[0]
        self._tasks.update(asyncio.create_task(self._keep_slot_filled(worker)) for worker in workers)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @asynccontextmanager
    async def run(
        self, kind: Kind, request: bytes, segment_id: int = 0, fds: Sequence[int] = ()
    ) -> AsyncIterator["Assignment"]:
        """Leaving before the job's last reply cancels the job."""
        assignment = Assignment(self, (kind, request, segment_id, fds))
        try:
            yield assignment
        finally:
            if assignment.worker is not None:
                task = asyncio.create_task(self._cancel(assignment.worker))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def acquire(self) -> WorkerProcess:
        async with self._line:  # First come, first served.
            while (worker := await self._idle.get()).is_gone:
                pass
        self.busy += 1
        return worker

    def release(self, worker: WorkerProcess) -> None:
        self.busy -= 1
        if not worker.is_gone:
            self._idle.put_nowait(worker)

    async def _cancel(self, worker: WorkerProcess) -> None:
        worker.send(Kind.CANCEL)
        try:
            async with asyncio.timeout(_CANCEL_GRACE_SECONDS):
                while (message := await worker.inbox.get()) and message[0] == Kind.BATCH:
                    pass
        except TimeoutError:
            worker.is_gone = True
            worker.kill()
        self.release(worker)

    async def _start(self) -> WorkerProcess:
        worker = await WorkerProcess.start(self._limits, self._device)
        try:
            kind, payload = await worker.receive() or (None, b"")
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
            self._idle.put_nowait(worker)
            try:
                while message := await worker.receive():
                    worker.inbox.put_nowait(message)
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


class Assignment:
    """One job's hold on a worker, which goes back to the pool with the job's last reply."""

    def __init__(self, pool: Pool, job: tuple[Kind, bytes, int, Sequence[int]]) -> None:
        self._pool = pool
        self._unanswered_job: tuple[Kind, bytes, int, Sequence[int]] | None = job
        self.worker: WorkerProcess | None = None
        self.queue_seconds = 0.0

    async def reply(self) -> tuple[bytes, bool]:
        """The next payload, and whether it is the last."""
        while True:
            if self.worker is None:
                await self._hand_over()
            assert self.worker is not None
            worker, message = self.worker, await self.worker.inbox.get()
            if message is None or message[0] != Kind.BATCH:
                self.worker = None
                self._pool.release(worker)
            if message is not None:
                break
            # A worker that was dead before it read the job has cost it nothing: take another.
            if self._unanswered_job is None or not worker.left_input_unread:
                raise Unavailable(
                    "the worker died during this request and is being replaced: try again. "
                    "If this media does it every time, it crashes a decoder or needs more memory than there is",
                    "WORKER_DIED",
                )
        self._unanswered_job = None
        kind, payload = message
        if kind == Kind.ERROR:
            raise error_from_status(status_pb2.Status.FromString(payload))
        return payload, kind == Kind.LAST

    def release_batch(self) -> None:
        if self.worker is not None:
            self.worker.send(Kind.RELEASE)

    async def _hand_over(self) -> None:
        assert self._unanswered_job is not None
        start = time.perf_counter()
        self.worker = await self._pool.acquire()
        self.queue_seconds += time.perf_counter() - start
        self.worker.send(*self._unanswered_job)
