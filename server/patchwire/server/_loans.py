"""What a client says over a lent segment's socket: receipts, and direct calls. See patchwire.wire.transport."""

import asyncio
import socket
from contextlib import suppress
from typing import cast

from google.protobuf.message import DecodeError

from patchwire.errors import Unauthenticated
from patchwire.server._calls import Call, Calls, Handler
from patchwire.server._outlets import SharedOutlet
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.transport import HEADER, MAX_REQUEST_BYTES, Frame, pack


class Loan(asyncio.Protocol):
    """It hangs up on anything but receipts and one call at a time. The client's hanging up cancels its call."""

    def __init__(
        self, connection: socket.socket, outlet: SharedOutlet, token: bytes, calls: Calls, process: Handler
    ) -> None:
        self.ended = asyncio.Event()
        self._connection, self._outlet, self._token = connection, outlet, token
        self._calls, self._process = calls, process
        self._unread = b""
        self._call: asyncio.Task[None] | None = None
        self._is_ending = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._token)

    def data_received(self, data: bytes) -> None:
        data = self._unread + data
        self._unread = frame = data.lstrip(bytes([Frame.RECEIPT]))
        if len(frame) < len(data):
            self._outlet.note_batches_read(len(data) - len(frame))
        if len(frame) < HEADER.size:
            return
        kind, length = HEADER.unpack_from(frame)
        is_busy = self._call is not None or self._transport.get_write_buffer_size()
        if is_busy or kind != Frame.REQUEST or length > MAX_REQUEST_BYTES or len(frame) > HEADER.size + length:
            self._transport.abort()
        elif len(frame) == HEADER.size + length:
            self._unread, self._call = b"", asyncio.create_task(self._answer(frame[HEADER.size :]))

    def connection_lost(self, _: Exception | None) -> None:
        if self._call is not None:
            self._call.cancel()
        self.ended.set()

    def hang_up(self) -> None:
        """The client must know before its call ends, or it could offer the token once more."""
        self._is_ending = True
        if self._call is None:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    async def _answer(self, message: bytes) -> None:
        try:
            request = pb.ProcessRequest.FromString(message)
        except DecodeError:
            self._transport.abort()
            return
        request.shared_memory.token, request.shared_memory.required = self._token, True
        call = _DirectCall(self._outlet, self._calls.capacity.stall_seconds)
        status = await self._calls.run("Process", self._process, request, call)
        self._call = None
        if self._transport.is_closing():
            return
        if isinstance(status, bytes | None):
            answer = pack(Frame.RESPONSE, call.response)
        else:
            answer = pack(Frame.STATUS, status.SerializeToString())
        self._transport.write(answer + b"\0" * self._is_ending)
        if self._is_ending:
            self._transport.close()


class _DirectCall(Call):
    is_direct = True

    def __init__(self, outlet: SharedOutlet, stall_seconds: int) -> None:
        super().__init__(stall_seconds)
        self.response = b""
        self._outlet = outlet

    def require_credentials(self) -> None:
        if not self._outlet.was_used:
            raise Unauthenticated("a segment takes direct calls only after a gRPC call has used it: make one first")

    async def write(self, message: bytes) -> None:
        self.response = message
