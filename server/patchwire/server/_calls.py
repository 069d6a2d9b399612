"""What every call goes through: credentials, an id, the time limits, and a status, a log line and metrics."""

import asyncio
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.rpc import status_pb2

from patchwire.errors import DeadlineExceeded, PatchwireError, Unavailable
from patchwire.server import logs
from patchwire.server._metrics import Metrics
from patchwire.server.settings import Capacity
from patchwire.wire.messages import error_to_status

_log = logging.getLogger(__name__)

_Value = TypeVar("_Value")


class Call(ABC):
    """The client's side of a call, whichever way it came."""

    is_upload = False
    is_direct = False

    def __init__(self, stall_seconds: int) -> None:
        self.request_id = ""
        self.is_cached = False
        self._stall_seconds = stall_seconds

    def identify(self, request: Any) -> None:
        self.request_id = request.request_id = request.request_id[:128] or secrets.token_hex(8)

    @abstractmethod
    def require_credentials(self) -> None: ...

    @abstractmethod
    async def write(self, message: bytes) -> None: ...

    async def read(self) -> Any:
        """An upload's next message, or None at its end."""
        return None

    def has_left(self, failure: Exception) -> bool:
        """Whether `failure` only says that the client has gone."""
        return False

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
    def __init__(self, capacity: Capacity, metrics: Metrics) -> None:
        self.is_draining = False
        self.in_flight = 0
        self.capacity, self._metrics = capacity, metrics
        metrics.in_flight.set_function(lambda: self.in_flight)

    async def run(self, method: str, handler: Handler, request: Any, call: Call) -> bytes | status_pb2.Status | None:
        """What the handler returns, or the status that it failed with. An upload's handler reads its own request."""
        start = time.perf_counter()
        if request is not None:
            call.identify(request)
        code = reason = "CANCELLED"
        self.in_flight += 1
        try:
            reply = await self._within_limits(handler, request, call)
            code, reason = "OK", ""
            return reply
        except Exception as failure:
            if call.has_left(failure):
                # After any other ending gRPC would try to answer, and log its failure.
                raise asyncio.CancelledError from None
            # The error is not kept, since its traceback would tie the request's bytes to this frame.
            code, reason, status = _report(failure, call)
            return status
        finally:
            self.in_flight -= 1
            self._note(method, call, code, reason, time.perf_counter() - start)

    async def _within_limits(self, handler: Handler, request: Any, call: Call) -> bytes | None:
        call.require_credentials()
        if self.is_draining:
            raise Unavailable("the server is shutting down: try another, or try again", "DRAINING")
        try:
            async with asyncio.timeout(seconds := self.capacity.max_request_seconds):
                return await handler(request, call)
        except TimeoutError:
            message = f"the call ran for {seconds} s: ask for less, or raise the server's --max-request-seconds"
            raise DeadlineExceeded(message, "REQUEST_TOO_LONG") from None

    def _note(self, method: str, call: Call, code: str, reason: str, seconds: float) -> None:
        self._metrics.note_call(method, code, reason, seconds)
        if _log.isEnabledFor(logging.INFO):
            # An error's message is left out, since it can name a file and quote its first bytes.
            facts = {"code": code, "reason": reason, "seconds": round(seconds, 6), "cached": call.is_cached}
            _log.info("Call ended", extra=logs.fields(request_id=call.request_id, method=method, **facts))


def _report(failure: Exception, call: Call) -> tuple[str, str, status_pb2.Status]:
    call.request_id = call.request_id or secrets.token_hex(8)
    if not isinstance(failure, PatchwireError):
        _log.error("A call failed", exc_info=failure, extra=logs.fields(request_id=call.request_id))
        failure = PatchwireError(f"the server failed ({type(failure).__name__}): its log has the details")
    failure.request_id = call.request_id
    return failure.code, failure.reason, error_to_status(failure)
