"""The calls of PreprocessingService."""

import asyncio
import hashlib
import os
from dataclasses import asdict
from importlib.metadata import version

from patchwire.errors import InvalidArgument
from patchwire.preprocessing.job import Limits
from patchwire.recipes import PRESETS
from patchwire.server import _cache
from patchwire.server._assignment import Assignment, Order
from patchwire.server._calls import Call
from patchwire.server._metrics import Metrics
from patchwire.server._pool import Pool
from patchwire.server._replies import Replies
from patchwire.server._segments import LentSegments
from patchwire.server._uploads import Uploads
from patchwire.server.worker.link import Kind
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import packing_from_message, upload_bytes
from patchwire.wire.transport import MAX_MEDIA_BYTES

_MAX_HASHED_IN_LOOP_BYTES = 1 << 20


class Service:
    def __init__(
        self, pool: Pool, reducers: Pool, segments: LentSegments, limits: Limits, cache: _cache.Cache, metrics: Metrics
    ) -> None:
        """`reducers` is `pool` itself, unless video is reduced on a device."""
        self._pool, self._reducers, self._segments, self._limits, self._cache = pool, reducers, segments, limits, cache
        self._uploads, self._replies = Uploads(pool, limits), Replies(pool, segments, cache, metrics)
        self._version = version("patchwire")

    async def process(self, request: pb.ProcessRequest, call: Call) -> None:
        sizes = self._uploads.sizes([request.media], call)
        digest = hashlib.sha256() if self._cache.takes(request) else None
        async with self._uploads.receive(sizes, call, digest) as uploads:
            if digest is None:
                await self._replies.send(self._pool, Kind.PROCESS, request, uploads, call)
                return
            if len(data := request.media.data) > _MAX_HASHED_IN_LOOP_BYTES:
                await asyncio.to_thread(digest.update, data)
            else:
                digest.update(data)
            del data
            await self._replies.send_cached(_cache.key_of(request, digest.digest()), request, uploads, call)

    async def process_directly(self, request: pb.ProcessRequest, call: Call) -> None:
        if request.batch_frames or (size := request.media.segment_bytes) > MAX_MEDIA_BYTES:
            message = f"a direct call takes no batch_frames, and at most {MAX_MEDIA_BYTES:,} bytes: call over gRPC"
            raise InvalidArgument(message, "INVALID_REQUEST")
        if size and self._cache.takes(request) and (shared := self._segments.find(request.shared_memory.token)):
            # A copy, since the client could change its segment between the hash and the decode.
            request.media.data = os.pread(shared.segment.fileno(), size, 0)
        await self.process(request, call)

    async def plan(self, request: pb.PlanRequest, call: Call) -> bytes:
        async with self._uploads.receive(self._uploads.sizes([request.media], call), call) as uploads:
            with Assignment(self._pool, Order(Kind.PLAN, request.SerializeToString(), uploads)) as job:
                payload, _ = await job.reply()
                return payload

    async def sample(self, request: pb.SampleRequest, call: Call) -> None:
        sizes = self._uploads.sizes((request.source, request.target, request.reference), call)
        async with self._uploads.receive(sizes, call) as uploads:
            await self._replies.send(self._pool, Kind.SAMPLE, request, uploads, call)

    async def reduce(self, request: pb.Reduction, call: Call) -> None:
        packing = packing_from_message(request)
        self._limits.check_output("the video", packing.largest_batch_bytes)
        self._limits.check_input("the video", size := upload_bytes(packing))
        async with self._uploads.receive([size], call) as uploads:
            await self._replies.send(self._reducers, Kind.REDUCE, request, uploads, call)

    async def info(self, request: pb.InfoRequest, call: Call) -> bytes:
        info = pb.InfoResponse(
            version=self._version,
            instance_id=self._segments.instance_id,
            workers=self._pool.size,
            busy_workers=self._pool.queue.busy,
            worker_restarts=sum(pool.restarts for pool in {self._pool, self._reducers}),
            shared_memory=self._segments.is_listening,
            tcp_addresses=self._segments.tcp_addresses,
            presets=PRESETS,
            limits=asdict(self._limits) | asdict(self._pool.capacity),
        )
        info.MergeFrom(self._pool.abilities)
        info.device = self._reducers.abilities.device
        return info.SerializeToString()
