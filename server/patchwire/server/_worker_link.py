"""A worker's end of its link with the server. The process exits when the server has gone."""

import select
import socket

from patchwire.errors import Cancelled
from patchwire.server._link import MAX_DESCRIPTORS, NOTICES, PREFIX, Kind


class ServerLink:
    def __init__(self, messages: socket.socket, descriptors: socket.socket) -> None:
        self._messages, self._descriptors = messages, descriptors
        self._poll = select.poll()
        self._poll.register(messages, select.POLLIN)
        self._unreleased_batches = 0

    def wait_for_job(self, seconds: float) -> bool:
        while self._poll.poll(seconds * 1000):
            if self._read(1, socket.MSG_PEEK)[0] not in NOTICES:
                return True
            self._receive()  # Too late for the job that it was about.
        return False

    def next_job(self) -> tuple[Kind, bytes, int, list[int]]:
        while (message := self._receive())[0] in NOTICES:
            pass
        self._unreleased_batches = 0
        _, fds, _, _ = socket.recv_fds(self._descriptors, 1, MAX_DESCRIPTORS)
        return *message, fds

    def send(self, kind: Kind, payload: bytes) -> None:
        self._unreleased_batches += kind == Kind.BATCH
        try:
            self._messages.sendall(PREFIX.pack(kind, 0, len(payload)) + payload)
        except OSError:
            raise SystemExit from None

    def check_for_cancel(self) -> None:
        while self._poll.poll(0):
            self._take_notice()

    def wait_for_release(self, max_unreleased: int) -> None:
        while self._unreleased_batches > max_unreleased:
            self._take_notice()

    def _take_notice(self) -> None:
        if self._receive()[0] == Kind.CANCEL:
            raise Cancelled("the call was cancelled")
        self._unreleased_batches -= 1

    def _receive(self) -> tuple[Kind, bytes, int]:
        kind, segment_id, length = PREFIX.unpack(self._read(PREFIX.size))
        return Kind(kind), self._read(length), segment_id

    def _read(self, length: int, flags: int = socket.MSG_WAITALL) -> bytes:
        data = b""
        while len(data) < length:
            try:
                part = self._messages.recv(length - len(data), flags)
            except OSError:
                part = b""
            if not part:
                raise SystemExit
            data += part
        return data
