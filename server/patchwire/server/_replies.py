"""Gets a call's tensors from a worker or from the cache, and to the client."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import numpy as np

from patchwire.errors import FailedPrecondition
from patchwire.server._assignment import Assignment, Order
from patchwire.server._cache import Cache, Entry
from patchwire.server._calls import Call
from patchwire.server._metrics import Metrics
from patchwire.server._outlets import Outlet, SharedOutlet, StreamOutlets, send_chunks
from patchwire.server._pool import Pool
from patchwire.server._segments import LentSegments
from patchwire.server.worker.link import Kind
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import sent_tensors

Request = pb.ProcessRequest | pb.SampleRequest | pb.Reduction


class Replies:
    def __init__(self, pool: Pool, segments: LentSegments, cache: Cache, metrics: Metrics) -> None:
        self._pool, self._segments, self._cache, self._metrics = pool, segments, cache, metrics
        self._stream_outlets = StreamOutlets(2 * pool.size, pool.memory.budget // 8)
        self._followers = 0

    async def send(self, pool: Pool, kind: Kind, request: Request, uploads: list[int], call: Call) -> None:
        with ExitStack() as held:
            outlet: Outlet = held.enter_context(self._shared(request)) or held.enter_context(self._stream_outlets.use())
            job, is_last = held.enter_context(_assign(pool, kind, request, uploads, outlet)), False
            while not is_last:
                batch, is_last = await self._next_batch(job, outlet.transport)
                if batch is not None:
                    await outlet.deliver(batch, call, is_last=is_last)
                    job.release_batch()

    async def send_cached(self, key: bytes, request: pb.ProcessRequest, uploads: list[int], call: Call) -> None:
        with ExitStack() as held:
            shared = held.enter_context(self._shared(request))
            transport = "shared_memory" if shared else "stream"
            if (entry := await self._find(key)) is not None:
                batch = pb.ProcessResponse(header=pb.Header.FromString(entry.header), trailer=pb.Trailer(cached=True))
                batch.header.request_id, call.is_cached, tensors = call.request_id, True, entry.tensors
                self._metrics.note_batch({}, sum(map(len, tensors)), transport)
            else:
                async with self._cache.computing(key) as flight:
                    # Never in the client's segment, where it could change what others are then given.
                    outlet = held.enter_context(self._stream_outlets.use())
                    job = held.enter_context(_assign(self._pool, Kind.PROCESS, request, uploads, outlet))
                    found, _ = await self._next_batch(job, transport)
                    assert found is not None
                    batch, tensors = found, outlet.take_tensors(found)
                    if self._cache.wants(flight, sum(map(len, tensors))):
                        flight.entry = await asyncio.to_thread(_copied, batch.header, tensors)
            if shared is None:
                await send_chunks(batch, tensors, call)
            else:
                await shared.deliver_copy(batch, tensors, call)

    async def _find(self, key: bytes) -> Entry | None:
        """Calls that wait for an equal one are not in the queue, and so have a bound like its own."""
        if self._followers > self._pool.capacity.max_queue + self._pool.size and not self._cache.is_known(key):
            raise self._pool.queue.refusal(f"--max-queue is {self._pool.capacity.max_queue}", is_long=False)
        self._followers += 1
        try:
            return await self._cache.find(key)
        finally:
            self._followers -= 1

    async def _next_batch(self, job: Assignment, transport: str) -> tuple[pb.ProcessResponse | None, bool]:
        payload, is_last = await job.reply()
        if not payload:
            return None, is_last
        batch = pb.ProcessResponse.FromString(payload)
        batch.trailer.timings["queue_seconds"], job.queue_seconds = job.queue_seconds, 0.0
        size_bytes = sum(tensor.stored_bytes for tensor in sent_tensors(batch.header))
        self._metrics.note_batch(batch.trailer.timings, size_bytes, transport)
        if is_last:
            job.keep_only(size_bytes)
        return batch, is_last

    def _shared(self, request: Request) -> AbstractContextManager[SharedOutlet | None]:
        shared = self._segments.find(request.shared_memory.token)
        if shared is not None and not shared.is_in_use:
            return shared.use()
        if request.shared_memory.required:
            raise FailedPrecondition(
                'this server does not hold that shared memory, or another call is using it: use transport="auto"',
                "SHARED_MEMORY_UNAVAILABLE",
            )
        return nullcontext()


def _assign(pool: Pool, kind: Kind, request: Request, uploads: list[int], outlet: Outlet) -> Assignment:
    return Assignment(pool, Order(kind, request.SerializeToString(), uploads, outlet.id, outlet.segment.fileno()))


def _copied(header: pb.Header, tensors: Sequence[memoryview]) -> Entry:
    # NumPy copies without the GIL.
    copies = [np.frombuffer(data, np.uint8).copy().data for data in tensors]
    pixels = header.pixels if header.HasField("pixels") else None
    return Entry(pb.Header(plan=header.plan, pixels=pixels).SerializeToString(), copies)
