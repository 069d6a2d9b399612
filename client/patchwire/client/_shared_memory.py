"""Lends segments to a server on this host. patchwire.wire._segment has the terms."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from patchwire.client._call import Call
from patchwire.errors import FailedPrecondition
from patchwire.results import ServerInfo
from patchwire.wire._segment import (
    CAN_BE_SHARED,
    MAX_KEPT_BYTES,
    TOKEN_BYTES,
    Segment,
    abstract_socket,
    greeting,
    socket_beside,
)

_HANDSHAKE_SECONDS = 2.0
_ASK_AGAIN_SECONDS = 30.0
_MAX_SPARE = 32


class Loan:
    """A segment that the server holds for as long as this connection is open."""

    def __init__(self, socket_name: str, instance_id: str, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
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
        except BaseException:
            self.close()
            raise

    def is_held(self) -> bool:
        # The server says nothing more, so anything to read is its hanging up.
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def note_batch_read(self) -> None:
        with suppress(OSError):  # If the server has gone, the call says so.
            self._socket.send(b"\0", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()
        self.segment.close()


class Lender:
    """Keeps a segment for each call in flight. It takes no lock, so a fork can come at any time."""

    def __init__(self, address: str) -> None:
        self._socket_beside = socket_beside(address)
        self._spare: deque[Loan] = deque()
        self._ask_again_at = 0.0
        self._is_closed = False

    def lend(self, ask_server: Callable[[], ServerInfo], call: Call, *, required: bool) -> Loan | None:
        while (loan := self._pop()) is not None:
            if loan.is_held():
                return loan
            loan.close()
        if not required and time.monotonic() < self._ask_again_at:
            return None
        try:
            return self._new_loan(ask_server, call)
        except OSError as error:
            if required:
                raise FailedPrecondition(
                    f"shared memory cannot be used ({error}): it needs a server on this host that shares this "
                    'network namespace or the folder of a unix: address. Use transport="auto"',
                    "SHARED_MEMORY_UNAVAILABLE",
                ) from None
            if not isinstance(error, TimeoutError):
                self._ask_again_at = time.monotonic() + _ASK_AGAIN_SECONDS
            return None

    def take_back(self, loan: Loan, is_reusable: bool) -> None:
        has_room = len(self._spare) < _MAX_SPARE and loan.segment.mapped_bytes <= MAX_KEPT_BYTES
        if is_reusable and has_room and not self._is_closed and loan.is_held():
            self._spare.append(loan)
        else:
            loan.close()

    def close(self) -> None:
        self._is_closed = True
        while (loan := self._pop()) is not None:
            loan.close()

    def _pop(self) -> Loan | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def _new_loan(self, ask_server: Callable[[], ServerInfo], call: Call) -> Loan:
        if not CAN_BE_SHARED:
            raise OSError("it needs Linux")
        info = ask_server()
        if not info.shared_memory:
            raise OSError("the server does not offer it")
        left = call.seconds_left
        timeout = _HANDSHAKE_SECONDS if left is None else min(_HANDSHAKE_SECONDS, max(left, 0.05))
        return Loan(self._socket_beside or abstract_socket(info.instance_id), info.instance_id, timeout)
