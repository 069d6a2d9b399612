"""What every call goes through: the token, an id, the time limits, and a status, a log line and metrics at its end."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import grpc
from google.rpc import status_pb2

from patchwire.errors import DeadlineExceeded, PatchwireError, Unavailable
from patchwire.server import _logs, _security
from patchwire.server._metrics import Metrics
from patchwire.server._settings import Capacity, Security
from patchwire.wire._errors import STATUS_DETAILS_KEY, error_to_status

_log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"


class Call:
    def __init__(self, context: Context, messages: AsyncIterator[Any] | None, stall_seconds: int) -> None:
        self.request_id = ""
        self.is_upload = messages is not None
        self.is_cached = False
        self._context, self._messages, self._stall_seconds = context, messages, stall_seconds

    def identify(self, request: Any) -> None:
        self.request_id = request.request_id = request.request_id[:128] or secrets.token_hex(8)

    async def read(self) -> Any:
        """The upload's next message, or None at its end."""
        assert self._messages is not None
        return await self.on_the_client(anext(self._messages, None))

    async def write(self, message: bytes) -> None:
        await self.on_the_client(self._context.write(message))

    async def on_the_client(self, waiting: Awaitable[_Value]) -> _Value:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await waiting
        except TimeoutError:
            raise DeadlineExceeded(
                f"the client sent and read nothing for {self._stall_seconds} s: keep up, or raise the server's "
                "--stall-seconds",
                "CLIENT_STALLED",
            ) from None


Handler = Callable[[Any, Call], Awaitable[bytes | None]]


class Calls:
    def __init__(self, capacity: Capacity, security: Security, metrics: Metrics) -> None:
        self.is_draining = False
        self.in_flight = 0
        self._capacity, self._metrics = capacity, metrics
        metrics.in_flight.set_function(lambda: self.in_flight)
        self._tokens = [token.encode() for token in security.tokens]

    def of_one_message(self, method: str, handler: Handler) -> Callable[[Any, Context], Awaitable[Any]]:
        async def run(request: Any, context: Context) -> bytes | None:
            return await self._run(method, handler, request, context, None)

        return run

    def of_an_upload(self, method: str, handler: Handler) -> Callable[[Any, Context], Awaitable[Any]]:
        """The handler is given no request, and reads its own."""

        async def run(messages: AsyncIterator[Any], context: Context) -> bytes | None:
            return await self._run(method, handler, None, context, messages)

        return run

    async def _run(
        self, method: str, handler: Handler, request: Any, context: Context, messages: AsyncIterator[Any] | None
    ) -> bytes | None:
        call, start = Call(context, messages, self._capacity.stall_seconds), time.perf_counter()
        if request is not None:
            call.identify(request)
        code = reason = "CANCELLED"
        self.in_flight += 1
        try:
            reply = await self._within_limits(handler, request, call, context)
            code, reason = "OK", ""
            return reply
        except Exception as failure:
            if context.done() or isinstance(failure, grpc.aio.BaseError):
                # The client has gone. After any other ending gRPC would try to answer, and log its failure.
                raise asyncio.CancelledError from None
            # The error is not kept, since its traceback would tie the request's bytes to this frame.
            code, reason, status = _report(failure, call)
        finally:
            self.in_flight -= 1
            self._note(method, call, code, reason, time.perf_counter() - start)
        details = ((STATUS_DETAILS_KEY, status.SerializeToString()),)
        with suppress(DeadlineExceeded):  # A client that has stopped reading may not take its status either.
            await call.on_the_client(context.abort(grpc.StatusCode[code], status.message, details))
        raise asyncio.CancelledError

    async def _within_limits(self, handler: Handler, request: Any, call: Call, context: Context) -> bytes | None:
        if self._tokens:
            _security.require_token(self._tokens, context.invocation_metadata() or ())
        if self.is_draining:
            raise Unavailable("the server is shutting down: try another, or try again", "DRAINING")
        try:
            async with asyncio.timeout(seconds := self._capacity.max_request_seconds):
                return await handler(request, call)
        except TimeoutError:
            message = f"the call ran for {seconds} s: ask for less, or raise the server's --max-request-seconds"
            raise DeadlineExceeded(message, "REQUEST_TOO_LONG") from None

    def _note(self, method: str, call: Call, code: str, reason: str, seconds: float) -> None:
        self._metrics.note_call(method, code, reason, seconds)
        if _log.isEnabledFor(logging.INFO):
            # An error's message is left out, since it can name a file and quote its first bytes.
            facts = {"code": code, "reason": reason, "seconds": round(seconds, 6), "cached": call.is_cached}
            _log.info("Call ended", extra=_logs.fields(request_id=call.request_id, method=method, **facts))


def _report(failure: Exception, call: Call) -> tuple[str, str, status_pb2.Status]:
    call.request_id = call.request_id or secrets.token_hex(8)
    if not isinstance(failure, PatchwireError):
        _log.error("A call failed", exc_info=failure, extra=_logs.fields(request_id=call.request_id))
        failure = PatchwireError(f"the server failed ({type(failure).__name__}): its log has the details")
    failure.request_id = call.request_id
    return failure.code, failure.reason, error_to_status(failure)
