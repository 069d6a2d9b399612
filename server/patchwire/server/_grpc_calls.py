"""Calls that come over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import grpc
from google.rpc import code_pb2, status_pb2

from patchwire.errors import DeadlineExceeded
from patchwire.server import security
from patchwire.server._calls import Call, Calls, Handler
from patchwire.server._service import Service
from patchwire.server._uploads import first_request
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import STATUS_DETAILS_KEY

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PreprocessingService"].full_name

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"


def routes(service: Service, calls: Calls, tokens: Sequence[str]) -> grpc.GenericRpcHandler:
    """Replies are bytes already. An upload's reply has the same wire form as its twin's."""
    accepted = [token.encode() for token in tokens]

    def route(name: str, kind: Any, handler: Handler, is_upload: bool = False) -> tuple[str, Any]:
        async def after_its_request(_: None, call: Call) -> bytes | None:
            return await handler(await first_request(call), call)

        async def answer(sent: Any, context: _Context) -> bytes | None:
            call = _GrpcCall(context, sent if is_upload else None, accepted, calls.capacity.stall_seconds)
            run, request = (after_its_request, None) if is_upload else (handler, sent)
            return await call.end(await calls.run(name, run, request, call))

        return name, kind(answer, getattr(pb, f"{name}Request").FromString)

    methods = (
        route("Process", grpc.unary_stream_rpc_method_handler, service.process),
        route("ProcessUpload", grpc.stream_stream_rpc_method_handler, service.process, is_upload=True),
        route("Plan", grpc.unary_unary_rpc_method_handler, service.plan),
        route("PlanUpload", grpc.stream_unary_rpc_method_handler, service.plan, is_upload=True),
        route("Sample", grpc.unary_stream_rpc_method_handler, service.sample),
        route("SampleUpload", grpc.stream_stream_rpc_method_handler, service.sample, is_upload=True),
        route("Reduce", grpc.stream_stream_rpc_method_handler, service.reduce, is_upload=True),
        route("Info", grpc.unary_unary_rpc_method_handler, service.info),
    )
    return grpc.method_handlers_generic_handler(SERVICE_NAME, dict(methods))


class _GrpcCall(Call):
    def __init__(
        self, context: _Context, messages: AsyncIterator[Any] | None, tokens: Sequence[bytes], stall_seconds: int
    ) -> None:
        super().__init__(stall_seconds)
        self.is_upload = messages is not None
        self._context, self._messages, self._tokens = context, messages, tokens

    def require_credentials(self) -> None:
        if self._tokens:
            security.require_token(self._tokens, self._context.invocation_metadata() or ())

    async def read(self) -> Any:
        assert self._messages is not None
        return await self.on_the_client(anext(self._messages, None))

    async def write(self, message: bytes) -> None:
        await self.on_the_client(self._context.write(message))

    def has_left(self, failure: Exception) -> bool:
        return self._context.done() or isinstance(failure, grpc.aio.BaseError)

    async def end(self, outcome: bytes | status_pb2.Status | None) -> bytes | None:
        if isinstance(outcome, bytes | None):
            return outcome
        code = grpc.StatusCode[code_pb2.Code.Name(outcome.code)]
        details = ((STATUS_DETAILS_KEY, outcome.SerializeToString()),)
        with suppress(DeadlineExceeded):  # A client that has stopped reading may not take its status either.
            await self.on_the_client(self._context.abort(code, outcome.message, details))
        raise asyncio.CancelledError
