"""The calls of PreprocessingService."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeAlias

import grpc

from patchwire.errors import FailedPrecondition, PatchwireError
from patchwire.preprocessing._limits import Limits
from patchwire.recipes import PRESETS
from patchwire.server import _uploads
from patchwire.server._link import Kind
from patchwire.server._outlets import Outlet, StreamOutlets
from patchwire.server._pool import Pool
from patchwire.server._segments import LentSegments
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire._errors import STATUS_DETAILS_KEY, error_to_status
from patchwire.wire._videos import packing_from_message, upload_bytes

_log = logging.getLogger(__name__)

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PreprocessingService"].full_name

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"
_Chunks = AsyncIterator[Any]


class Service:
    """Replies are bytes already. An upload's reply has the same wire form as its twin's."""

    def __init__(self, pool: Pool, reducers: Pool, segments: LentSegments, limits: Limits) -> None:
        """`reducers` is `pool` itself, unless video is reduced on a device."""
        self._pool, self._reducers, self._segments, self._limits = pool, reducers, segments, limits
        self._stream_outlets = StreamOutlets(max_spare=2 * pool.size)
        self._version = version("patchwire")

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Process": grpc.unary_stream_rpc_method_handler(self._process, pb.ProcessRequest.FromString),
            "ProcessUpload": grpc.stream_stream_rpc_method_handler(
                self._process_upload, pb.ProcessUploadRequest.FromString
            ),
            "Plan": grpc.unary_unary_rpc_method_handler(self._plan, pb.PlanRequest.FromString),
            "PlanUpload": grpc.stream_unary_rpc_method_handler(self._plan_upload, pb.PlanUploadRequest.FromString),
            "Sample": grpc.unary_stream_rpc_method_handler(self._sample, pb.SampleRequest.FromString),
            "SampleUpload": grpc.stream_stream_rpc_method_handler(
                self._sample_upload, pb.SampleUploadRequest.FromString
            ),
            "Reduce": grpc.stream_stream_rpc_method_handler(self._reduce, pb.ReduceRequest.FromString),
            "Info": grpc.unary_unary_rpc_method_handler(self._info, pb.InfoRequest.FromString),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _process(self, request: pb.ProcessRequest, context: _Context, chunks: _Chunks | None = None) -> None:
        async with (
            _reporting(context, request),
            _uploads.receive([request.media], chunks, self._limits) as uploads,
        ):
            await self._send_batches(Kind.PROCESS, request, uploads, context)

    async def _process_upload(self, messages: _Chunks, context: _Context) -> None:
        await self._process(await _first_request(messages, context), context, messages)

    async def _plan(self, request: pb.PlanRequest, context: _Context, chunks: _Chunks | None = None) -> bytes:
        async with (
            _reporting(context, request),
            _uploads.receive([request.media], chunks, self._limits) as uploads,
            self._pool.run(Kind.PLAN, request.SerializeToString(), fds=uploads) as job,
        ):
            payload, _ = await job.reply()
            return payload

    async def _plan_upload(self, messages: _Chunks, context: _Context) -> bytes:
        return await self._plan(await _first_request(messages, context), context, messages)

    async def _sample(self, request: pb.SampleRequest, context: _Context, chunks: _Chunks | None = None) -> None:
        media = (request.source, request.target, request.reference)
        async with _reporting(context, request), _uploads.receive(media, chunks, self._limits) as uploads:
            await self._send_batches(Kind.SAMPLE, request, uploads, context)

    async def _sample_upload(self, messages: _Chunks, context: _Context) -> None:
        await self._sample(await _first_request(messages, context), context, messages)

    async def _reduce(self, messages: _Chunks, context: _Context) -> None:
        request = await _first_request(messages, context)
        async with _reporting(context, request):
            packing = packing_from_message(request)
            self._limits.check_output("the video", packing.largest_batch_bytes)
            async with _uploads.spool([("the video", upload_bytes(packing))], messages, self._limits) as uploads:
                await self._send_batches(Kind.REDUCE, request, uploads, context)

    async def _info(self, request: pb.InfoRequest, context: _Context) -> bytes:
        info = pb.InfoResponse(
            version=self._version,
            instance_id=self._segments.instance_id,
            workers=self._pool.size,
            busy_workers=self._pool.busy,
            worker_restarts=sum(pool.restarts for pool in {self._pool, self._reducers}),
            shared_memory=self._segments.is_listening,
            presets=PRESETS,
            limits=asdict(self._limits),
        )
        info.MergeFrom(self._pool.abilities)
        info.device = self._reducers.abilities.device
        return info.SerializeToString()

    async def _send_batches(
        self,
        kind: Kind,
        request: pb.ProcessRequest | pb.SampleRequest | pb.Reduction,
        uploads: list[int],
        context: _Context,
    ) -> None:
        pool = self._reducers if kind == Kind.REDUCE else self._pool
        with self._outlet(request.shared_memory) as outlet:
            fds = [outlet.segment.fileno(), *uploads]
            async with pool.run(kind, request.SerializeToString(), outlet.id, fds) as job:
                is_last = False
                while not is_last:
                    payload, is_last = await job.reply()
                    if payload:
                        batch = pb.ProcessResponse.FromString(payload)
                        batch.trailer.timings["queue_seconds"], job.queue_seconds = job.queue_seconds, 0.0
                        await outlet.deliver(batch, context.write, is_last=is_last)
                        job.release_batch()

    def _outlet(self, offer: pb.SharedMemory) -> AbstractContextManager[Outlet]:
        shared = self._segments.find(offer.token)
        if shared is not None and not shared.is_in_use:
            return shared.use()
        if offer.required:
            raise FailedPrecondition(
                'this server does not hold that shared memory, or another call is using it: use transport="auto"',
                "SHARED_MEMORY_UNAVAILABLE",
            )
        return self._stream_outlets.use()


async def _first_request(messages: _Chunks, context: _Context) -> Any:
    async with _reporting(context, pb.InfoRequest()):
        return await _uploads.first_request(messages)


@asynccontextmanager
async def _reporting(context: _Context, request: Any) -> AsyncIterator[None]:
    """Gives the request an id, and ends a failed call with a status that never holds a traceback."""
    request.request_id = request.request_id[:128] or secrets.token_hex(8)
    try:
        yield
    except Exception as error:
        if context.done() or isinstance(error, grpc.aio.BaseError):
            # The client has gone. After any other ending gRPC would try to answer, and log its failure.
            raise asyncio.CancelledError from None
        if not isinstance(error, PatchwireError):
            _log.exception("Request %r failed", request.request_id)
            error = PatchwireError(f"the server failed ({type(error).__name__}): its log has the details")
        error.request_id = request.request_id
        status = error_to_status(error)
        details = ((STATUS_DETAILS_KEY, status.SerializeToString()),)
        await context.abort(grpc.StatusCode[error.code], status.message, details)
