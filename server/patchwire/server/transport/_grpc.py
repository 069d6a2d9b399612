"""Calls that come over gRPC, with their media in the request or in chunks after it."""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeAlias

import grpc
from google.rpc import code_pb2

from patchwire.errors import DeadlineExceeded, InvalidArgument, ResourceExhausted
from patchwire.server.security import require_token
from patchwire.server.transport._call import Call, Digest, Handler, Outcome, wait_for_client
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import STATUS_DETAILS_KEY

_SERVICE = pb.DESCRIPTOR.services_by_name["PreprocessingService"]
SERVICE_NAME: str = _SERVICE.full_name

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"


def grpc_routes(handle: Handler, tokens: Sequence[str], stall_seconds: int) -> grpc.GenericRpcHandler:
    """Every method of the protocol. Replies are bytes already, and an upload's has the same wire form as its twin's."""
    accepted = [token.encode() for token in tokens]

    def route(method: Any) -> Any:
        name, call_class = method.name, _UploadCall if method.client_streaming else _GrpcCall

        async def answer(sent: Any, context: _Context) -> bytes | None:
            call = call_class(sent, context, accepted, stall_seconds)
            return await call.end(await handle(name, call))

        sides = ("stream" if each else "unary" for each in (method.client_streaming, method.server_streaming))
        make_handler = getattr(grpc, "{}_{}_rpc_method_handler".format(*sides))
        return make_handler(answer, getattr(pb, method.input_type.name).FromString)

    return grpc.method_handlers_generic_handler(SERVICE_NAME, {each.name: route(each) for each in _SERVICE.methods})


class _GrpcCall(Call):
    def __init__(self, request: Any, context: _Context, tokens: Sequence[bytes], stall_seconds: int) -> None:
        self.request, self._context, self._tokens, self._stall_seconds = request, context, tokens, stall_seconds

    def require_credentials(self) -> None:
        if self._tokens:
            require_token(self._tokens, self._context.invocation_metadata() or ())

    async def write(self, message: bytes) -> None:
        await wait_for_client(self._context.write(message), self._stall_seconds)

    def has_left(self, failure: Exception) -> bool:
        return self._context.done() or isinstance(failure, grpc.aio.BaseError)

    async def end(self, outcome: Outcome) -> bytes | None:
        if isinstance(outcome, bytes | None):
            return outcome
        code = grpc.StatusCode[code_pb2.Code.Name(outcome.code)]
        details = ((STATUS_DETAILS_KEY, outcome.SerializeToString()),)
        with suppress(DeadlineExceeded):  # A client that has stopped reading may not take its status either.
            await wait_for_client(self._context.abort(code, outcome.message, details), self._stall_seconds)
        raise asyncio.CancelledError


class _UploadCall(_GrpcCall):
    """Its media is spooled to files that have no name, and so are never left behind."""

    media_field = "upload_bytes"

    def __init__(self, messages: Any, context: _Context, tokens: Sequence[bytes], stall_seconds: int) -> None:
        super().__init__(None, context, tokens, stall_seconds)
        self._messages = messages

    async def receive_request(self) -> None:
        message = await self._read()
        if message is None or not message.HasField("request"):
            raise _invalid("an upload must start with its request, and then send the chunks")
        self.request = message.request

    async def receive_uploads(self, sizes: Sequence[int], digest: Digest | None, held: ExitStack) -> list[int]:
        fds = [await self._spool(size, digest, held) for size in sizes]
        while (extra := await self._read()) is not None:
            if extra.chunk or extra.HasField("request"):
                raise _invalid("the upload goes on past the length that its request gives: correct one of them")
        return fds

    async def _spool(self, size: int, digest: Digest | None, held: ExitStack) -> int:
        try:
            file, received = held.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
            while received < size:
                if (message := await self._read()) is None:
                    raise _invalid(f"the upload ended after {received:,} of {size:,} bytes: send the whole media")
                received += len(chunk := message.chunk)
                if received > size or message.HasField("request"):
                    raise _invalid(f"the upload must go on with chunks of {size:,} bytes in all, as its request says")
                # A busy disk must not hold up the event loop.
                await asyncio.to_thread(_append, file, chunk, digest)
        except OSError as error:
            text = f"the server cannot spool the upload ({error.strerror}): try again, or free its TMPDIR"
            raise ResourceExhausted(text, "SPOOL_FAILED") from None
        return file.fileno()

    async def _read(self) -> Any:
        return await wait_for_client(anext(self._messages, None), self._stall_seconds)


def _append(file: IO[bytes], chunk: bytes, digest: Digest | None) -> None:
    file.write(chunk)
    file.flush()
    if digest is not None:
        digest.update(chunk)


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument(message, "INVALID_UPLOAD")
