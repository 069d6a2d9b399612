"""Lends segments to a server on this host. patchwire.wire.transport has the terms."""

import time
from collections import deque
from collections.abc import Callable

from patchwire.client._call import Call
from patchwire.client._loan import Loan
from patchwire.errors import FailedPrecondition, PatchwireError
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.transport import (
    CAN_BE_SHARED,
    MAX_KEPT_BYTES,
    abstract_socket,
    is_own_address,
    socket_beside,
)

_HANDSHAKE_SECONDS = 2.0
_ASK_AGAIN_SECONDS = 30.0
_MAX_SPARE = 32


class Lender:
    """Keeps a segment for each call in flight. It takes no lock, so a fork can come at any time."""

    def __init__(self, address: str) -> None:
        self._address, self._socket_beside = address, socket_beside(address)
        self._spare: deque[Loan] = deque()
        self._ask_again_at = 0.0
        self._is_closed = False

    def lend(self, ask_server: Callable[[], pb.InfoResponse], call: Call, *, required: bool) -> Loan | None:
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

    def lend_for_a_direct_call(self) -> Loan | None:
        if (loan := self._pop()) is None or loan.takes_direct_calls:
            return loan
        self._spare.append(loan)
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

    def _new_loan(self, ask_server: Callable[[], pb.InfoResponse], call: Call) -> Loan:
        if not CAN_BE_SHARED:
            raise OSError("it needs Linux")
        info = ask_server()
        if not info.shared_memory:
            raise OSError("the server does not offer it")
        left = call.seconds_left
        timeout = _HANDSHAKE_SECONDS if left is None else min(_HANDSHAKE_SECONDS, max(left, 0.05))
        is_own = self._socket_beside is not None or is_own_address(self._address, list(info.tcp_addresses))
        return Loan(self._socket_beside or abstract_socket(info.instance_id), info.instance_id, timeout, is_own)


def leaves_segment_quiet(error: PatchwireError) -> bool:
    """After any other failure a worker may still be writing to it."""
    return error.code == "INVALID_ARGUMENT" and error.reason != "LIMIT_EXCEEDED"
