"""One segment that a server holds, and the socket that it holds it by."""

import select
import socket
import threading
from contextlib import suppress

from google.rpc import status_pb2

from patchwire.client._call import Call
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire import error_from_status
from patchwire.wire.transport import HEADER, TOKEN_BYTES, Frame, Segment, greeting, pack

_READ_BYTES = 1 << 14
_MAX_POLL_MS = 1 << 30


class Loan:
    def __init__(self, socket_name: str, instance_id: str, timeout: float, is_own_address: bool) -> None:
        """`is_own_address` says that the client called this very server, and no proxy."""
        self.takes_direct_calls = False
        self._is_own_address, self._was_let_go = is_own_address, False
        self._socket, self._poll, self._closing = socket.socket(socket.AF_UNIX), select.poll(), threading.Lock()
        self._poll.register(self._socket, select.POLLIN)
        self.segment = Segment.create()
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(socket_name)
            # Nothing is sent before the other end has shown that it is the server which was called.
            expected = greeting(instance_id)
            if self._socket.recv(len(expected)) != expected:
                raise OSError("another server is there")
            socket.send_fds(self._socket, [b"\0"], [self.segment.fileno()])
            self.token = self._socket.recv(TOKEN_BYTES)
            if len(self.token) != TOKEN_BYTES:
                raise OSError("the server declined the segment")
            self._socket.settimeout(None)
        except BaseException:
            self.close()
            raise

    def is_held(self) -> bool:
        # Between calls the server says nothing, so anything to read is its hanging up.
        return not self._was_let_go and not self._poll.poll(0)

    def note_batch_read(self, is_batched: bool) -> None:
        self.takes_direct_calls = self._is_own_address
        if is_batched:
            with suppress(OSError):  # If the server has gone, the call says so.
                self._socket.send(bytes([Frame.RECEIPT]), socket.MSG_NOSIGNAL)

    def call_directly(self, request: bytes, call: Call) -> pb.ProcessResponse | None:
        """None if the server hangs up."""
        call.check()
        try:
            self._socket.sendall(pack(Frame.REQUEST, request), socket.MSG_NOSIGNAL)
            frame = self._receive(bytearray(), HEADER.size, call)
            kind, length = HEADER.unpack_from(frame)
            self._receive(frame, end := HEADER.size + length, call)
        except ConnectionError:
            call.check()
            return None
        message, self._was_let_go = bytes(frame[HEADER.size : end]), len(frame) > end
        if kind == Frame.STATUS:
            raise error_from_status(status_pb2.Status.FromString(message))
        return pb.ProcessResponse.FromString(message)

    def cancel(self) -> None:
        """Any thread may call this."""
        with self._closing, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()
        self.segment.close()

    def _receive(self, frame: bytearray, length: int, call: Call) -> bytearray:
        while len(frame) < length:
            while (left := call.seconds_left) is not None and not self._poll.poll(min(left * 1000, _MAX_POLL_MS)):
                call.check()
            if not (more := self._socket.recv(max(_READ_BYTES, length - len(frame)))):
                raise ConnectionResetError
            frame += more
        return frame
