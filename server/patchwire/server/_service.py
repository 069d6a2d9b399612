"""The calls of PreprocessingService."""

import asyncio
import hashlib
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import grpc

from patchwire.preprocessing._limits import Limits
from patchwire.recipes import PRESETS
from patchwire.server import _cache
from patchwire.server._assignment import Assignment, Order
from patchwire.server._calls import Call, Calls, Handler
from patchwire.server._link import Kind
from patchwire.server._metrics import Metrics
from patchwire.server._pool import Pool
from patchwire.server._replies import Replies
from patchwire.server._segments import LentSegments
from patchwire.server._uploads import Uploads, first_request
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire._videos import packing_from_message, upload_bytes

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PreprocessingService"].full_name

_MAX_HASHED_IN_LOOP_BYTES = 1 << 20


class Service:
    """Replies are bytes already. An upload's reply has the same wire form as its twin's."""

    def __init__(
        self, pool: Pool, reducers: Pool, segments: LentSegments, limits: Limits, cache: _cache.Cache, metrics: Metrics
    ) -> None:
        """`reducers` is `pool` itself, unless video is reduced on a device."""
        self._pool, self._reducers, self._segments, self._limits, self._cache = pool, reducers, segments, limits, cache
        self._uploads, self._replies = Uploads(pool, limits), Replies(pool, segments, cache, metrics)
        self._version = version("patchwire")

    def handler(self, calls: Calls) -> grpc.GenericRpcHandler:
        def inline(name: str, kind: Any, handler: Handler) -> tuple[str, Any]:
            return name, kind(calls.of_one_message(name, handler), getattr(pb, f"{name}Request").FromString)

        def upload(name: str, kind: Any, handler: Handler) -> tuple[str, Any]:
            async def with_request(_: None, call: Call) -> bytes | None:
                return await handler(await first_request(call), call)

            return name, kind(calls.of_an_upload(name, with_request), getattr(pb, f"{name}Request").FromString)

        methods = (
            inline("Process", grpc.unary_stream_rpc_method_handler, self._process),
            upload("ProcessUpload", grpc.stream_stream_rpc_method_handler, self._process),
            inline("Plan", grpc.unary_unary_rpc_method_handler, self._plan),
            upload("PlanUpload", grpc.stream_unary_rpc_method_handler, self._plan),
            inline("Sample", grpc.unary_stream_rpc_method_handler, self._sample),
            upload("SampleUpload", grpc.stream_stream_rpc_method_handler, self._sample),
            upload("Reduce", grpc.stream_stream_rpc_method_handler, self._reduce),
            inline("Info", grpc.unary_unary_rpc_method_handler, self._info),
        )
        return grpc.method_handlers_generic_handler(SERVICE_NAME, dict(methods))

    async def _process(self, request: pb.ProcessRequest, call: Call) -> None:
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

    async def _plan(self, request: pb.PlanRequest, call: Call) -> bytes:
        async with self._uploads.receive(self._uploads.sizes([request.media], call), call) as uploads:
            with Assignment(self._pool, Order(Kind.PLAN, request.SerializeToString(), uploads)) as job:
                payload, _ = await job.reply()
                return payload

    async def _sample(self, request: pb.SampleRequest, call: Call) -> None:
        sizes = self._uploads.sizes((request.source, request.target, request.reference), call)
        async with self._uploads.receive(sizes, call) as uploads:
            await self._replies.send(self._pool, Kind.SAMPLE, request, uploads, call)

    async def _reduce(self, request: pb.Reduction, call: Call) -> None:
        packing = packing_from_message(request)
        self._limits.check_output("the video", packing.largest_batch_bytes)
        self._limits.check_input("the video", size := upload_bytes(packing))
        async with self._uploads.receive([size], call) as uploads:
            await self._replies.send(self._reducers, Kind.REDUCE, request, uploads, call)

    async def _info(self, request: pb.InfoRequest, call: Call) -> bytes:
        info = pb.InfoResponse(
            version=self._version,
            instance_id=self._segments.instance_id,
            workers=self._pool.size,
            busy_workers=self._pool.queue.busy,
            worker_restarts=sum(pool.restarts for pool in {self._pool, self._reducers}),
            shared_memory=self._segments.is_listening,
            presets=PRESETS,
            limits=asdict(self._limits) | asdict(self._pool.capacity),
        )
        info.MergeFrom(self._pool.abilities)
        info.device = self._reducers.abilities.device
        return info.SerializeToString()
